// Attention in integers: its two products, and the softmax between them.
#pragma once

#include "kernels/vector/rows.h"

namespace kt {
namespace {

constexpr int kLeadBlocks = ByteProduct::kLeadBlocks;

// Writes one row's sums after another. It copies the job's fields, which its stores could alias.
template <bool kScores>
struct ByteWriter {
  KT_INLINE ByteWriter(const ByteProduct& job, int row, int first_column)
      : out(job.out + row * job.out_stride + first_column), out_stride(job.out_stride) {
    if constexpr (kScores) {
      row_sum = job.input.sums + row, row_scale = job.input.scales + row;
      scales = job.scales + first_column, addend_stride = job.addend_stride;
      addend = job.addend + row * addend_stride + first_column;
    }
  }

  template <int kVectors>
  KT_INLINE void write(const I32 (&sums)[kVectors]) {
    if constexpr (kScores) {
      const I32 excess = splat(*row_sum++ * kKeyBias);
      const F32 scale = splat(*row_scale++);
      KT_UNROLL for (int v = 0, at = 0; v < kVectors; ++v, at += kLanes) {
        store(out + at, fma(to_float(sums[v] - excess) * load<F32>(scales + at), scale,
                            load<F32>(addend + at)));
      }
      addend += addend_stride;
    } else {
      KT_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, to_float(sums[v]));
    }
    out += out_stride;
  }

