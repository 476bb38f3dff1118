#include "kernels/avx512/primitives.h"

#include "kernels/vector/all.h"

constinit const kt::Kernels kt::kAvx512Kernels = make_kernels("avx512");
