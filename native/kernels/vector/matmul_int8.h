// int8 tiles times int8 rows. Sums may wrap while the weights' bias is still in them; the true sum
// fits in int32 (kMaxInputs), so the result is exact.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

struct Int8Kernel {
  static constexpr int kMaxRows = kInt8Rows;
  static constexpr int kRegisters = kInt8Rows * kAccumulators / 6;

  template <int kRows, int kPanels>
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel,
                                              const Lookahead& ahead) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* x = job.input.data + row * x_stride;
    const int tiles = job.weights.inputs / kTileInputs;
    const size_t fetch_stride = ahead.stride, stored_tile_bytes = fetch_stride / tiles;
    const size_t fetch_step = ahead.scaled(stored_tile_bytes) / 16;

    I32 sums[kRows][kVectors] = {};
    for (int tile = 0; tile < tiles; ++tile) {
      uintptr_t fetch = ahead.at(tile * stored_tile_bytes);
      _Pragma("GCC unroll 1") for (int line = 0; line < 16; ++line) {
        KT_UNROLL for (int p = 0; p < kPanels; ++p) prefetch<kRows>(fetch + p * fetch_stride);
        outer_product(
            sums,
            [&](int v) {
              return load_weights(w + v / kPanelVectors * w_stride +
                                  v % kPanelVectors * kVectorBytes);
            },
            [&](int r) { return splat(load<int32_t>(x + r * x_stride)); },
            [](I32 sum, Weights weights, I32 inputs) { return dot(sum, weights, inputs); });
        w += 64, x += 4, fetch += fetch_step;
      }
    }
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      finish_integer_row(job, row + r, panel * kPanelOutputs, kWeightBias, sums[r]);
    }
  }
};

inline void matmul_int8(const Matmul& job) { run_blocks<Int8Kernel>(job, job.weights); }

}  // namespace
}  // namespace kt
