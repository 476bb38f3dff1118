// Loops that find the machine's limits.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

inline int32_t read_streams(const uint8_t* data, size_t bytes, int streams, int prefetch_bytes) {
  const size_t length = bytes / streams / 64 * 64;
  I32 seen = {};
  for (size_t at = 0; at < length; at += 64) {
    for (int s = 0; s < streams; ++s) {
      const uint8_t* line = data + s * length + at;
      if (prefetch_bytes)
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(line) + prefetch_bytes));
      KT_UNROLL for (int v = 0; v < 64; v += kVectorBytes) seen ^= load<I32>(line + v);
    }
  }
  return fold_lanes(seen, [](I32 a, I32 b) { return a ^ b; })[0];
}

// dot_nibbles() is each instruction set's cheapest byte product, so no matmul can beat this.
inline int64_t int8_peak(int rounds) {
  constexpr int kChains = kAccumulators;
  volatile int32_t opaque = 1;
  I32 sums[kChains];
  KT_UNROLL for (I32& sum : sums) sum = splat(opaque);
  const I32 codes = splat(opaque);
  for (int round = 0; round < rounds; ++round) {
    KT_UNROLL for (I32& sum : sums) sum = dot_nibbles(sum, codes, sum);
  }
  KT_UNROLL for (I32& sum : sums) opaque = fold_lanes(U32(sum), plus)[0];
  return int64_t(rounds) * kChains * kVectorBytes * 2;
}

}  // namespace
}  // namespace kt
