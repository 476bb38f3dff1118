// A Codec is all that the kernels know of one encoding. Each has `kFormat`, and `code`, which reads
// input k of output n for the scalar reference. The vector kernels (KT_VECTOR_BYTES) also need:
//
//   kFloats       `widen`, which loads a vector of weights.
//   kRowScale     `unpack`, which writes one tile as int8 codes + 128, unless it is stored so.
//                 An optional `Direct` kernel takes the rows that are too few to pay for that.
//   kGroupScales  `unpack`, to unsigned codes; and the members that vector/matmul_groups.h names.
//   kRunScales    `kLevels`, `kLargest`, `kRun` and `scales`, as in lookup.h.
#pragma once

#include "kernels/kernels.h"

#ifdef KT_VECTOR_BYTES
#include "kernels/vector/blocking.h"
#endif

namespace kt {
namespace {

template <Encoding>
struct Codec;

template <class T>
T element(const uint8_t* data, size_t index) {
  T value;
  __builtin_memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

inline float half_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const int wide = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float size = exponent ? __builtin_bit_cast(float, wide) : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

}  // namespace
}  // namespace kt
