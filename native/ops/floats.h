// What operations share: GELU, products of plain float arrays, and partial softmaxes.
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

// out[rows][columns] is, or with `add` gains, x[rows][inner] times right[inner][columns].
// Whole panels of columns are read and written.
inline void multiply_floats(const Kernels& kernels, Input x, int inner, const float* right,
                            size_t right_stride, int columns, float* out, size_t out_stride,
                            bool add) {
  static constexpr auto kSameRow = [] {
    std::array<int32_t, 64> rows;
    std::iota(rows.begin(), rows.end(), 0);
    return rows;
  }();
  constexpr int kWidest = kMaxPanels * kPanelOutputs, kTallest = kSameRow.size();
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

// One query's softmax over part of its context: `dim` weighted values, then two numbers.
struct Partial {
  float* values;
  int dim;

  float& largest() const { return values[dim]; }
  float& weight_sum() const { return values[dim + 1]; }

  // Turns scores into their weights.
  void weigh(const Kernels& kernels, float* scores, int count) const {
    largest() = kernels.maximum(scores, count);
    weight_sum() = kernels.exp_sum(scores, largest(), 1, count, scores);
  }

  void absorb(const Kernels& kernels, const Partial& later) const {
    const float gap = later.largest() - largest(), shrink = std::exp(-std::abs(gap));
    const float old_share = gap > 0 ? shrink : 1, new_share = gap > 0 ? 1 : shrink;
    kernels.combine(values, old_share, later.values, new_share, dim, values);
    weight_sum() = weight_sum() * old_share + later.weight_sum() * new_share;
    largest() = std::max(largest(), later.largest());
  }

  void write(const Kernels& kernels, int count, float* out) const {
    kernels.combine(values, 1 / weight_sum(), values, 0, count, out);
  }
};

}  // namespace kt
