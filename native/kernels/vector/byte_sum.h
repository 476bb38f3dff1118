// Attention's sums, for the instruction sets whose dot() adds four products in one step.
#pragma once

namespace kt {
namespace {

constexpr int kAttentionRows = 24;  // Their scores fit in L1.
constexpr int kKeyBias = kWeightBias;
constexpr int kLargestShare = kWeightBias ? 255 : 127;  // With no bias, both operands are signed.
constexpr bool kPairsSaturate = false;

struct ByteSum {
  static constexpr int kRows = 6, kCount = kAccumulators;
  I32 sum;

  KT_INLINE ByteSum plus(I32 unsigned_bytes, I32 signed_bytes) const {
    return {dot(sum, unsigned_bytes, signed_bytes)};
  }
  KT_INLINE I32 total() const { return sum; }
};

KT_INLINE void with_byte_sum(int, auto body) { body.template operator()<ByteSum>(); }

}  // namespace
}  // namespace kt
