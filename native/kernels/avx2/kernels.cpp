// AVX2: one tile row is two operands.
//
// vpmaddubsw adds two products in int16, with saturation. For int8 it takes |weight| and the input
// with the weight's sign, so a pair is at most 2 * 127 * 127. For int4 an int16 lane holds a whole
// group: 16 products of at most 8 * 127, once the offset is taken out, or 15 * 127 without one.
#include "kernels/avx2/byte_sum.h"

namespace kt {
namespace {

constexpr int kInt8Rows = 4;
constexpr int kInt4Rows = 4;
constexpr int kGroupRows = 3;
constexpr int kUnpackInt4From = 0;  // Never: int4 multiplies faster than int8 here.
constexpr int kTrellisRows = 2;
constexpr int kUnpackTrellisFrom = 3;
constexpr int kWeightBias = 0;

struct Weights {
  __m256i size, sign;
};

KT_INLINE Weights load_weights(const uint8_t* from) {
  const __m256i weights = _mm256_xor_si256(load<__m256i>(from), _mm256_set1_epi8(-128));
  return {_mm256_abs_epi8(weights), weights};
}

KT_INLINE I32 dot(I32 sum, Weights weights, I32 x) {
  const __m256i pairs =
      _mm256_maddubs_epi16(weights.size, _mm256_sign_epi8(__m256i(x), weights.sign));
  sum = I32(U32(sum) + U32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  asm("" : "+x"(sum));  // Otherwise GCC reorders the additions, and spills their terms.
  return sum;
}

KT_INLINE I32 dot_levels(I32 sum, I32 levels, I32 x) {
  return dot(sum, {_mm256_abs_epi8(__m256i(levels)), __m256i(levels)}, x);
}

using Partials = U16;

KT_INLINE I32 dot_nibbles(I32 partial, I32 codes, I32 x) {
  partial = I32(U16(partial) + U16(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
  asm("" : "+x"(partial));
  return partial;
}

// Gives each sub-scale in both words of its lane, as add_group() takes it.
#define KT_OWN_SUBSCALES
KT_INLINE I32 load_subscales(const int8_t* from, int group) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(from));
  const I32 picks = (I32{0, 2, 4, 6, 8, 10, 12, 14} + group) * 0x01010101;
  return I32(_mm256_srai_epi16(_mm256_shuffle_epi8(both, __m256i(picks)), 8));
}

KT_INLINE I32 add_group(I32 total, I32 partial, I32 subscale) {
  return total + I32(_mm256_madd_epi16(__m256i(partial), __m256i(subscale)));
}

KT_INLINE I32 group_sum(I32 partial) {
  return I32(_mm256_madd_epi16(__m256i(partial), _mm256_set1_epi16(1)));
}

}  // namespace
}  // namespace kt

#include "kernels/vector/all.h"

#include "kernels/codecs/int4_spread.h"
#include "kernels/codecs/trellis_rows.h"

constinit const kt::Kernels kt::kAvx2Kernels =
    with_passing_rows(with_spread_int4(make_kernels("avx2")));
