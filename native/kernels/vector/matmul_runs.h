// Tiles whose nibbles pick levels, times int8 rows that have a scale for each 32 inputs.
//
// A run of 16 or 32 inputs gives (sum(level * x) * input scale) * scale, whose sum is an exact
// integer. The runs are added in float, in input order. A few rows look the levels up as they go.
// More have them spread out once, and that leaves kernels which the encodings share.
#pragma once

#include "kernels/vector/blocking.h"
#include "kernels/vector/rows.h"

namespace kt {
namespace {

// What makes a level unsigned, where the products need that. An offset takes it out of the sum.
constexpr int kLevelBias = kPairsSaturate ? Fp4Levels::kLargest : kWeightBias;

inline void quantize_runs(const float* x, int n, int8_t* codes, RunGroup* out) {
  constexpr int kGroups = 16, kHalfLanes = kShortestRun / 4;
  for (int first = 0; first < n; first += kGroups * kGroupInputs) {
    const int count = smaller(kGroups * kGroupInputs, n - first);
    InputGroup groups[kGroups];
    quantize_groups(x + first, count, codes + first, groups);
    Partials halves[kGroups * kGroupInputs / kVectorBytes];
    for (int i = 0; i < count / kVectorBytes; ++i) {
      const I32 biases = dot_nibbles(I32{}, I32(kLevelBias * 0x01010101u - U32{}),
                                     load<I32>(codes + first + i * kVectorBytes));
      halves[i] = -Partials(fold_lanes<kHalfLanes>(
          biases, [](I32 a, I32 b) { return I32(Partials(a) + Partials(b)); }));
    }
    const auto* lanes = reinterpret_cast<const uint8_t*>(halves);
    for (int g = 0; g < count / kGroupInputs; ++g, ++out) {
      const I32 low = splat(element<int32_t>(lanes, 2 * g * kHalfLanes));
      const I32 high = splat(element<int32_t>(lanes, (2 * g + 1) * kHalfLanes));
      *out = run_group(groups[g].scale);
      out->whole = I32(Partials(low) + Partials(high))[0] + (kPairsSaturate ? 0 : kCarrierBits);
      out->halves[0] = group_sum(low)[0] + kCarrierBits;
      out->halves[1] = group_sum(high)[0] + kCarrierBits;
    }
  }
}

template <class Codec, int kBias>
constexpr auto kBiasedLevels = [] {
  struct {
    uint8_t bytes[kVectorBytes];
  } table = {};
  for (int i = 0; i < kVectorBytes; ++i) table.bytes[i] = uint8_t(Codec::kLevels[i % 16] + kBias);
  return table;
}();

// Hides where a pointer came from. GCC would otherwise keep one for each row, and spill them all.
template <class T>
KT_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The same bits as float(sum) times a RunGroup's scale, from a sum that has kCarrierBits added.
KT_INLINE F32 scale_carried(I32 sum, const uint8_t* group) {
  return fma(F32(sum), splat(load<float>(group + offsetof(RunGroup, scale))),
             splat(load<float>(group + offsetof(RunGroup, less_carrier))));
}

// The arithmetic of one run. Levels are wide if two of their products could saturate.
//
// Sums start from their offset, with the carrier. AVX2 adds in int16, where the carrier does not
// fit. There a short run gets both afterwards. A long one would overflow, so it starts from an
// offset in each word, and only its true value has to fit.
template <int kRunInputs, bool kWide>
struct RunSums {
  static constexpr int kRun = kRunInputs;
  static constexpr int kBias = kWide ? 0 : kLevelBias;
  static constexpr int kMaxRows = kWide ? kInt8Rows : 6;

  static KT_INLINE I32 product(I32 sum, I32 levels, I32 x) {
    return kWide ? dot_levels(sum, levels, x) : dot_nibbles(sum, levels, x);
  }

  // `multiply` adds the run's products to the sums that it is given. `groups` are the first row's.
  template <int kRows, int kVectors>
  static KT_INLINE void add(F32 (&given)[kRows][kVectors], const uint8_t* groups, size_t stride,
                            size_t run, auto multiply, auto scales) {
    constexpr bool kShort = kRun == kShortestRun;
    // The totals stay in memory where the sums need the registers.
    auto& totals = 2 * kRows * kVectors > kAccumulators ? *opaque(&given) : given;
    const uint8_t* group = opaque(groups + run * kRun / kGroupInputs * sizeof(RunGroup));
    const uint8_t* offset = opaque(
        group + (kShort ? offsetof(RunGroup, halves) + run % 2 * 4 : offsetof(RunGroup, whole)));
    I32 sums[kRows][kVectors] = {};
    if constexpr (!kWide && !(kPairsSaturate && kShort)) {
      KT_UNROLL for (int r = 0; r < kRows; ++r) {
        KT_UNROLL for (I32& sum : sums[r]) sum = splat(load<int32_t>(offset + r * stride));
      }
    }
    multiply(sums);
    F32 scale[kVectors];
    KT_UNROLL for (int v = 0; v < kVectors; ++v) scale[v] = scales(v);
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      const uint8_t* input = group + r * stride;
      const I32 late = splat(load<int32_t>(offset + r * stride));
      KT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const I32 sum = kWide ? sums[r][v] : group_sum(sums[r][v]);
        const F32 term = !kPairsSaturate ? scale_carried(sum, input)
                         : kShort ? scale_carried(sum + late, input)
                                  : to_float(sum) * load<float>(input + offsetof(RunGroup, scale));
        totals[r][v] = fma(term, scale[v], totals[r][v]);
      }
    }
  }
};

