// What the vector matmuls share: register blocks, prefetching, and the final scaling.
#pragma once

#include "kernels/vector/types.h"

namespace kt {
namespace {

constexpr size_t kStreamLeadBytes = 1024;

// Where each panel is prefetched. A single pass is bound by memory, and runs just ahead of itself
// and on into the upcoming panels. Several passes are bound by arithmetic, and fetch the upcoming
// panels evenly among them.
struct Lookahead {
  uintptr_t current, upcoming;
  size_t stride, lead;
  unsigned share;  // Of a panel in one pass, in 256ths.

  // For the weights as they lie in memory, which `panels` describes.
  Lookahead(const Panels& panels, const Upcoming& next, int first_panel, int pass, int passes)
      : current(uintptr_t(panels.data) + first_panel * panels.stride),
        upcoming(uintptr_t(next.data) + first_panel * panels.stride),
        stride(panels.stride),
        lead(passes == 1 ? smaller(kStreamLeadBytes, stride) : stride + stride * pass / passes),
        share((255 + passes) / passes) {}

  size_t scaled(size_t bytes) const { return bytes * share / 256; }

  // The address to fetch when the pass has come `offset` bytes into its first panel.
  uintptr_t at(size_t offset) const {
    const size_t position = lead + scaled(offset);
    return position < stride ? current + position : upcoming + (position - stride);
  }
};

template <int kRows>
KT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kRows <= 2 ? 3 : 2);
}

// Scales the sums of one row's outputs from `first` on, and writes or adds them.
template <int kVectors>
KT_INLINE void finish_row(const Matmul& job, int row, int first, const F32 (&sums)[kVectors]) {
  const F32 input_scale = splat(job.input.scales ? job.input.scales[row] : 1.0f);
  const float* scales = job.weights.scales;
  const int32_t* add_into = job.output.add_into;
  float* out = job.output.data + (add_into ? add_into[row] : row) * job.output.stride + first;
  F32 values[kVectors];
  KT_UNROLL for (int v = 0; v < kVectors; ++v) {
    values[v] =
        sums[v] * (scales ? load<F32>(scales + first + v * kLanes) * input_scale : input_scale);
  }
  if (add_into) {
    KT_UNROLL for (int v = 0; v < kVectors; ++v) values[v] += load<F32>(out + v * kLanes);
  }
  KT_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, values[v]);
}

// As finish_row, for integer sums in which every weight was too large by `bias`.
template <int kVectors>
KT_INLINE void finish_integer_row(const Matmul& job, int row, int first, int bias,
                                  const I32 (&sums)[kVectors]) {
  const uint32_t excess = bias ? uint32_t(job.input.sums[row]) * bias : 0;
  F32 values[kVectors];
  KT_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = to_float(I32(U32(sums[v]) - excess));
  finish_row(job, row, first, values);
}

constexpr int panels_within(int accumulators, int rows) {
  const int fit = accumulators / (rows * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

struct Pass {
  const Matmul& job;
  const Panels& stored;  // The weights in memory: job.weights, unless those were expanded.
  int row, index, count;

  Lookahead lookahead(int panel) const { return {stored, job.upcoming, panel, index, count}; }
};

template <class Kernel, int kRows, int kPanels>
KT_INLINE void run_panels(const Pass& pass, int panel) {
  for (; panel + kPanels <= pass.job.weights.count; panel += kPanels) {
    Kernel::template block<kRows, kPanels>(pass.job, pass.row, panel, pass.lookahead(panel));
  }
  if constexpr (kPanels > 1) run_panels<Kernel, kRows, kPanels / 2>(pass, panel);
}

template <class Kernel, int kRows>
KT_INLINE void run_pass(const Pass& pass, int rows) {
  if (rows == kRows) {
    run_panels<Kernel, kRows, panels_within(Kernel::kRegisters, kRows)>(pass, 0);
  } else if constexpr (kRows > 1) {
    run_pass<Kernel, kRows - 1>(pass, rows);
  }
}

// Cuts the rows into passes of nearly equal height, and each pass into register blocks.
template <class Kernel>
void run_blocks(const Matmul& job, const Panels& stored) {
  const int passes = (job.input.rows + Kernel::kMaxRows - 1) / Kernel::kMaxRows;
  for (int index = 0, row = 0; index < passes; ++index) {
    const int rows = (job.input.rows - row + passes - index - 1) / (passes - index);
    run_pass<Kernel, Kernel::kMaxRows>({job, stored, row, index, passes}, rows);
    row += rows;
  }
}

// sums[r][v] = product(sums[r][v], weight(v), input(r)), keeping the shorter side in registers.
template <int kRows, int kVectors, class Sum>
KT_INLINE void outer_product(Sum (&sums)[kRows][kVectors], auto weight, auto input, auto product) {
  if constexpr (kRows < kVectors) {
    decltype(input(0)) x[kRows];
    KT_UNROLL for (int r = 0; r < kRows; ++r) x[r] = input(r);
    KT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto w = weight(v);
      KT_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = product(sums[r][v], w, x[r]);
    }
  } else {
    decltype(weight(0)) w[kVectors];
    KT_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = weight(v);
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      const auto x = input(r);
      KT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = product(sums[r][v], w[v], x);
    }
  }
}

}  // namespace
}  // namespace kt
