// The row kernels against their definitions in double.
#include <algorithm>
#include <bit>
#include <numeric>

#include "tests/harness.h"

namespace kt {
namespace {

bool near(double found, double expected, double roundings, double size = 0) {
  return std::abs(found - expected) <= roundings * kEpsilon * std::max(size, std::abs(expected));
}

void check_elementwise(const Kernels& kernels, int n) {
  const auto x = random_floats(n, 30), y = random_floats(n), c = random_floats(n);
  std::vector<float> out(n);

  double squares = 0;
  for (float value : x) squares += double(value) * value;
  kernels.rms_norm(x.data(), y.data(), 0.5f, n, out.data());
  for (int i = 0; i < n; ++i)
    CHECK(near(out[i], x[i] / std::sqrt(squares / n + 0.5) * y[i], n + 6));

  kernels.swiglu(x.data(), y.data(), n, out.data());
  for (int i = 0; i < n; ++i) CHECK(near(out[i], x[i] / (1 + std::exp(-double(x[i]))) * y[i], 8));

  // The exponent is up to 20, and its rounding grows with it.
  kernels.glu(x.data(), c.data(), {0.7f, 2e-4f, 0.5f, 1}, n, out.data());
  for (int i = 0; i < n; ++i) {
    const double g = std::min(x[i], 0.5f), u = std::clamp(c[i], -0.5f, 0.5f);
    CHECK(near(out[i], g / (1 + std::exp(-g * (0.7f + 2e-4f * g * g))) * (u + 1), 100));
  }

  kernels.softplus(x.data(), n, out.data());
  for (int i = 0; i < n; ++i) CHECK(near(out[i], std::log1p(std::exp(double(x[i]))), 8));

  kernels.sigmoid(x.data(), n, out.data());
  for (int i = 0; i < n; ++i) CHECK(near(out[i], 1 / (1 + std::exp(-double(x[i]))), 8));

  double positive = 0, products = 0;
  for (int i = 0; i < n; ++i) products += double(x[i]) * y[i];
  CHECK(near(kernels.dot(x.data(), y.data(), n), products, n + 1, 30 * n));
  for (int i = 0; i < n; ++i) positive += std::max(0.0, double(x[i])) * y[i];
  CHECK(near(kernels.relu_dot(x.data(), y.data(), n), positive, n + 1, 30 * n));

  kernels.combine(x.data(), 0.5f, y.data(), -3, n, out.data());
  for (int i = 0; i < n; ++i) CHECK(near(out[i], 0.5 * x[i] - 3.0 * y[i], 3, 18));

  kernels.multiply(x.data(), y.data(), n, out.data());
  for (int i = 0; i < n; ++i) CHECK(out[i] == x[i] * y[i]);

  const int half = n / 2;
  kernels.rope(x.data(), c.data(), y.data(), half, out.data());
  for (int i = 0; i < half; ++i) {
    CHECK(near(out[i], double(x[i]) * c[i] - double(x[half + i]) * y[i], 3, 60));
    CHECK(near(out[half + i], double(x[half + i]) * c[i] + double(x[i]) * y[i], 3, 60));
  }

  const float largest = *std::max_element(x.begin(), x.end());
  CHECK(kernels.maximum(x.data(), n) == largest);
  const float sum = kernels.exp_sum(x.data(), largest, 0.5f, n, out.data());
  for (int i = 0; i < n; ++i) CHECK(near(out[i], std::exp(double((x[i] - largest) * 0.5f)), 4));
  CHECK(near(sum, std::accumulate(out.begin(), out.end(), 0.0), n));
}

void check_rotate(const Kernels& kernels, int block) {
  const auto x = random_floats(3 * block);
  std::vector<float> out = x;
  kernels.rotate(out.data(), 3 * block, block, out.data());
  for (int i = 0; i < 3 * block; ++i) {
    double sum = 0;
    for (int j = 0; j < block; ++j) {
      sum += x[i / block * block + j] * (std::popcount(unsigned(i % block & j)) % 2 ? -1 : 1);
    }
    CHECK(near(out[i], sum / std::sqrt(block), 10, std::sqrt(block)));
  }
}

void check_quantize(const Kernels& kernels, int n) {
  auto x = random_floats(n, 5);
  std::vector<int8_t> codes(n), reference(n);
  const RowScale found = kernels.quantize(x.data(), n, codes.data());
  CHECK(found.scale == kScalarKernels.quantize(x.data(), n, reference.data()).scale);
  CHECK(codes == reference);
  CHECK(found.sum == std::accumulate(codes.begin(), codes.end(), 0));
  int largest = 0;
  for (int i = 0; i < n; ++i) {
    CHECK(std::abs(x[i] / found.scale - codes[i]) <= 0.5001);
    largest = std::max(largest, std::abs(codes[i]));
  }
  CHECK(largest == 127);

  for (float fault : {NAN, INFINITY, -INFINITY}) {
    x[n / 2] = fault;
    CHECK(!std::isfinite(kernels.quantize(x.data(), n, codes.data()).scale));
  }
  std::fill(x.begin(), x.end(), 0.0f);
  CHECK(kernels.quantize(x.data(), n, codes.data()).scale == 0);
  CHECK(codes == std::vector<int8_t>(n));
}

// Each group is rounded as a row of its own would be.
void check_quantize_groups(const Kernels& kernels, int n) {
  auto x = random_floats(n, 5);
  std::fill_n(x.begin(), kGroupInputs, 0.0f);
  std::vector<int8_t> codes(n), expected(kGroupInputs);
  std::vector<InputGroup> groups(n / kGroupInputs);
  kernels.quantize_groups(x.data(), n, codes.data(), groups.data());
  for (int at = 0; at < n; at += kGroupInputs) {
    const RowScale alone = kScalarKernels.quantize(&x[at], kGroupInputs, expected.data());
    const InputGroup group = groups[at / kGroupInputs];
    CHECK(group.scale == alone.scale && group.sum == alone.sum);
    CHECK(std::equal(expected.begin(), expected.end(), &codes[at]));
  }
  x.back() = NAN;
  kernels.quantize_groups(x.data(), n, codes.data(), groups.data());
  CHECK(std::isnan(groups.back().scale));
}

void check_special_values(const Kernels& kernels) {
  const float x[16] = {0,       1,       -2,      65504,       1e9,         -INFINITY,
                       0x1p-14, 0x1p-24, 0x1p-26, 1 + 0x1p-11, 1 + 0x3p-11, NAN};
  const uint16_t expected[] = {0,     0x3c00, 0xc000, 0x7bff, 0x7bff, 0xfbff,
                               0x400, 1,      0,      0x3c00, 0x3c02};
  uint16_t halves[16];
  kernels.to_f16(x, 16, halves);
  CHECK(std::equal(std::begin(expected), std::end(expected), halves));
  CHECK((halves[11] & 0x7fff) > 0x7c00);

  const float gates[] = {-1e30f, 1e30f, NAN}, ones[] = {1, 1, 1};
  float out[3];
  kernels.swiglu(gates, ones, 3, out);
  CHECK(std::abs(out[0]) < 1e-7 && out[1] == 1e30f && std::isnan(out[2]));
  kernels.glu(gates, ones, {1, 0, 7, 0}, 3, out);
  CHECK(std::abs(out[0]) < 1e-7 && std::abs(out[1] - 7) < 0.01 && std::isnan(out[2]));
  kernels.softplus(gates, 3, out);
  CHECK(out[0] == 0 && out[1] == 1e30f && std::isnan(out[2]));
  CHECK(kernels.exp_sum(gates, 0, 1, 1, out) == 0);
  CHECK(std::isnan(kernels.exp_sum(gates + 2, 0, 1, 1, out)));
}

}  // namespace

void test_rows(const Kernels& kernels) {
  for (int n = 1; n < 70; ++n) check_elementwise(kernels, n);
  for (int block : {64, 128}) check_rotate(kernels, block);
  for (int n : {16, 64, 1024}) check_quantize(kernels, n);
  for (int n : {64, 17 * 64}) check_quantize_groups(kernels, n);
  check_special_values(kernels);
  CHECK(kernels.int8_peak(2) > 0);
}

}  // namespace kt
