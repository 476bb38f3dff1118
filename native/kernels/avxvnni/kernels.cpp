// AVX-VNNI: the products of AVX-512 VNNI on the registers of AVX2.
#include "kernels/avx2/floats.h"

namespace kt {
namespace {

constexpr int kInt8Rows = 6;
constexpr int kInt4Rows = 3;
constexpr int kGroupRows = 3;
constexpr int kUnpackInt4From = 7;
constexpr int kTrellisRows = 3;
constexpr int kUnpackTrellisFrom = 7;
constexpr int kWeightBias = 128;

using Weights = I32;
KT_INLINE Weights load_weights(const uint8_t* from) { return load<I32>(from); }

KT_INLINE I32 dot(I32 sum, Weights weights, I32 x) {
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(x)));
}

using Partials = U32;  // The lanes in which dot_nibbles() adds.
KT_INLINE I32 dot_nibbles(I32 partial, I32 codes, I32 x) { return dot(partial, codes, x); }
KT_INLINE I32 dot_levels(I32 sum, I32 levels, I32 x) { return dot(sum, levels, x); }

KT_INLINE I32 add_group(I32 total, I32 partial, I32 subscale) {
  return I32(_mm256_dpwssd_avx_epi32(__m256i(total), __m256i(partial), __m256i(subscale & 0xffff)));
}

KT_INLINE I32 group_sum(I32 partial) { return partial; }

}  // namespace
}  // namespace kt

#include "kernels/vector/byte_sum.h"

#include "kernels/vector/all.h"

constinit const kt::Kernels kt::kAvxVnniKernels = make_kernels("avxvnni");
