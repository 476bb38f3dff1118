// What the vector matmuls share: register blocks, prefetching, and the final scaling.
#pragma once

#include "kernels/vector/types.h"

namespace kt {
namespace {

KT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// From Zen 4 on, an AMD core reads memory fastest as one stream. A Zen 3 or an Intel core reads a
// fifth more as four.
KT_INLINE bool prefers_streams() {
#if defined(KT_COMPACT)
  return true;  // So that the tests run this way on every CPU.
#elif defined(__x86_64__)
  return __builtin_cpu_is("intel") || !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// While some panels are multiplied, the upcoming ones are fetched into L2: front to back, as one
// stream, and evenly over all passes.
struct Lookahead {
  uintptr_t at;
  size_t step;  // The bytes to fetch for each line of weights that is multiplied.

  template <int kLines, int kLineBytes = 64>
  KT_INLINE void advance() {
    KT_UNROLL for (int line = 0; line < kLines; line += 64 / kLineBytes) prefetch(at + line * step);
    at += kLines * step;
  }
};

// Fetches a little ahead in each panel that is multiplied, and at their end goes on to the next.
struct PanelStreams {
  static constexpr size_t kLeadBytes = 2 << 10;
  uintptr_t at, end, next;
  size_t stride;

  template <int kPanels>
  KT_INLINE void advance() {
    at = at == end ? next : at;
    KT_UNROLL for (int p = 0; p < kPanels; ++p) prefetch(at + p * stride);
    at += 64;
  }
};

KT_INLINE float* output_row(const Matmul& job, int row) {
  const int32_t* add_into = job.output.add_into;
  return job.output.data + (add_into ? add_into[row] : row) * job.output.stride;
}

// Scales the sums of one row's outputs from `first` on, and writes or adds them.
template <int kVectors>
KT_INLINE void finish_row(const Matmul& job, int row, int first, const F32 (&sums)[kVectors]) {
  const F32 input_scale = splat(job.input.scales ? job.input.scales[row] : 1.0f);
  const float* scales = job.weights.scales;
  float* out = output_row(job, row) + first;
  F32 values[kVectors];
  KT_UNROLL for (int v = 0; v < kVectors; ++v) {
    values[v] =
        sums[v] * (scales ? load<F32>(scales + first + v * kLanes) * input_scale : input_scale);
  }
  if (job.output.add_into) {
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

constexpr uint32_t kLeadBytes = 4 << 10;  // How far a narrow pass fetches ahead of itself.

// The lines of weights in one panel.
template <class Kernel>
KT_INLINE uint32_t lines_of(const Panels& weights) {
  if constexpr (requires { Kernel::kLineInputs; }) {
    return weights.inputs / Kernel::kLineInputs;
  } else {
    return weights.inputs / 32 * Kernel::kBlockPlanes;
  }
}

struct Pass {
  const Matmul& job;
  size_t panel_bytes;  // As the weights lie in memory, before any unpacking.
  int row, index, count;
  bool narrow;

  // A pass takes `lines` steps through a panel.
  Lookahead lookahead(int panel, uint32_t lines) const {
    const uint32_t bytes = uint32_t(panel_bytes), share = index * job.weights.count + panel;
    const uintptr_t upcoming = uintptr_t(job.upcoming.data);
    if (narrow) {
      const uintptr_t first = uintptr_t(job.weights.data);
      if (bytes > kLeadBytes) return {first + panel * panel_bytes + kLeadBytes, 64};
      const int panels = job.weights.count;
      const int later = panel + smaller(panels, bytes > kLeadBytes / 2 ? 1 : 2);
      return {
          later < panels ? first + later * panel_bytes : upcoming + (later - panels) * panel_bytes,
          64};
    }
    const uint32_t steps = lines * count;
    return {upcoming + uint64_t(bytes) * share / count, (bytes + steps - 1) / steps};
  }
};

template <class Kernel, int kRows, int kPanels>
KT_INLINE void run_panels(const Pass& pass, int panel) {
  for (; panel + kPanels <= pass.job.weights.count; panel += kPanels) {
    Kernel::template block<kRows, kPanels>(
        pass.job, pass.row, panel, pass.lookahead(panel, lines_of<Kernel>(pass.job.weights)));
  }
  if constexpr (kPanels > 1) run_panels<Kernel, kRows, kPanels / 2>(pass, panel);
}

// The panels must fill whole blocks.
template <class Kernel, int kRows, int kPanels>
KT_INLINE void stream_panels(const Matmul& job) {
  const size_t stride = job.weights.stride;
  const size_t bytes = size_t(lines_of<Kernel>(job.weights)) * 64;
  for (int panel = 0; panel < job.weights.count; panel += kPanels) {
    const uintptr_t first = uintptr_t(job.weights.data) + panel * stride;
    const bool last = panel + kPanels == job.weights.count;
    Kernel::template block<kRows, kPanels>(
        job, 0, panel,
        PanelStreams{first + smaller(PanelStreams::kLeadBytes, bytes), first + bytes,
                     last ? uintptr_t(job.upcoming.data) : first + kPanels * stride, stride});
  }
}

template <class Kernel, int kRows>
KT_INLINE void run_pass(const Pass& pass, int rows) {
  if (rows == kRows) {
    constexpr int kPanels = panels_within(Kernel::kRegisters, kRows);
    if constexpr (kRows <= Kernel::kNarrowRows && kPanels > 1) {
      if (pass.narrow && prefers_streams() && pass.job.weights.count % kPanels == 0) {
        return stream_panels<Kernel, kRows, kPanels>(pass.job);
      }
    }
    if (pass.narrow) return run_panels<Kernel, kRows, 1>(pass, 0);
    // Each further shape of block takes time to compile.
    constexpr bool kPanelByPanel = requires { Kernel::kPanelByPanel; };
    run_panels<Kernel, kRows, kPanelByPanel ? 1 : kPanels>(pass, 0);
  } else if constexpr (kRows > 1) {
    run_pass<Kernel, kRows - 1>(pass, rows);
  }
}

// Cuts the rows into passes of nearly equal height, and each pass into register blocks.
template <class Kernel>
void run_blocks(const Matmul& job, size_t panel_bytes) {
  const int passes = (job.input.rows + Kernel::kMaxRows - 1) / Kernel::kMaxRows;
  // Memory bounds a few rows, so they read it in the order that it serves fastest.
  const bool narrow = job.input.rows <= Kernel::kNarrowRows;
  for (int index = 0, row = 0; index < passes; ++index) {
    const int rows = (job.input.rows - row + passes - index - 1) / (passes - index);
    run_pass<Kernel, Kernel::kMaxRows>({job, panel_bytes, row, index, passes, narrow}, rows);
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