template <class Codec>
using RunSumsOf = RunSums<Codec::kRun, (kPairsSaturate && Codec::kLargest > kLevelBias)>;

template <class Codec>
KT_INLINE size_t record_bytes(const Panels& weights) {
  return size_t(weights.inputs) / kTileInputs * Codec::kFormat.subscale_bytes;
}

template <class Codec>
struct DirectRuns {
  using Sums = RunSumsOf<Codec>;
  static constexpr int kLineInputs = 8;
  static constexpr int kNarrowRows = 2;
  static constexpr int kMaxRows = 4;
  static constexpr int kRegisters = kAccumulators / 2;  // Each total has a sum beside it.
  static constexpr bool kPanelByPanel = true;

  template <int kRows, int kPanels>
  __attribute__((noinline)) static void block(const Matmul& job, int row, int panel, auto ahead) {
    constexpr int kVectors = kPanels * kPanelVectors, kRuns = kGroupInputs / Codec::kRun;
    const size_t inputs = job.weights.inputs, w_stride = job.weights.stride;
    const size_t x_stride = job.input.stride, s_stride = record_bytes<Codec>(job.weights);
    const uint8_t* w = job.weights.data + panel * w_stride;
    const uint8_t* s = reinterpret_cast<const uint8_t*>(job.weights.subscales) + panel * s_stride;
    const uint8_t *x = job.input.data + row * x_stride, *groups = x + inputs;
    const I32 table = load<I32>(&kBiasedLevels<Codec, Sums::kBias>);
    Lookahead next_records = {uintptr_t(job.upcoming.subscales) + panel * s_stride,
                              Codec::kFormat.subscale_bytes / 2};

    const auto multiply = [&](I32(&sums)[kRows][kVectors]) KT_ALWAYS {
      x = opaque(x);
      KT_UNROLL for (int line = 0; line < Codec::kRun / 8; ++line, w += 64, x += 8) {
        ahead.template advance<kPanels>();
        KT_UNROLL for (int high = 0; high < 2; ++high) {
          const auto levels = [&](int v) KT_ALWAYS {
            const I32 pairs =
                load<I32>(w + v / kPanelVectors * w_stride + v % kPanelVectors * kVectorBytes);
            return lookup(table, high ? high_nibbles(pairs) : low_nibbles(pairs));
          };
          outer_product(
              sums, levels,
              [&](int r) { return splat(load<int32_t>(x + r * x_stride + 4 * high)); },
              [](I32 sum, I32 levels, I32 in) { return Sums::product(sum, levels, in); });
        }
      }
    };
    F32 totals[kRows][kVectors] = {};
    for (size_t group = 0; group < inputs / kGroupInputs; ++group) {
      next_records.advance<kPanels>();
      KT_UNROLL for (int within = 0; within < kRuns; ++within) {
        const size_t run = group * kRuns + within;
        Sums::add(totals, groups, x_stride, run, multiply, [&](int v) KT_ALWAYS {
          return Codec::scales(s + v / kPanelVectors * s_stride, run, v % kPanelVectors * kLanes);
        });
      }
    }
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      finish_row(job, row + r, panel * kPanelOutputs, totals[r]);
    }
  }
};

// With one vector for a panel, each input that is loaded would meet only one.
constexpr int kSpreadPanels = kPanelVectors == 1 ? 2 : 1;
constexpr int kSpreadVectors = kSpreadPanels * kPanelVectors;
constexpr int kSpreadRunsFromRows = 9;

template <int kRun>
struct SpreadRun {
  I32 levels[kRun / 4][kSpreadVectors];
  F32 scales[kSpreadVectors];
};

