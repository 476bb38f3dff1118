// Panels that take float inputs: bf16 and f32 for weights, and f16 for the KV cache.
#pragma once

#include "kernels/codecs/codec.h"

namespace kt {
namespace {

template <Encoding kEncoding>
  requires(kEncoding == kBf16 || kEncoding == kF32 || kEncoding == kF16)
struct Codec<kEncoding> {
  static constexpr Format kFormat = kEncoding == kBf16  ? Format{"bf16", 16}
                                    : kEncoding == kF16 ? Format{"f16", 16}
                                                        : Format{"f32", 32};

  static float value(const uint8_t* data, int index) {
    if constexpr (kEncoding == kF32) return element<float>(data, index);
    const uint32_t bits = element<uint16_t>(data, index);
    return kEncoding == kF16 ? half_value(bits) : __builtin_bit_cast(float, bits << 16);
  }

  static float code(const Panels& weights, int n, int k) {
    return value(weights.data + n / 16 * weights.stride + k * weights.input_stride, n % 16);
  }

#ifdef KT_VECTOR_BYTES
  static KT_INLINE F32 widen(const uint8_t* from) {
    if constexpr (kEncoding == kBf16) return F32(U32(load_u16(from)) << 16);
    if constexpr (kEncoding == kF16) return load_f16(from);
    return load<F32>(from);
  }
#endif
};

}  // namespace
}  // namespace kt
