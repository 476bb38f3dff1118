// AVX-512 with VNNI: one tile row is one operand.
#pragma once

#include <immintrin.h>

#define KT_VECTOR_BYTES 64
#include "kernels/vector/types.h"

namespace kt {
namespace {

constexpr int kAccumulators = 24;
constexpr int kInt8Rows = 6;
constexpr int kInt4Rows = 3;
constexpr int kGroupRows = 6;
constexpr int kUnpackInt4From = 7;  // Rows from which unpacking int4 to int8 pays.
constexpr int kTrellisRows = 6;
constexpr int kUnpackTrellisFrom = 13;
constexpr int kWeightBias = 128;  // What dot() leaves in each weight.

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
KT_INLINE I32 round_to_int(F32 v) { return I32(_mm512_cvtps_epi32(v)); }
KT_INLINE F32 load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
KT_INLINE I32 load_u16(const void* from) { return I32(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
KT_INLINE I32 load_i8(const void* from) { return I32(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
KT_INLINE void store_f16(void* to, F32 v) { store(to, _mm512_cvtps_ph(v, 0)); }
KT_INLINE void store_i8(void* to, I32 v) { store(to, _mm512_cvtepi32_epi8(__m512i(v))); }

KT_INLINE I32 lookup(I32 table, I32 indices) {
  return I32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

KT_INLINE I32 smaller_bytes(I32 a, I32 b) { return I32(_mm512_min_epu8(__m512i(a), __m512i(b))); }
KT_INLINE I32 excess_bytes(I32 a, I32 b) { return I32(_mm512_subs_epu8(__m512i(a), __m512i(b))); }

template <int kBytes>
KT_INLINE I32 earlier_bytes(I32 before, I32 now) {
  const __m512i between = _mm512_alignr_epi64(__m512i(now), __m512i(before), 6);
  return I32(_mm512_alignr_epi8(__m512i(now), between, 16 - kBytes));
}

using Weights = I32;
KT_INLINE Weights load_weights(const uint8_t* from) { return load<I32>(from); }

KT_INLINE I32 dot(I32 sum, Weights weights, I32 x) {
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}

using Partials = U32;  // The lanes in which dot_nibbles() adds.
KT_INLINE I32 dot_nibbles(I32 partial, I32 codes, I32 x) { return dot(partial, codes, x); }
KT_INLINE I32 dot_levels(I32 sum, I32 levels, I32 x) { return dot(sum, levels, x); }

// A group's sum fits in the low half of its lane, so one word product scales and adds it.
KT_INLINE I32 add_group(I32 total, I32 partial, I32 subscale) {
  return I32(_mm512_dpwssd_epi32(__m512i(total), __m512i(partial), __m512i(subscale & 0xffff)));
}

KT_INLINE I32 group_sum(I32 partial) { return partial; }

}  // namespace
}  // namespace kt

#include "kernels/vector/byte_sum.h"