// Where the job has too few panels left, its last is repeated.
template <class Codec, int kBias>
__attribute__((noinline)) const SpreadRun<Codec::kRun>* spread_runs(const Matmul& job, int panel,
                                                                    Lookahead ahead) {
  auto* out = reinterpret_cast<SpreadRun<Codec::kRun>*>(job.scratch + -uintptr_t(job.scratch) % 64);
  const size_t runs = job.weights.inputs / Codec::kRun, s_stride = record_bytes<Codec>(job.weights);
  const size_t second = panel + 1 < job.weights.count, w_stride = second * job.weights.stride;
  const uint8_t* w = job.weights.data + panel * job.weights.stride;
  const uint8_t* s = reinterpret_cast<const uint8_t*>(job.weights.subscales) + panel * s_stride;
  const I32 table = load<I32>(&kBiasedLevels<Codec, kBias>);
  Lookahead next_records = {uintptr_t(job.upcoming.subscales) + panel * s_stride,
                            kSpreadPanels * s_stride / runs};
  for (size_t run = 0; run < runs; ++run) {
    ahead.advance<kSpreadPanels * Codec::kRun / 16>();
    next_records.advance<1>();
    KT_UNROLL for (int v = 0; v < kSpreadVectors; ++v) {
      out[run].scales[v] =
          Codec::scales(s + v / kPanelVectors * second * s_stride, run, v % kPanelVectors * kLanes);
    }
    KT_UNROLL for (int line = 0; line < Codec::kRun / 4; line += 2, w += 64) {
      KT_UNROLL for (int v = 0; v < kSpreadVectors; ++v) {
        const I32 pairs =
            load<I32>(w + v / kPanelVectors * w_stride + v % kPanelVectors * kVectorBytes);
        out[run].levels[line][v] = lookup(table, low_nibbles(pairs));
        out[run].levels[line + 1][v] = lookup(table, high_nibbles(pairs));
      }
    }
  }
  return out;
}

template <class Sums, int kRows>
__attribute__((noinline)) void multiply_runs(const Matmul& job, const SpreadRun<Sums::kRun>* spread,
                                             int row, int panel, Lookahead ahead) {
  const size_t inputs = job.weights.inputs, stride = job.input.stride;
  const uint8_t *x = job.input.data + row * stride, *groups = x + inputs;
  const auto multiply = [&](I32(&sums)[kRows][kSpreadVectors]) KT_ALWAYS {
    KT_UNROLL for (int line = 0; line < Sums::kRun / 4; ++line) {
      outer_product(
          sums, [&](int v) { return spread->levels[line][v]; },
          [&](int r) { return splat(load<int32_t>(x + r * stride + 4 * line)); },
          [](I32 sum, I32 levels, I32 in) { return Sums::product(sum, levels, in); });
    }
  };
  F32 totals[kRows][kSpreadVectors] = {};
  for (size_t run = 0; run < inputs / Sums::kRun; ++run, ++spread, x = opaque(x + Sums::kRun)) {
    ahead.advance<kSpreadPanels * Sums::kRun / 16>();
    Sums::add(totals, groups, stride, run, multiply, [&](int v) { return spread->scales[v]; });
  }
  KT_UNROLL for (int p = 0; p < kSpreadPanels; ++p) {
    if (panel + p == job.weights.count) break;
    KT_UNROLL for (int r = 0; r < kRows; ++r) {
      F32 own[kPanelVectors];
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) own[v] = totals[r][p * kPanelVectors + v];
      finish_row(job, row + r, (panel + p) * kPanelOutputs, own);
    }
  }
}

// From kSpreadRunsFromRows on, no pass is shorter than these.
template <class Sums, int kRows = Sums::kMaxRows>
KT_INLINE auto run_multiplier(int rows) {
  if constexpr (kRows > Sums::kMaxRows * 3 / 4) {
    if (rows < kRows) return run_multiplier<Sums, kRows - 1>(rows);
  }
  return &multiply_runs<Sums, kRows>;
}

// The spreading and each pass fetch an equal share of the upcoming panels.
template <class Sums>
__attribute__((noinline)) void multiply_spread_runs(
    const Matmul& job, const SpreadRun<Sums::kRun>* (*spread_out)(const Matmul&, int, Lookahead)) {
  const int passes = (job.input.rows + Sums::kMaxRows - 1) / Sums::kMaxRows;
  const size_t bytes = kSpreadPanels * job.weights.stride, shares = passes + 1;
  for (int panel = 0; panel < job.weights.count; panel += kSpreadPanels) {
    const auto ahead = [&](size_t share) -> Lookahead {
      return {uintptr_t(job.upcoming.data) + panel * job.weights.stride + bytes * share / shares,
              (128 + shares - 1) / shares};  // Sixteen inputs of a panel take 128 bytes.
    };
    const auto* spread = spread_out(job, panel, ahead(0));
    for (int pass = 0, row = 0; pass < passes; ++pass) {
      const int rows = (job.input.rows - row + passes - pass - 1) / (passes - pass);
      run_multiplier<Sums>(rows)(job, spread, row, panel, ahead(pass + 1));
      row += rows;
    }
  }
}

template <class Codec>
KT_INLINE void multiply_levels(const Matmul& job) {
  using Sums = RunSumsOf<Codec>;
  if (job.input.rows < kSpreadRunsFromRows) {
    return run_blocks<DirectRuns<Codec>>(job, job.weights.stride);
  }
  multiply_spread_runs<Sums>(job, spread_runs<Codec, Sums::kBias>);
}

}  // namespace
}  // namespace kt
