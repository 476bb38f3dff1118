// int8 tiles times int8 rows. Sums may wrap while the weights' bias is still in them; the true sum
// fits in int32 (kMaxInputs), so the result is exact.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

struct Int8Kernel {
  static constexpr int kLineInputs = 4;
  static constexpr int kNarrowRows = 3;
  static constexpr int kMaxRows = kInt8Rows;
  static constexpr int kRegisters = kInt8Rows * kAccumulators / 6;

  template <int kRows, int kPanels>
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel,
                                              Lookahead ahead) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* x = job.input.data + row * x_stride;

    I32 sums[kRows][kVectors] = {};
    _Pragma("GCC unroll 1") for (const uint8_t* end = x + job.weights.inputs; x != end;) {
      ahead.advance<kPanels>();
      outer_product(
          sums,
          [&](int v) {
            return load_weights(w + v / kPanelVectors * w_stride +
                                v % kPanelVectors * kVectorBytes);
          },
          [&](int r) { return splat(load<int32_t>(x + r * x_stride)); },
          [](I32 sum, Weights weights, I32 inputs) { return dot(sum, weights, inputs); });
      w += 64, x += 4;
    }
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      finish_integer_row(job, row + r, panel * kPanelOutputs, kWeightBias, sums[r]);
    }
  }
};

inline void matmul_int8(const Matmul& job) { run_blocks<Int8Kernel>(job, job.weights.stride); }

}  // namespace
}  // namespace kt
