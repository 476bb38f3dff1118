// Tiles times int8 rows, where both have a scale for each 32 inputs.
//
// Within such a group a weight is scale * code + base, with an unsigned code, so the group gives
//   input scale * (scale * sum(code * x) + base * sum(x)).
// The first sum is an exact integer. The groups are added in float, in input order. The codec
// supplies a `Product` for that sum, and the scale and base as `terms` and as `Scales`.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

KT_INLINE F32 add_scaled(F32 total, I32 products, F32 scale, F32 base, InputGroup input) {
  return fma(fma(to_float(products), scale, base * input.sum), splat(input.scale), total);
}

template <class Codec>
struct GroupKernel {
  static constexpr int kLineInputs = 32 / Codec::kFormat.bits;
  static constexpr int kNarrowRows = 2;
  static constexpr int kMaxRows = kGroupRows;
  static constexpr int kRegisters = kAccumulators / 2;  // Each sum has a partial beside it.

  template <int kRows, int kPanels>
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel, auto ahead) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const int groups = job.weights.inputs / kGroupInputs;
    const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* x = job.input.data + row * x_stride;
    const uint8_t* inputs = x + job.weights.inputs;
    typename Codec::Scales scales(job.weights, panel);
    Lookahead next_records = {uintptr_t(job.upcoming.subscales) + panel * scales.stride(),
                              uint32_t(scales.stride() + groups - 1) / groups};

    F32 totals[kRows][kVectors] = {};
    for (int group = 0; group < groups; ++group, inputs += sizeof(InputGroup), scales.next()) {
      next_records.advance<kPanels>();
      I32 partials[kRows][kVectors] = {};
      Codec::Product::multiply_group(partials, w, w_stride, x, x_stride, ahead);
      KT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const auto [scale, base] = scales.get(v);
        KT_UNROLL for (int r = 0; r < kRows; ++r) {
          totals[r][v] = add_scaled(totals[r][v], group_sum(partials[r][v]), scale, base,
                                    load<InputGroup>(inputs + r * x_stride));
        }
      }
    }
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      finish_row(job, row + r, panel * kPanelOutputs, totals[r]);
    }
  }
};

}  // namespace
}  // namespace kt
