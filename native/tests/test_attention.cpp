// Attention's integer kernels against their definitions, on the inputs that come closest to
// overflowing, and top positions against a sort.
#include <algorithm>
#include <numeric>

#include "ops/top_positions.h"
#include "tests/harness.h"

namespace kt {
namespace {

struct Blocks {
  // Column 0 has the largest code throughout, and column 1 the smallest.
  Blocks(int groups, int depth, int bias)
      : inputs(64 * depth), codes(64 * groups * inputs), bytes(codes.size()) {
    for (int n = 0; n < 64 * groups; ++n) {
      for (int k = 0; k < inputs; ++k) {
        const int code = codes[n * inputs + k] = n > 1 ? random_int(-127, 127) : n ? -127 : 127;
        const size_t block = n / 64 * depth + k / 64;
        bytes[block * 4096 + n % 64 / 16 * 1024 + k % 64 / 4 * 64 + n % 16 * 4 + k % 4] =
            uint8_t(code + bias);
      }
    }
    for (int i = 0; i < groups * depth; ++i) list.push_back(&bytes[i * 4096]);
    list.resize(list.size() + ByteProduct::kLeadBlocks, bytes.data());
  }

  int times(int n, const auto* x) const {
    return std::inner_product(x, x + inputs, &codes[n * inputs], 0);
  }

