// int4 tiles, with a sub-scale for each 32 inputs.
//
// Few rows multiply the stored nibbles (code + 8). Each group starts from -8 times the sum of its
// inputs, and so ends within 8 * 127 * 32, in int16, before its sub-scale multiplies it. Many rows
// first unpack the tiles to int8. Both give the same integers.
#pragma once

#include "kernels/codecs/codec.h"

namespace kt {
namespace {

inline int nibble(const Panels& weights, int n, int k) {
  const int pair = weights.data[n / 16 * weights.stride + k / 8 * 64 + n % 16 * 4 + k % 4];
  return k & 4 ? pair >> 4 : pair & 15;
}

#ifdef KT_VECTOR_BYTES
KT_INLINE I32 low_nibbles(I32 pairs) { return pairs & 0x0f0f0f0f; }
KT_INLINE I32 high_nibbles(I32 pairs) { return low_nibbles(I32(U32(pairs) >> 4)); }

#ifndef KT_OWN_SUBSCALES
// The sub-scales of one vector of outputs, for the first or second group of a tile.
KT_INLINE I32 load_subscales(const int8_t* from, int group) {
  return I32(U32(load_u16(from)) << (24 - 8 * group)) >> 24;
}
#endif

inline void group_offsets(const int8_t* codes, int n, int32_t* offsets) {
  constexpr int kRun = smaller(kLanes, kGroupInputs / 4);
  constexpr int kStep = kVectorBytes > kGroupInputs ? kVectorBytes : kGroupInputs;
  for (int i = 0; i < n; i += kStep) {
    I32 partial = {};
    KT_UNROLL for (int at = 0; at < kStep; at += kVectorBytes) {
      partial = dot_nibbles(partial, splat(0x08080808), load<I32>(codes + i + at));
    }
    const Partials negated = -Partials(
        fold_lanes<kRun>(partial, [](I32 a, I32 b) { return I32(Partials(a) + Partials(b)); }));
    KT_UNROLL for (int lane = 0; lane < kLanes; lane += kRun)* offsets++ = I32(negated)[lane];
  }
}

struct NibbleProduct {
  // Adds one group's nibbles times its inputs to `partials`, and moves `w` and `x` past it.
  template <int kRows, int kVectors>
  static KT_INLINE void multiply_group(I32 (&partials)[kRows][kVectors], const uint8_t*& w,
                                       size_t w_stride, const uint8_t*& x, size_t x_stride,
                                       auto& ahead) {
    const auto multiply_line = [&]() __attribute__((always_inline)) {
      ahead.template advance<kVectors / kPanelVectors>();
      const auto pairs = [&](int v) {
        return load<I32>(w + v / kPanelVectors * w_stride + v % kPanelVectors * kVectorBytes);
      };
      const auto product = [](I32 sum, I32 codes, I32 in) { return dot_nibbles(sum, codes, in); };
      outer_product(
          partials, [&](int v) { return low_nibbles(pairs(v)); },
          [&](int r) { return splat(load<int32_t>(x + r * x_stride)); }, product);
      outer_product(
          partials, [&](int v) { return high_nibbles(pairs(v)); },
          [&](int r) { return splat(load<int32_t>(x + r * x_stride + 4)); }, product);
      w += 64, x += 8;
    };
    // With one row, the loop's own steps would take as long as its products.
    if constexpr (kRows * kVectors <= kPanelVectors) {
      KT_UNROLL for (int line = 0; line < 4; ++line) multiply_line();
    } else {
      _Pragma("GCC unroll 1") for (int line = 0; line < 4; ++line) multiply_line();
    }
  }
};
#endif

template <>
struct Codec<kInt4> {
  static constexpr int kSubscaleTileBytes = 32;
  static constexpr Format kFormat = {.name = "int4",
                                     .bits = 4,
                                     .inputs = Format::kRowScale,
                                     .subscale_bytes = kSubscaleTileBytes,
                                     .offsets = true};

