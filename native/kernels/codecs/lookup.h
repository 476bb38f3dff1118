// mxfp4, nvfp4, iq4-nl and iq4-xs tiles: each nibble picks one of sixteen levels.
//
// `scale` and `scales` take the records of one panel, and give the scale of one run of inputs.
#pragma once

#include "kernels/codecs/floats.h"
#include "kernels/codecs/int4.h"

namespace kt {
namespace {

consteval Format lookup_format(const char* name, int record_bytes_for_a_tile) {
  return {.name = name,
          .bits = 4,
          .inputs = Format::kRunScales,
          .subscale_bytes = record_bytes_for_a_tile};
}

// The levels are twice the values, so each scale is half of what its byte says.
struct Fp4Levels {
  static constexpr int8_t kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int kLargest = 12;

  static int code(const Panels& weights, int n, int k) { return kLevels[nibble(weights, n, k)]; }
};

struct Iq4Levels {
  static constexpr int8_t kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                       1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr int kLargest = 127;

  static int code(const Panels& weights, int n, int k) { return kLevels[nibble(weights, n, k)]; }
};

template <>
struct Codec<kMxfp4> : Fp4Levels {
  static constexpr Format kFormat = lookup_format("mxfp4", 32);
  static constexpr int kRun = 32;

  // The two least exponents count as zero, since subnormal floats are slow.
  static float scale(const uint8_t* records, unsigned run, int lane) {
    const int exponent = records[run * 16 + lane];
    return exponent ? __builtin_bit_cast(float, (exponent - 1) << 23) : 0;
  }

#ifdef KT_VECTOR_BYTES
  // One saturating subtraction takes 1 from the low byte, and clears the sign's three.
  static KT_INLINE F32 scales(const uint8_t* records, unsigned run, int lane) {
    return F32(excess_bytes(load_i8(records + run * 16 + lane), splat(int32_t(0xffffff01))) << 23);
  }
#endif
};

template <>
struct Codec<kNvfp4> : Fp4Levels {
  static constexpr Format kFormat = [] {
    Format format = lookup_format("nvfp4", 64);
    format.factors = true;
    return format;
  }();
  static constexpr int kRun = 16;

  static float scale(const uint8_t* records, unsigned run, int lane) {
    const int exponent = records[run * 16 + lane] >> 3 & 15, top = records[run * 16 + lane] & 7;
    return (exponent ? (8 + top) << (exponent - 1) : top) * 0x1p-10f;
  }

#ifdef KT_VECTOR_BYTES
  // Each byte is read as a normal float. The other formula is smaller just for the subnormal ones.
  static KT_INLINE F32 scales(const uint8_t* records, unsigned run, int lane) {
    const F32 normal = F32((load_i8(records + run * 16 + lane) + (119 << 3)) << 20);
    const F32 subnormal = fma(normal, splat(2.0f), splat(-0x1p-7f));
    return subnormal < normal ? subnormal : normal;
  }
#endif
};

template <>
struct Codec<kIq4Nl> : Iq4Levels {
  static constexpr Format kFormat = lookup_format("iq4_nl", 64);
  static constexpr int kRun = 32;

  static float scale(const uint8_t* records, unsigned run, int lane) {
    return Codec<kF16>::value(records + run * 32, lane);
  }

#ifdef KT_VECTOR_BYTES
  static KT_INLINE F32 scales(const uint8_t* records, unsigned run, int lane) {
    return load_f16(records + run * 32 + 2 * lane);
  }
#endif
};

template <>
struct Codec<kIq4Xs> : Iq4Levels {
  static constexpr Format kFormat = [] {
    Format format = lookup_format("iq4_xs", 32);
    format.record_tiles = 4;
    return format;
  }();
  static constexpr int kRun = 32;

  static float scale(const uint8_t* records, unsigned run, int lane) {
    const uint8_t* record = records + run / 8 * 128;
    const int high = element<uint16_t>(record + 32, lane) >> run % 8 * 2 & 3;
    const int low = element<uint32_t>(record + 64, lane) >> run % 8 * 4 & 15;
    return Codec<kF16>::value(record, lane) * ((high << 4 | low) - 32);
  }

#ifdef KT_VECTOR_BYTES
  static KT_INLINE F32 scales(const uint8_t* records, unsigned run, int lane) {
    const uint8_t* record = records + run / 8 * 128;
    const I32 high = load_u16(record + 32 + 2 * lane) >> run % 8 * 2 & 3;
    const I32 low = load<I32>(record + 64 + 4 * lane) >> run % 8 * 4 & 15;
    return load_f16(record + 2 * lane) * to_float((high << 4 | low) - 32);
  }
#endif
};

}  // namespace
}  // namespace kt
