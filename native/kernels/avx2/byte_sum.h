// Attention's sums on AVX2.
//
// vpmaddubsw adds two products in int16. So queries and shares are scaled until each pair of them
// adds up to a byte, which costs far less precision than halving them all.
#pragma once

#include "kernels/avx2/floats.h"

namespace kt {
namespace {

constexpr int kAttentionRows = 12;
constexpr int kKeyBias = 128;
constexpr int kLargestShare = 255;
constexpr bool kPairsSaturate = true;

KT_INLINE __m256i pair_products(I32 unsigned_bytes, I32 signed_bytes) {
  return _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes));
}

KT_INLINE I32 widen_pairs(U16 words, int16_t factor) {
  return I32(_mm256_madd_epi16(__m256i(words), _mm256_set1_epi16(factor)));
}

struct WideSum {
  static constexpr int kRows = 4, kCount = 8;
  I32 sum;

  KT_INLINE WideSum plus(I32 unsigned_bytes, I32 signed_bytes) const {
    I32 next = sum + widen_pairs(U16(pair_products(unsigned_bytes, signed_bytes)), 1);
    asm("" : "+x"(next));  // Otherwise GCC reorders the additions, and spills their terms.
    return {next};
  }
  KT_INLINE I32 total() const { return sum; }
};

// Zen 1 and 2 have one integer multiplier, which widening would occupy half of the time. They add
// each word with wrapping, and its high byte apart, and those two give the exact sum.
struct SplitSum {
  static constexpr int kRows = 3, kCount = 6;
  static constexpr int kMaxDepth = 8;  // The low bytes of 128 words add up to an int16.
  U16 wrapped, high;

  KT_INLINE SplitSum plus(I32 unsigned_bytes, I32 signed_bytes) const {
    const __m256i pairs = pair_products(unsigned_bytes, signed_bytes);
    U16 next = wrapped + U16(pairs), next_high = high + U16(_mm256_srai_epi16(pairs, 8));
    asm("" : "+x"(next), "+x"(next_high));
    return {next, next_high};
  }
  KT_INLINE I32 total() const {
    return widen_pairs(high, 256) + widen_pairs(wrapped - (high << 8), 1);
  }
};

KT_INLINE void with_byte_sum(int depth, auto body) {
#ifdef KT_COMPACT
  const bool split = depth % 2;  // So that the tests run both on every CPU.
#else
  const bool split = __builtin_cpu_is("amdfam17h");
#endif
  if (split && depth <= SplitSum::kMaxDepth) return body.template operator()<SplitSum>();
  body.template operator()<WideSum>();
}

}  // namespace
}  // namespace kt
