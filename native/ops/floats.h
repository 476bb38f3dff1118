// What operations share: GELU, and products of plain float arrays.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/kernels.h"

namespace kt {

inline float gelu(float x) { return x * 0.5f * (1 + std::erf(x / std::numbers::sqrt2_v<float>)); }

inline Input float_rows(const float* data, size_t stride, int rows) {
  return {reinterpret_cast<const uint8_t*>(data), stride * sizeof(float), rows, nullptr, nullptr};
}

// As Output::add_into, this adds each row to itself.
inline constexpr auto kSameRow = [] {
  std::array<int32_t, 256> rows;
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}();

// out[rows][columns] is, or with `add` gains, x[rows][inner] times right[inner][columns].
// Whole panels of columns are read and written.
inline void multiply_floats(const Kernels& kernels, Input x, int inner, const float* right,
                            size_t right_stride, int columns, float* out, size_t out_stride,
                            bool add) {
  constexpr int kWidest = kMaxPanels * kPanelOutputs, kTallest = 64;
  for (int first = 0; first < columns; first += kWidest) {
    const auto* panels = reinterpret_cast<const uint8_t*>(right + first);
    const int count = (std::min(kWidest, columns - first) + kPanelOutputs - 1) / kPanelOutputs;
    for (int row = 0; row < x.rows; row += kTallest) {
      kernels.matmul[kF32](
          {{panels, kPanelOutputs * sizeof(float), count, inner, nullptr, nullptr,
            right_stride * sizeof(float)},
           {x.data + row * x.stride, x.stride, std::min(kTallest, x.rows - row), nullptr, nullptr},
           {out + row * out_stride + first, out_stride, add ? kSameRow.data() : nullptr},
           {panels, nullptr},
           nullptr});
    }
  }
}

inline void prefetch_floats(const float* data, int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(data + at);
}

}  // namespace kt
