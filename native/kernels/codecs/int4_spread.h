// int4 for many rows on AVX2, where whole bytes multiply at half the rate of nibbles.
//
// A panel's nibbles and sub-scales are spread out once. Each pass over it then has nothing to do
// but products, and keeps all twelve registers for them.
#pragma once

#include "kernels/codecs/int4.h"

namespace kt {
namespace {

struct SpreadGroup {
  I32 codes[kGroupInputs / 4][kPanelVectors];
  I32 subscales[kPanelVectors];
};

KT_INLINE void spread_panel(const Matmul& job, int panel, SpreadGroup* out) {
  const int groups = job.weights.inputs / kGroupInputs;
  const uint8_t* w = job.weights.data + panel * job.weights.stride;
  const size_t skipped = size_t(panel) * groups * kPanelOutputs;
  for (int group = 0; group < groups; ++group, ++out) {
    const size_t at = skipped + group / 2 * Codec<kInt4>::kSubscaleTileBytes;
    prefetch(uintptr_t(job.upcoming.subscales) + at);
    KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      out->subscales[v] = load_subscales(job.weights.subscales + at + v * kLanes * 2, group % 2);
    }
    KT_UNROLL for (int line = 0; line < kGroupInputs / 4; line += 2) {
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v, w += kVectorBytes) {
        const I32 pairs = load<I32>(w);
        out->codes[line][v] = low_nibbles(pairs), out->codes[line + 1][v] = high_nibbles(pairs);
      }
    }
  }
}

template <int kRows>
__attribute__((noinline)) void multiply_spread(const Matmul& job, const SpreadGroup* group, int row,
                                               int panel, Lookahead ahead) {
  const size_t stride = job.input.stride;
  const uint8_t* x = job.input.data + row * stride;
  const uint8_t *end = x + job.weights.inputs, *offsets = end;
  I32 totals[kRows][kPanelVectors] = {};
  for (; x != end; offsets += 4, ++group) {
    ahead.advance<2>();
    I32 partials[kRows][kPanelVectors];
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      partials[r][0] = partials[r][1] = splat(load<int32_t>(offsets + r * stride));
    }
    KT_UNROLL for (int line = 0; line < kGroupInputs / 4; ++line) {
      outer_product(
          partials, [&](int v) { return group->codes[line][v]; },
          [&](int r) { return splat(load<int32_t>(x + r * stride + 4 * line)); },
          [](I32 sum, I32 codes, I32 in) { return dot_nibbles(sum, codes, in); });
    }
    x += kGroupInputs;
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        totals[r][v] = add_group(totals[r][v], partials[r][v], group->subscales[v]);
      }
    }
    asm("" : "+m"(totals));  // They stay in memory, so that no partial is spilled.
  }
  KT_UNROLL for (int r = 0; r < kRows; ++r) {
    finish_integer_row(job, row + r, panel * kPanelOutputs, 0, totals[r]);
  }
}

constexpr int kSpreadFromRows = 20;  // Passes of five and six rows cover any number from here on.

inline void multiply_int4_spread(const Matmul& job) {
  auto* spread = reinterpret_cast<SpreadGroup*>(job.scratch + -uintptr_t(job.scratch) % 64);
  const int passes = (job.input.rows + 5) / 6, short_passes = 6 * passes - job.input.rows;
  const size_t bytes = job.weights.stride, lines = 2 * passes * job.weights.inputs / kGroupInputs;
  for (int panel = 0; panel < job.weights.count; ++panel) {
    spread_panel(job, panel, spread);
    for (int pass = 0, row = 0; pass < passes; row += pass++ < short_passes ? 5 : 6) {
      const Lookahead ahead = {uintptr_t(job.upcoming.data) + bytes * panel + bytes * pass / passes,
                               (bytes + lines - 1) / lines};
      pass < short_passes ? multiply_spread<5>(job, spread, row, panel, ahead)
                          : multiply_spread<6>(job, spread, row, panel, ahead);
    }
  }
}

consteval Kernels with_spread_int4(Kernels kernels) {
  kernels.matmul[kInt4] = [](const Matmul& job) {
    job.input.rows < kSpreadFromRows ? matmul<Codec<kInt4>>(job) : multiply_int4_spread(job);
  };
  return kernels;
}

}  // namespace
}  // namespace kt
