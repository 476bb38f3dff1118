// Float panels times float rows: each output is one chain of fused multiply-adds in input order.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

template <class Codec>
struct FloatKernel {
  static constexpr int kNarrowRows = 0;  // One panel would be one chain of additions.
  static constexpr int kLineInputs = 1;
  static constexpr int kMaxRows = 6;
  static constexpr int kRegisters = kAccumulators;
  static constexpr int kElementBytes = Codec::kFormat.bits / 8;
  static constexpr int kLineBytes = kPanelOutputs * kElementBytes;

  template <int kRows, int kPanels>
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel,
                                              Lookahead ahead) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
    const size_t input_stride = job.weights.input_stride;
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* x = job.input.data + row * x_stride;

    F32 sums[kRows][kVectors] = {};
    _Pragma("GCC unroll 1") for (const uint8_t* end = x + job.weights.inputs * sizeof(float);
                                 x != end;) {
      ahead.advance<kPanels, kLineBytes>();
      outer_product(
          sums,
          [&](int v) {
            return Codec::widen(w + v / kPanelVectors * w_stride +
                                v % kPanelVectors * kLanes * kElementBytes);
          },
          [&](int r) { return splat(load<float>(x + r * x_stride)); },
          [](F32 sum, F32 weights, F32 input) { return fma(weights, input, sum); });
      w += input_stride, x += sizeof(float);
    }
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      finish_row(job, row + r, panel * kPanelOutputs, sums[r]);
    }
  }
};

}  // namespace
}  // namespace kt
