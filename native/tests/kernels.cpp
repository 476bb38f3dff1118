// kernel_tests list | run
#include <algorithm>
#include <string>

#include "quantize/int4.h"
#include "quantize/trellis.h"
#include "runtime/cpu.h"
#include "tests/harness.h"

namespace kt {

namespace {

// With feedback of nothing, each code is the nearest to its weight.
void test_round_int4(const Kernels& kernels) {
  constexpr int kRows = 70, kInputs = 128;
  const auto weights = random_floats(kRows * kInputs);
  const std::vector<float> feedback(kInputs * kInputs), importance(kInputs, 2);
  std::vector<int8_t> codes(weights.size()), subscales(weights.size() / 32);
  std::vector<float> scales(kRows);
  round_int4(kernels, weights.data(), kRows, kInputs, {feedback.data(), importance.data()},
             {codes.data(), subscales.data(), scales.data()});
  for (size_t i = 0; i < weights.size(); ++i) {
    const double steps = weights[i] / (scales[i / kInputs] * subscales[i / 32]);
    CHECK(std::abs(std::clamp(steps, -8.0, 7.0) - codes[i]) <= 0.5001);
  }
}

// Each run must be a closed path, whatever is fed back, in a strip of any height.
void test_round_trellis(const Kernels& kernels) {
  constexpr int kRows = 144, kInputs = 64;
  const int8_t levels[] = {-16, -9, -5, -2, 2, 5, 9, 16};
  const auto weights = random_floats(kRows * kInputs), feedback = random_floats(kInputs * kInputs);
  const std::vector<float> importance(kInputs, 2);
  std::vector<uint8_t> indices(weights.size());
  std::vector<float> scales(kRows);
  round_trellis(kernels, weights.data(), kRows, kInputs, {feedback.data(), importance.data()},
                levels, {indices.data(), scales.data()});
  for (int n = 0; n < kRows; ++n) {
    for (int k = 0; k < kInputs; ++k) {
      const auto index = [&](int ahead) {
        const int t = (n % 16 * 4 + k % 4 + 64 + ahead) % 64;
        return indices[(n / 16 * 16 + t / 4) * kInputs + k / 4 * 4 + t % 4];
      };
      CHECK(index(0) < 8 && (index(0) >> 1 & 1) == ((index(2) ^ index(1) ^ index(-1)) & 1));
    }
  }
}

void test_table(const Kernels& kernels, const char* how) {
  test_matmul(kernels);
  test_attention(kernels);
  test_rows(kernels);
  test_ops(kernels, false);
  test_sparse(kernels, false);
  test_round_int4(kernels);
  test_round_trellis(kernels);
  std::printf("%s %s\n", kernels.name, how);
}

void test_kernels() {
  const auto usable = usable_kernels();
#if defined(KT_COMPACT) && defined(__x86_64__)
  test_table(kScalarKernels, "native");
  if (usable.size() == 1) return;  // The emulation itself needs AVX2.
  test_table(kAvx2Kernels, "native");
  for (const Kernels* kernels : {&kAvxVnniKernels, &kAvx512Kernels, &kAmxKernels}) {
    test_table(*kernels, "emulated");
  }
#else
  // Each is compared with the scalar kernels, which need a turn only where there are no others.
  for (size_t i = usable.size() > 1; i < usable.size(); ++i) test_table(*usable[i], "native");
#ifdef __x86_64__
  // The very object that is shipped, with only its tile instructions emulated.
  if (usable.back() == &kAvx512Kernels) test_table(kAmxKernels, "tiles-emulated");
#endif
#endif
}

}  // namespace
}  // namespace kt

int main(int count, char** arguments) {
  const std::string what = count == 2 ? arguments[1] : "";
  if (what == "list") {
    for (const kt::Kernels* kernels : kt::usable_kernels()) std::puts(kernels->name);
  } else {
    CHECK(what == "run");
    kt::test_kernels();
  }
}
