// int4-exact tiles: another format's 4-bit codes, with its scales in the records of a Grouping.
#pragma once

#include "kernels/codecs/floats.h"
#include "kernels/codecs/int4.h"

namespace kt {
namespace {

template <>
struct Codec<kExact> {
  static constexpr Format kFormat = {
      .name = "int4_exact", .bits = 4, .inputs = Format::kGroupScales, .grouping = true};

  static int code(const Panels& weights, int n, int k) { return nibble(weights, n, k); }

  // A weight is scale * code + base.
  static std::pair<float, float> terms(const Panels& weights, int n, int k) {
    const Grouping& grouping = weights.grouping;
    const size_t records = (weights.inputs + grouping.inputs - 1) / grouping.inputs;
    const uint8_t* record = reinterpret_cast<const uint8_t*>(weights.subscales) +
                            (n / 16 * records + k / grouping.inputs) * grouping.record_bytes;
    const uint8_t* rest = record + (grouping.scale == kF32 ? 64 : 32);
    const int lane = n % 16, level = k % grouping.inputs / kGroupInputs * 16 + lane;
    const float scale = grouping.scale == kF16    ? Codec<kF16>::value(record, lane)
                        : grouping.scale == kBf16 ? Codec<kBf16>::value(record, lane)
                                                  : Codec<kF32>::value(record, lane);
    switch (grouping.offset) {
      case Grouping::kCentre:
        return {scale, scale * -8};
      case Grouping::kZero:
        return {scale, -scale * rest[lane]};
      case Grouping::kMinimum:
        return {scale, Codec<kF16>::value(rest, lane)};
      default:
        return {scale * rest[32 + level], -Codec<kF16>::value(rest, lane) * rest[160 + level]};
    }
  }

#ifdef KT_VECTOR_BYTES
  using Product = NibbleProduct;

  static KT_INLINE void unpack(const uint8_t* w, const int8_t*, uint8_t* out) {
    KT_UNROLL for (int at = 0; at < kInt8TileBytes / 2; at += kVectorBytes) {
      const I32 pairs = load<I32>(w + at);
      store(out + at / 64 * 64 + at, low_nibbles(pairs));
      store(out + at / 64 * 64 + at + 64, high_nibbles(pairs));
    }
  }

  static KT_INLINE F32 load_u8(const uint8_t* from) { return to_float(load_i8(from) & 0xff); }

  // Walks the records of some panels, kGroupInputs at a step.
  class Scales {
   public:
    KT_INLINE Scales(const Panels& weights, int panel)
        : grouping_(weights.grouping),
          stride_(size_t(weights.inputs + grouping_.inputs - 1) / grouping_.inputs *
                  grouping_.record_bytes),
          record_(reinterpret_cast<const uint8_t*>(weights.subscales) + panel * stride_) {}

    struct Terms {
      F32 scale, base;
    };

    // For vector `v` of the outputs.
    KT_INLINE Terms get(int v) const {
      const uint8_t* record = record_ + v / kPanelVectors * stride_;
      const int lane = v % kPanelVectors * kLanes;
      const F32 scale = grouping_.scale == kF16    ? load_f16(record + 2 * lane)
                        : grouping_.scale == kBf16 ? F32(U32(load_u16(record + 2 * lane)) << 16)
                                                   : load<F32>(record + 4 * lane);
      const uint8_t* rest = record + (grouping_.scale == kF32 ? 64 : 32);
      if (grouping_.offset == Grouping::kTwoLevel) {
        const uint8_t* levels = rest + 32 + within_ / 2 + lane;
        return {scale * load_u8(levels), -load_f16(rest + 2 * lane) * load_u8(levels + 128)};
      }
      if (grouping_.offset == Grouping::kCentre) return {scale, scale * -8.0f};
      if (grouping_.offset == Grouping::kZero) return {scale, -scale * load_u8(rest + lane)};
      return {scale, load_f16(rest + 2 * lane)};
    }

    KT_INLINE void next() {
      within_ += kGroupInputs;
      if (within_ == grouping_.inputs) within_ = 0, record_ += grouping_.record_bytes;
    }

    size_t stride() const { return stride_; }

   private:
    const Grouping grouping_;
    const size_t stride_;
    const uint8_t* record_;
    int within_ = 0;
  };
#endif
};

}  // namespace
}  // namespace kt