  int inputs;
  std::vector<int> codes;
  std::vector<uint8_t> bytes;
  std::vector<const uint8_t*> list;
};

void check_scores(const Kernels& kernels, int rows, int groups, int depth) {
  const Blocks keys(groups, depth, 128);
  const size_t n = keys.inputs, width = 64 * groups;
  std::vector<int8_t> codes((rows + kRowSlack) * n);
  std::vector<float> scales, out(rows * width, NAN);
  std::vector<int32_t> sums;
  for (int row = 0; row < rows; ++row) {
    const auto query = row < 2 ? std::vector<float>(n, row ? -3 : 3) : random_floats(n);
    const RowScale found = kernels.quantize_query(query.data(), int(n), &codes[row * n]);
    for (size_t k = 0; k < n; ++k) {
      CHECK(std::abs(codes[row * n + k] - query[k] / found.scale) <= 0.5001);
    }
    CHECK(found.scale <= 2.0001 * std::abs(std::ranges::max(query, {}, fabsf)) / 127);
    scales.push_back(found.scale), sums.push_back(found.sum);
  }
  const auto key_scales = random_floats(width), addend = random_floats(out.size());
  kernels.scores({{reinterpret_cast<uint8_t*>(codes.data()), n, rows, scales.data(), sums.data()},
                  keys.list.data(),
                  groups,
                  depth,
                  out.data(),
                  width,
                  key_scales.data(),
                  addend.data(),
                  width});
  for (size_t i = 0; i < out.size(); ++i) {
    const float sum = float(keys.times(int(i % width), &codes[i / width * n]));
    CHECK(out[i] == std::fma(sum * key_scales[i % width], scales[i / width], addend[i]));
  }
}

void check_mix(const Kernels& kernels, int rows, int groups, int depth) {
  const Blocks values(groups, depth, 0);
  const size_t n = values.inputs, width = 64 * groups;
  std::vector<uint8_t> shares((rows + kRowSlack) * n);
  const auto inverses = std::vector<float>(n, 2);
  std::vector<float> all, partials(rows * Partial::stride(0));
  for (int row = 0; row < rows; ++row) {
    auto scores = random_floats(n, row * 3.0f);  // The first row's shares are all the largest.
    std::fill_n(scores.begin(), row, -INFINITY);
    all.insert(all.end(), scores.begin(), scores.end());
  }
  auto work = all;
  Softmax job = {work.data(),         n, rows, int(n), inverses.data(), shares.data(), n,
                 {partials.data(), 0}};
  kernels.weigh_shares(job);
  for (int row = 0; row < rows; ++row) {
    const std::span scores(&all[row * n], n);
    const Partial found = job.out.row(row);
    double total = 0;
    for (float score : scores) total += std::exp(score - found.reference());
    const double multiple = found.weight_sum() / 2 / total;
    CHECK(std::min(std::abs(multiple / 255 - 1), std::abs(multiple / 127 - 1)) < 1e-3);
    CHECK(found.reference() - std::ranges::max(scores) < 0.7);
    for (size_t i = 0; i < n; ++i) {
      const int share = shares[row * n + i / 64 * 64 + i % 16 * 4 + i % 64 / 16];
      CHECK(std::abs(share - multiple * std::exp(scores[i] - found.reference())) < 0.56);
    }
  }
  std::vector<float> out(rows * width, NAN);
  kernels.mix_values({{shares.data(), n, rows, nullptr, nullptr},
                      values.list.data(),
                      groups,
                      depth,
                      out.data(),
                      width});
  for (size_t i = 0; i < out.size(); ++i) {
    CHECK(out[i] == float(values.times(int(i % width), &shares[i / width * n])));
  }
  work = all, work[5] = NAN;
  kernels.weigh_shares(job);
  CHECK(std::isnan(job.out.weight_sum()));
}

void check_absorb(const Kernels& kernels) {
  constexpr int kDim = 48, kRows = 12;
  auto first = random_floats(kRows * Partial::stride(kDim)), second = random_floats(first.size());
  const Partial earlier = {first.data(), kDim}, later = {second.data(), kDim};
  for (int row = 0; row < kRows; ++row) {
    later.row(row).reference() *= row * row;  // From alike to beyond a float's range.
    earlier.row(row).weight_sum() = row == 1 ? 0 : 2,
    later.row(row).weight_sum() = row == 2 ? 0 : 3;
  }
  auto merged = first;
  kernels.absorb({merged.data(), kDim}, later, kRows);
  for (int row = 0; row < kRows; ++row) {
    const Partial found = Partial{merged.data(), kDim}.row(row);
    const auto share = [&](Partial part) {
      return part.weight_sum() ? std::exp(double(part.reference()) - found.reference()) : 0;
    };
    const Partial a = earlier.row(row), b = later.row(row);
    CHECK(std::max(share(a), share(b)) == 1);
    for (int i = 0; i < kDim + 2; ++i) {
      const double expected = a.data[i] * share(a) + b.data[i] * share(b);
      CHECK(i == kDim || std::abs(found.data[i] - expected) < 20 * kEpsilon);
    }
  }
}

void check_relus(const Kernels& kernels) {
  const auto x = random_floats(5 * 130), weights = random_floats(5);
  std::vector<float> out(128, 1);
  kernels.add_relus(x.data(), 130, weights.data(), 5, 128, out.data());
  for (int i = 0; i < 128; ++i) {
    double sum = 1;
    for (int r = 0; r < 5; ++r) sum += std::max(0.0, double(x[r * 130 + i])) * weights[r];
    CHECK(std::abs(out[i] - sum) < 60 * kEpsilon);
  }
}

void check_top_positions(int count, int wanted, int levels) {
  auto scores = random_floats(count);
  for (float& score : scores) score = std::round(score * levels);  // With ties, and both zeros.
  std::fill_n(scores.begin() + count / 3, wanted / 2, 5.0f * levels);
  std::vector<int32_t> room(TopPositions::bytes(count) / 4);
  TopPositions top(count, wanted, count % 2 ? 64 : 256, reinterpret_cast<uint8_t*>(room.data()));
  std::ranges::copy(scores, top.scores());
  top.scores()[count - 1] = NAN, scores.back() = INFINITY;
  for (int chunk = 0; chunk < top.chunks(); ++chunk) top.summarize(chunk);
  top.find_floor();
  for (int chunk = 0; chunk < top.chunks(); ++chunk) top.sift(chunk);
  std::vector<float> found(wanted), expected(count);
  top.pick(found.data());

  std::iota(expected.begin(), expected.end(), 0.0f);
  std::ranges::stable_sort(expected, std::greater(), [&](float at) { return scores[int(at)]; });
  expected.resize(wanted);
  std::ranges::sort(expected);
  CHECK(found == expected);
}

}  // namespace

void test_attention(const Kernels& kernels) {
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 13, 17, 32}) {
    check_scores(kernels, rows, random_int(1, 2), 1 + rows % 3);
    check_mix(kernels, rows, random_int(1, 2), 1 + rows % 4);
  }
  for (int depth : {7, 8, 9}) check_scores(kernels, 3, 1, depth);
  check_absorb(kernels);
  check_relus(kernels);
  if (&kernels != &kScalarKernels) return;
  for (int trial = 0; trial < 60; ++trial) {
    const int wanted = random_int(1, trial % 2 ? 20 : 700);
    const int extra = random_int(1, trial % 3 ? 9000 : 300);
    check_top_positions(wanted + extra, wanted, trial % 5 ? 1 << 20 : 2);
  }
}

}  // namespace kt
