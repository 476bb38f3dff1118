// The float, shuffle and conversion primitives of AVX2, which AVX-VNNI shares.
#pragma once

#include <immintrin.h>

#define KT_VECTOR_BYTES 32
#include "kernels/vector/types.h"

namespace kt {
namespace {

constexpr int kAccumulators = 12;

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
KT_INLINE I32 round_to_int(F32 v) { return I32(_mm256_cvtps_epi32(v)); }
KT_INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
KT_INLINE I32 load_u16(const void* from) { return I32(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
KT_INLINE void store_f16(void* to, F32 v) { store(to, _mm256_cvtps_ph(v, 0)); }

// Each 16 bytes of `table` are the same. Indices are under 16.
KT_INLINE I32 lookup(I32 table, I32 indices) {
  return I32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

KT_INLINE I32 smaller_bytes(I32 a, I32 b) { return I32(_mm256_min_epu8(__m256i(a), __m256i(b))); }
KT_INLINE I32 excess_bytes(I32 a, I32 b) { return I32(_mm256_subs_epu8(__m256i(a), __m256i(b))); }

// What a load would give from kBytes before `now`, where `before` lies.
template <int kBytes>
KT_INLINE I32 earlier_bytes(I32 before, I32 now) {
  const __m256i between = _mm256_permute2x128_si256(__m256i(before), __m256i(now), 0x21);
  return I32(_mm256_alignr_epi8(__m256i(now), between, 16 - kBytes));
}

KT_INLINE I32 load_i8(const void* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

KT_INLINE void store_i8(void* to, I32 v) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

}  // namespace
}  // namespace kt
