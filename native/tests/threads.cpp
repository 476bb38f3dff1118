#include "tests/harness.h"

int main() {
  const kt::Kernels* kernels = &kt::kScalarKernels;
#ifdef __x86_64__
  // ThreadSanitizer checks a vector ten times as fast as its bytes one by one.
  if (__builtin_cpu_supports("x86-64-v3")) kernels = &kt::kAvx2Kernels;
#endif
  kt::test_pool();
  kt::test_ops(*kernels, true);
  kt::test_sparse(*kernels, true);
  std::puts("threads");
}
