// Every matmul against sums in double, and against the scalar kernel.
#include <cstring>
#include <numeric>

#include "tests/harness.h"

namespace kt {
namespace {

struct TestInput {
  TestInput(const Kernels& kernels, Encoding encoding, int rows, int inputs, bool extreme)
      : quantized(kFormats[encoding].inputs != Format::kFloats),
        grouped(quantized && kFormats[encoding].inputs != Format::kRowScale),
        stride(quantized ? inputs + inputs / 8 * (grouped ? 5 : 1) : inputs * 4),
        bytes((rows + (quantized ? kRowSlack : 0)) * stride),
        values(random_floats(size_t(rows) * inputs)),
        scales(random_floats(rows)),
        sums(rows) {
    if (!quantized) std::memcpy(bytes.data(), values.data(), bytes.size());
    const bool runs = kFormats[encoding].inputs == Format::kRunScales;
    for (int m = 0; quantized && m < rows; ++m) {
      int8_t* codes = reinterpret_cast<int8_t*>(&bytes[m * stride]);
      for (int k = 0; k < inputs; ++k) {
        codes[k] = int8_t(!extreme ? random_int(-127, 127) : m % 2 ? 127 : -127);
        if (runs && k % kGroupInputs == m % kGroupInputs) codes[k] = m % 2 ? 127 : -127;
        values[size_t(m) * inputs + k] = codes[k];
        sums[m] += codes[k];
      }
      kernels.group_offsets(codes, inputs, reinterpret_cast<int32_t*>(codes + inputs));
      for (int first = 0; grouped && first < inputs; first += kGroupInputs) {
        InputGroup group = {float(random_int(1, 99999)), 0};
        for (int k = first; k < first + kGroupInputs; ++k) {
          group.sum += codes[k];
          values[size_t(m) * inputs + k] *= group.scale;
        }
        std::memcpy(codes + inputs + first / kGroupInputs * sizeof group, &group, sizeof group);
      }
      // Each group's peak is 127 times its scale, so these codes and scales come back.
      if (runs) {
        kernels.quantize_runs(&values[size_t(m) * inputs], inputs, codes,
                              reinterpret_cast<RunGroup*>(codes + inputs));
      }
    }
  }

  Input rows(int first, int count) const {
    return {&bytes[first * stride], stride, count, &scales[first], &sums[first]};
  }

  bool quantized, grouped;
  size_t stride;
  std::vector<uint8_t> bytes;
  std::vector<float> values, scales;
  std::vector<int32_t> sums;
};

void check(const Kernels& kernels, Encoding encoding, int rows, int panels, int inputs,
           bool extreme = false) {
  if (const int tiles = kFormats[encoding].record_tiles; tiles > 1) {
    inputs = int(round_up(inputs, tiles * kTileInputs));
  }
  const TestWeights weights(encoding, panels, inputs, extreme);
  const TestInput input(kernels, encoding, rows, inputs, extreme);
  const size_t width = panels * 16;
  std::vector<uint8_t> scratch(kFormats[encoding].bits < 8 ? kMaxPanels * kPanelOutputs * inputs
                                                           : 0);
  const auto run = [&](const Kernels& table, int first, int count, std::vector<float> out,
                       const int32_t* add_into) {
    table.matmul[encoding]({weights.all(),
                            input.rows(first, count),
                            {out.data(), width, add_into},
                            {weights.bytes.data(), weights.subscales.data()},
                            scratch.data()});
    return out;
  };

  const auto out = run(kernels, 0, rows, std::vector<float>(rows * width, NAN), nullptr);
  for (int m = 0; m < rows; ++m) {
    for (size_t n = 0; n < width; ++n) {
      double sum = 0, size = 0;
      for (int k = 0; k < inputs; ++k) {
        const double x = input.values[size_t(m) * inputs + k];
        sum += x * weights.values[n * inputs + k];
        size += std::abs(x * (input.grouped ? weights.sizes : weights.values)[n * inputs + k]);
      }
      const float scale = (weights.scales.empty() ? 1 : weights.scales[n]) * input.scales[m];
      // Integer sums are exact. A float sum is off by at most one rounding for each operation.
      const int roundings = input.grouped ? inputs / (encoding == kNvfp4 ? 16 : kGroupInputs) + 6
                            : input.quantized ? 0
                                              : 2 * inputs + 2;
      const double allowed = roundings * kEpsilon * size * std::abs(scale);
      CHECK(std::abs(out[m * width + n] - float(sum) * scale) <= allowed);
    }
  }
  if (input.quantized) CHECK(out == run(kScalarKernels, 0, rows, out, nullptr));

  const auto alone = run(kernels, rows - 1, 1, std::vector<float>(width), nullptr);
  CHECK(std::equal(alone.begin(), alone.end(), out.end() - width));

  std::vector<int32_t> reversed(rows);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const auto before = random_floats(out.size());
  const auto added = run(kernels, 0, rows, before, reversed.data());
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t at = reversed[i / width] * width + i % width;
    CHECK(added[at] == before[at] + out[i]);
  }
}

}  // namespace

void test_matmul(const Kernels& kernels) {
  for (int index = 0; index < kEncodingCount; ++index) {
    const auto encoding = Encoding(index);
    const bool quantized = kFormats[encoding].inputs != Format::kFloats;
    for (int panels = 1; panels <= kMaxPanels; ++panels) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 13, 16, 17, 32, 33}) {
        check(kernels, encoding, rows, panels,
              quantized ? 64 * random_int(1, kFormats[encoding].grouping ? 9 : 3)
                        : random_int(1, 70));
      }
    }
    if (!quantized) continue;
    check(kernels, encoding, 145, 3, 17 * 64);  // Across AMX's cache blocks.
    for (int rows : {2, 20, 24}) check(kernels, encoding, rows, 2, 128, true);
    if (kFormats[encoding].inputs == Format::kRunScales) {  // No integer sum outlasts a run.
      check(kernels, encoding, 9, 3, 64);
      continue;
    }
    for (int rows : {2, 8}) check(kernels, encoding, rows, 1, kMaxInputs, true);
  }
}

}  // namespace kt