  float* out;
  size_t out_stride, addend_stride = 0;
  const int32_t* row_sum = nullptr;
  const float *row_scale = nullptr, *scales = nullptr, *addend = nullptr;
};

// How later blocks are fetched: in order; each tile from a different block; or, where many rows
// pass over a block, a tile in each pass.
enum Fetch { kInOrder, kStreams, kSpread };

template <class Sum, bool kScores, int kRows, Fetch kFetch>
__attribute__((noinline)) void multiply_byte_rows(const ByteProduct& job, int first_row,
                                                  int end_row) {
  constexpr int kPanels = panels_within(Sum::kCount, kRows), kVectors = kPanels * kPanelVectors;
  const size_t x_stride = job.input.stride;
  const int depth = job.depth;
  for (int panel = 0; panel < job.groups * kMaxPanels; panel += kPanels) {
    const uint8_t* const* blocks = job.blocks + panel / kMaxPanels * depth;
    const size_t within = panel % kMaxPanels * kInt8TileBytes;
    for (int row = first_row; row < end_row; row += kRows) {
      const uint8_t* x = job.input.data + row * x_stride;
      Sum sums[kRows][kVectors] = {};
      for (int block = 0; block < depth; ++block) {
        constexpr int kFetches = kFetch == kSpread ? 1 : kPanels;
        const uint8_t *w = blocks[block] + within, *ahead[kFetches];
        KT_UNROLL for (int p = 0; p < kFetches; ++p) {
          const int lead = kLeadBlocks - (kFetch == kStreams ? panel % kMaxPanels + p : 0);
          const unsigned tile = kFetch == kSpread ? unsigned(row) / kRows % kPanels : p;
          ahead[p] =
              blocks[block + lead] + within + tile * (kFetch == kInOrder ? 64 : kInt8TileBytes);
        }
        _Pragma("GCC unroll 2") for (int line = 0; line < kTileInputs / 4;
                                     ++line, x += 4, w += 64) {
          KT_UNROLL for (const uint8_t* first : ahead) {
            __builtin_prefetch(first + line * (kFetch == kInOrder ? 64 * kPanels : 64));
          }
          outer_product(
              sums,
              [&](int v) {
                const I32 tile = load<I32>(w + v / kPanelVectors * kInt8TileBytes +
                                           v % kPanelVectors * kVectorBytes);
                return kScores && !kKeyBias ? I32(U32(tile) ^ 0x80808080u) : tile;
              },
              [&](int r) { return splat(load<int32_t>(x + r * x_stride)); },
              [](Sum sum, I32 tile, I32 in) {
                return kScores ? sum.plus(tile, in) : sum.plus(in, tile);
              });
        }
      }
      ByteWriter<kScores> writer(job, row, panel * kPanelOutputs);
      KT_UNROLL for (int r = 0; r < kRows; ++r) {
        I32 totals[kVectors];
        KT_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = sums[r][v].total();
        writer.write(totals);
      }
    }
  }
}

template <class Sum, bool kScores, int kRows = Sum::kRows>
void multiply_bytes_by(const ByteProduct& job, int row = 0) {
  int blocks = (job.input.rows - row) / kRows;
  // A last block of one row would be the slowest.
  if (kRows > 2 && blocks && (job.input.rows - row) % kRows == 1) --blocks;
  const int end = row + blocks * kRows;
  if (kRows == Sum::kRows && job.input.rows >= kAttentionRows) {
    multiply_byte_rows<Sum, kScores, Sum::kRows, kSpread>(job, row, end);
  } else if (blocks && prefers_streams()) {
    multiply_byte_rows<Sum, kScores, kRows, kStreams>(job, row, end);
  } else if (blocks) {
    multiply_byte_rows<Sum, kScores, kRows, kInOrder>(job, row, end);
  }
  if constexpr (kRows > 1) multiply_bytes_by<Sum, kScores, kRows - 1>(job, end);
}

template <bool kScores>
void multiply_bytes(const ByteProduct& job) {
  with_byte_sum(job.depth, [&]<class Sum> { multiply_bytes_by<Sum, kScores>(job); });
}

inline RowScale quantize_query(const float* x, int n, int8_t* codes) {
  if constexpr (!kPairsSaturate) return quantize(x, n, codes);
  I32 bits = {};
  for (int at = 0; at < n; at += kLanes) {
    const F32 v = load<F32>(x + at);
    bits = larger(bits, larger(I32(v) & 0x7fffffff, I32(v + swap_lanes<1>(v)) & 0x7fffffff));
  }
  return quantize_within(x, n, F32(fold_lanes(bits, larger))[0], codes);
}

// It is volatile because GCC clamps to a known number in two steps, and to any other in one.
const volatile float kLeastExponent = -88;

// kLargestShare * exp(x) for x from kLeastExponent, which gives 0, to 0, to 1e-4. NaN stays NaN.
KT_INLINE F32 share_of(F32 x) {
  constexpr float kLog2e = 1.44269504f, kRounder = 0x1.8p23f + 127, kTop = kLargestShare;
  const F32 rounded = fma(x, splat(kLog2e), splat(kRounder));
  const F32 f = fma(x, splat(kLog2e), kRounder - rounded);
  F32 series = fma(f, splat(0.05500893f * kTop), splat(0.24221096f * kTop));
  series = fma(fma(series, f, splat(0.69328293f * kTop)), f, splat(kTop));
  return series * F32(U32(rounded) << 23);
}

constexpr int kQuarter = kTileInputs / 4;

// Calls body(the first of some lanes, their place among the shares), for a quarter of each block.
KT_INLINE void for_quads(int n, auto body) {
  for (int block = 0; block < n; block += kTileInputs) {
    KT_UNROLL for (int i = 0; i < kQuarter; i += kLanes) body(block + i, block + 4 * i);
  }
}

// The reference of `out` is the largest score at first.
KT_INLINE void weigh_row(float* scores, const float* inverse_scales, int n, uint8_t* shares,
                         Partial out) {
  const auto put = [shares](int to, const F32(&quad)[4]) {
    U32 bytes = U32(round_to_int(quad[0]));
    KT_UNROLL for (int j = 1; j < 4; ++j) bytes |= U32(round_to_int(quad[j])) << 8 * j;
    store(shares + to, bytes);
  };

  const F32 largest = splat(out.reference()), least = splat(kLeastExponent);
  F32 sums[2] = {}, widest = {};
  for_quads(n, [&](int at, int to) {
    F32 quad[4];
    KT_UNROLL for (int j = 0; j < 4; ++j, at += kQuarter) {
      quad[j] = share_of(larger(load<F32>(scores + at) - largest, least));
      sums[j % 2] = fma(quad[j], load<F32>(inverse_scales + at), sums[j % 2]);
      if (kPairsSaturate) store(scores + at, quad[j]);
    }
    if (!kPairsSaturate) return put(to, quad);
    widest = larger(widest, larger(quad[0] + quad[1], quad[2] + quad[3]));
  });
  out.weight_sum() = fold_lanes(sums[0] + sums[1], plus)[0];
  if (!kPairsSaturate) return;

  const float pair = fold_lanes(widest, larger)[0] * (1.0f / kLargestShare), shrink = 1 / pair;
  for_quads(n, [&](int at, int to) {
    F32 quad[4];
    KT_UNROLL for (int j = 0; j < 4; ++j) quad[j] = load<F32>(scores + at + j * kQuarter) * shrink;
    put(to, quad);
  });
  // The logarithm of a number from 1 to 2, to 1e-4.
  const float z = (pair - 1) / (pair + 1), zz = z * z;
  out.reference() += z * (2 + zz * (2.0f / 3 + zz * 0.43f));
  out.weight_sum() *= shrink;
}

// All the maxima come first, so that no row waits for its own.
inline void weigh_shares(const Softmax& given) {
  const Softmax job = given;  // The bytes that are stored could alias the caller's.
  for (int row = 0; row < job.rows; ++row) {
    const float* scores = job.scores + row * job.score_stride;
    F32 largest = splat(-kInfinity);
    for_quads(job.n, [&](int at, int) {
      const auto score = [&](int j) { return load<F32>(scores + at + j * kQuarter); };
      largest = larger(largest, larger(larger(score(0), score(1)), larger(score(2), score(3))));
    });
    job.out.row(row).reference() = fold_lanes(largest, larger)[0];
  }
  for (int row = 0; row < job.rows; ++row) {
    weigh_row(job.scores + row * job.score_stride, job.inverse_scales, job.n,
              job.shares + row * job.share_stride, job.out.row(row));
  }
}

// Which of two references is the larger cannot be predicted, so there is no branch on it.
inline void absorb(Partial into, Partial later, int rows) {
  for (; rows > 0; --rows, into = into.row(1), later = later.row(1)) {
    if (later.weight_sum() == 0) continue;
    if (into.weight_sum() == 0) {
      __builtin_memcpy(into.data, later.data, (into.dim + 2) * sizeof(float));
      continue;
    }
    const F32 gap = splat(later.reference() - into.reference());
    const F32 shrink = exp(F32(U32(gap) | 0x80000000u)), one = splat(1.0f);
    const F32 old_share = gap > 0 ? shrink : one, new_share = gap > 0 ? one : shrink;
    const auto merged = [&](F32 old, F32 added) { return fma(added, new_share, old * old_share); };
    for (int at = 0; at < into.dim; at += kLanes) {
      store(into.data + at, merged(load<F32>(into.data + at), load<F32>(later.data + at)));
    }
    into.weight_sum() = merged(splat(into.weight_sum()), splat(later.weight_sum()))[0];
    into.reference() = larger(into.reference(), later.reference());
  }
}

inline void add_relus(const float* x, size_t stride, const float* weights, int rows, int n,
                      float* out) {
  constexpr int kVectors = 4;
  for (int first = 0; first < n; first += kVectors * kLanes) {
    F32 sums[kVectors];
    KT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load<F32>(out + first + v * kLanes);
    for (int r = 0; r < rows; ++r) {
      KT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 positive = larger(load<F32>(x + r * stride + first + v * kLanes), F32{});
        sums[v] = fma(positive, splat(weights[r]), sums[v]);
      }
    }
    KT_UNROLL for (int v = 0; v < kVectors; ++v) store(out + first + v * kLanes, sums[v]);
  }
}

}  // namespace
}  // namespace kt