  static int code(const Panels& weights, int n, int k) {
    const int tile = n / 16 * (weights.inputs / kTileInputs) + k / 64;
    const int subscale = weights.subscales[tile * kSubscaleTileBytes + n % 16 * 2 + k % 64 / 32];
    return (nibble(weights, n, k) - 8) * subscale;
  }

#ifdef KT_VECTOR_BYTES
  // A 16-bit lane holds two nibbles of one output. s * nibble + (128 - 8s) is in 0..248 for each,
  // so the lane's product and sum, modulo 2^16, carry nothing from one byte into the other.
  static KT_INLINE void unpack(const uint8_t* w, const int8_t* s, uint8_t* out) {
    KT_UNROLL for (int group = 0; group < 2; ++group) {
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const U32 subscale = U32(load_subscales(s + v * kLanes * 2, group));
        const U16 factor = U16((subscale & 0xffff) | subscale << 16);
        const U16 base = uint16_t(0x8080) - factor * uint16_t(0x0808);
        KT_UNROLL for (int line = group * 4; line < group * 4 + 4; ++line) {
          const I32 pairs = load<I32>(w + line * 64 + v * kVectorBytes);
          uint8_t* to = out + line * 128 + v * kVectorBytes;
          store(to, U16(low_nibbles(pairs)) * factor + base);
          store(to + 64, U16(high_nibbles(pairs)) * factor + base);
        }
      }
    }
  }

  struct Direct {
    static constexpr bool takes(int rows) { return !kUnpackInt4From || rows < kUnpackInt4From; }
    static constexpr int kLineInputs = 8;
    static constexpr int kNarrowRows = 2;
    static constexpr int kMaxRows = kInt4Rows;
    static constexpr int kRegisters = kAccumulators / 2;  // Each sum has a partial beside it.

    template <int kRows, int kPanels>
    __attribute__((noinline)) static void block(const Matmul& job, int row, int panel, auto ahead) {
      constexpr int kVectors = kPanels * kPanelVectors;
      const int inputs = job.weights.inputs, tiles = inputs / kTileInputs;
      const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
      const size_t s_stride = size_t(tiles) * kSubscaleTileBytes;
      const uint8_t* w = job.weights.data + panel * w_stride;
      const int8_t* s = job.weights.subscales + panel * s_stride;
      const uint8_t* x = job.input.data + row * x_stride;
      const uint8_t* offsets = x + inputs;
      const uintptr_t next_subscales = uintptr_t(job.upcoming.subscales) + panel * s_stride;

      I32 totals[kRows][kVectors] = {};
      for (int tile = 0; tile < tiles; ++tile, s += kSubscaleTileBytes) {
        KT_UNROLL for (int p = 0; p < kPanels; p += 2) {
          prefetch(next_subscales + (size_t(tile) * kPanels + p) * kSubscaleTileBytes);
        }
        KT_UNROLL for (int group = 0; group < 2; ++group, offsets += 4) {
          I32 partials[kRows][kVectors];
          KT_UNROLL for (int r = 0; r < kRows; ++r) {
            const I32 offset = splat(load<int32_t>(offsets + r * x_stride));
            KT_UNROLL for (int v = 0; v < kVectors; ++v) partials[r][v] = offset;
          }
          NibbleProduct::multiply_group(partials, w, w_stride, x, x_stride, ahead);
          KT_UNROLL for (int v = 0; v < kVectors; ++v) {
            const I32 subscale = load_subscales(
                s + v / kPanelVectors * s_stride + v % kPanelVectors * kLanes * 2, group);
            KT_UNROLL for (int r = 0; r < kRows; ++r) {
              totals[r][v] = add_group(totals[r][v], partials[r][v], subscale);
            }
          }
        }
      }
      KT_UNROLL for (int r = 0; r < kRows; ++r) {
        finish_integer_row(job, row + r, panel * kPanelOutputs, 0, totals[r]);
      }
    }
  };
#endif
};

}  // namespace
}  // namespace kt
