#include "kernels/avx512/primitives.h"

#include "kernels/vector/table.h"

constinit const kt::Kernels kt::kAvx512Kernels = vector_kernels("avx512");
