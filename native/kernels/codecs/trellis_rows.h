// Trellis codes for many rows on AVX2, where whole bytes multiply at half the rate of small levels.
//
// Four lines of a panel are decoded into registers, and stay there while the rows go past.
#pragma once

#include "kernels/codecs/trellis.h"

namespace kt {
namespace {

constexpr int kPassingRows = 128;  // Their sums and one line of each one's inputs stay in L1.

template <class Codec, int kOdd>
KT_INLINE void pass_rows(const typename Codec::Decoder (&decoders)[kPanelVectors], const uint8_t* x,
                         size_t stride, int rows, I32 (*totals)[kPanelVectors]) {
  I32 levels[4][kPanelVectors];
  KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    decoders[v].template four_lines<kOdd>([&](int line, I32 own)
                                              KT_ALWAYS { levels[line / 2][v] = own; });
  }
  _Pragma("GCC unroll 1") for (const auto end = totals + rows; totals != end; ++totals) {
    I32 partials[kPanelVectors] = {}, sums[] = {(*totals)[0], (*totals)[1]};
    KT_UNROLL for (int i = 0; i < 4; ++i) {
      const I32 inputs = splat(load<int32_t>(x + 4 * (2 * i + kOdd)));
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Codec::add(sums[v], partials[v], levels[i][v], inputs, i + 1);
      }
    }
    (*totals)[0] = sums[0], (*totals)[1] = sums[1];
    x += stride;
  }
}

template <class Codec>
void multiply_passing_rows(const Matmul& job) {
  if (Codec::Direct::takes(job.input.rows)) return matmul<Codec>(job);
  const size_t bytes = job.weights.stride, stride = job.input.stride;
  const int passes = (job.input.rows + kPassingRows - 1) / kPassingRows;
  I32 totals[kPassingRows][kPanelVectors];
  for (int pass = 0, row = 0, rows; pass < passes; ++pass, row += rows) {
    rows = (job.input.rows - row) / (passes - pass);
    Lookahead ahead = {uintptr_t(job.upcoming.data), 64};
    for (int panel = 0; panel < job.weights.count; ++panel) {
      __builtin_memset(totals, 0, rows * sizeof *totals);
      const uint8_t *w = job.weights.data + panel * bytes, *x = job.input.data + row * stride;
      for (const uint8_t* end = w + bytes; w != end; w += Codec::kBlockBytes, x += kBlockInputs) {
        if (pass == 0) ahead.advance<Codec::kBits>();
        const typename Codec::Decoder decoders[] = {{w, 0}, {w, 1}};
        pass_rows<Codec, 0>(decoders, x, stride, rows, totals);
        pass_rows<Codec, 1>(decoders, x, stride, rows, totals);
      }
      for (int r = 0; r < rows; ++r) {
        finish_integer_row(job, row + r, panel * kPanelOutputs, Codec::kExcess, totals[r]);
      }
    }
  }
}

// The levels of 6 bits are too wide, and are unpacked to int8.
consteval Kernels with_passing_rows(Kernels kernels) {
  kernels.matmul[kTrellis2] = multiply_passing_rows<Codec<kTrellis2>>;
  kernels.matmul[kTrellis3] = multiply_passing_rows<Codec<kTrellis3>>;
  kernels.matmul[kTrellis4] = multiply_passing_rows<Codec<kTrellis4>>;
  kernels.matmul[kTrellis5] = multiply_passing_rows<Codec<kTrellis5>>;
  return kernels;
}

}  // namespace
}  // namespace kt
