#include "tests/harness.h"

int main() {
  kt::test_pool();
  kt::test_ops(kt::kScalarKernels, true);
  kt::test_sparse(kt::kScalarKernels, true);
  std::puts("threads");
}
