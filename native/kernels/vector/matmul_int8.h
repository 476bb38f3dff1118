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
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel, auto ahead) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* x = job.input.data + row * x_stride;

    I32 sums[kRows][kVectors] = {};
    _Pragma("GCC unroll 1") for (const uint8_t* end = x + job.weights.inputs; x != end;) {
      ahead.template advance<kPanels>();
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

// Writes one of the job's panels to `out` as whole bytes.
template <class Codec>
KT_INLINE void unpack_panel(const Matmul& job, int panel, uint8_t* out) {
  constexpr size_t kSubscaleBytes = Codec::kFormat.subscale_bytes;
  const int tiles = job.weights.inputs / kTileInputs;
  const uint8_t* w = job.weights.data + panel * job.weights.stride;
  const int8_t* s = job.weights.subscales + panel * tiles * kSubscaleBytes;
  uintptr_t next_subscales = uintptr_t(job.upcoming.subscales) + panel * tiles * kSubscaleBytes;
  for (int tile = 0; tile < tiles; ++tile) {
    if (kSubscaleBytes) prefetch(next_subscales);
    Codec::unpack(w, s, out);
    w += kInt8TileBytes / 8 * Codec::kFormat.bits, out += kInt8TileBytes;
    s += kSubscaleBytes, next_subscales += kSubscaleBytes;
  }
}

// The same job on int8 tiles, which are unpacked into its scratch.
template <class Codec>
Matmul as_int8(const Matmul& job) {
  Matmul unpacked = job;
  unpacked.weights.data = job.scratch;
  unpacked.weights.stride = size_t(job.weights.inputs) * kPanelOutputs;
  for (int panel = 0; panel < job.weights.count; ++panel) {
    unpack_panel<Codec>(job, panel, job.scratch + panel * unpacked.weights.stride);
  }
  return unpacked;
}

template <class Codec>
  requires(Codec::kFormat.bits == 8)
const Matmul& as_int8(const Matmul& job) {
  return job;
}

}  // namespace
}  // namespace kt
