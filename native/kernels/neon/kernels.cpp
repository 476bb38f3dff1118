// Arm NEON with SDOT: one tile row is four operands, both of them signed.
#include <arm_neon.h>

#define KT_VECTOR_BYTES 16
#include "kernels/vector/types.h"

namespace kt {
namespace {

constexpr int kAccumulators = 24;
constexpr int kInt8Rows = 6;
constexpr int kInt4Rows = 3;
constexpr int kGroupRows = 3;
constexpr int kUnpackInt4From = 7;
constexpr int kTrellisRows = 3;
constexpr int kUnpackTrellisFrom = 7;
constexpr int kWeightBias = 0;

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
KT_INLINE I32 round_to_int(F32 v) { return vcvtnq_s32_f32(v); }
KT_INLINE F32 load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
KT_INLINE I32 load_u16(const void* from) { return I32(vmovl_u16(load<uint16x4_t>(from))); }
KT_INLINE void store_f16(void* to, F32 v) { store(to, vcvt_f16_f32(v)); }

KT_INLINE I32 load_i8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

KT_INLINE void store_i8(void* to, I32 v) {
  const int16x4_t words = vmovn_s32(v);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}

KT_INLINE I32 lookup(I32 table, I32 indices) {
  return I32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

KT_INLINE I32 smaller_bytes(I32 a, I32 b) { return I32(vminq_u8(uint8x16_t(a), uint8x16_t(b))); }
KT_INLINE I32 excess_bytes(I32 a, I32 b) { return I32(vqsubq_u8(uint8x16_t(a), uint8x16_t(b))); }

template <int kBytes>
KT_INLINE I32 earlier_bytes(I32 before, I32 now) {
  return I32(vextq_u8(uint8x16_t(before), uint8x16_t(now), 16 - kBytes));
}

using Weights = I32;
KT_INLINE Weights load_weights(const uint8_t* from) { return I32(load<U32>(from) ^ 0x80808080u); }

KT_INLINE I32 dot(I32 sum, Weights weights, I32 x) {
  return vdotq_s32(sum, int8x16_t(weights), int8x16_t(x));
}

using Partials = U32;  // The lanes in which dot_nibbles() adds.
KT_INLINE I32 dot_nibbles(I32 partial, I32 codes, I32 x) { return dot(partial, codes, x); }
KT_INLINE I32 dot_levels(I32 sum, I32 levels, I32 x) { return dot(sum, levels, x); }
KT_INLINE I32 add_group(I32 total, I32 partial, I32 subscale) { return total + partial * subscale; }

KT_INLINE I32 group_sum(I32 partial) { return partial; }

}  // namespace
}  // namespace kt

#include "kernels/vector/byte_sum.h"

#include "kernels/vector/all.h"

constinit const kt::Kernels kt::kNeonKernels = make_kernels("neon");
