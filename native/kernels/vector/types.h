// Vector types of the width KT_VECTOR_BYTES, and what needs no instruction set's own intrinsics.
//
// The headers of this folder are compiled once for each instruction set, after its primitives.
// They keep to an unnamed namespace and call no standard template, so that the linker can never
// hand one instruction set's copy of a function to another.
#pragma once

#include <utility>

#include "kernels/kernels.h"

// For tests: instrumenting or emulating each unrolled copy of a line takes minutes to compile.
#ifdef KT_COMPACT
#define KT_ALWAYS
#define KT_UNROLL
#else
#define KT_ALWAYS __attribute__((always_inline))
#define KT_UNROLL _Pragma("GCC unroll 32")
#endif
#define KT_INLINE inline KT_ALWAYS

namespace kt {
namespace {

constexpr int kVectorBytes = KT_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr int kPanelVectors = kPanelOutputs / kLanes;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

KT_INLINE F32 splat(float value) { return value - F32{}; }
KT_INLINE I32 splat(int32_t value) { return value - I32{}; }
KT_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

template <int kSpan, class Vector, int... kLane>
KT_INLINE Vector swap_lanes(Vector v, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (kLane ^ kSpan)...);
#else
  return __builtin_shuffle(v, I32{(kLane ^ kSpan)...});
#endif
}

// Lane i takes the value of lane i ^ kSpan.
template <int kSpan, class Vector>
KT_INLINE Vector swap_lanes(Vector v) {
  return swap_lanes<kSpan>(v, std::make_integer_sequence<int, kLanes>{});
}

// Folds each run of kRun lanes; every lane of a run ends up with its result.
template <int kRun = kLanes, class Vector, class Fold>
KT_INLINE Vector fold_lanes(Vector v, Fold fold) {
  if constexpr (kRun == 1) {
    return v;
  } else {
    return fold_lanes<kRun / 2>(fold(v, swap_lanes<kRun / 2>(v)), fold);
  }
}

constexpr auto plus = [](auto a, auto b) { return a + b; };
constexpr auto larger = [](auto a, auto b) { return b > a ? b : a; };

}  // namespace
}  // namespace kt
