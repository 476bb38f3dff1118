// Kernels on one row of floats.
#pragma once

#include "kernels/vector/blocking.h"

namespace kt {
namespace {

constexpr float kInfinity = __builtin_inff();

struct WholeVector {
  int at;
  KT_INLINE F32 get(const float* x, float = 0) const { return load<F32>(x + at); }
  KT_INLINE void put(float* out, F32 v) const { store(out + at, v); }
};

struct LastLanes {
  int at, count;
  KT_INLINE F32 get(const float* x, float filler = 0) const {
    F32 v = splat(filler);
    for (int i = 0; i < count; ++i) v[i] = x[at + i];
    return v;
  }
  KT_INLINE void put(float* out, F32 v) const {
    for (int i = 0; i < count; ++i) out[at + i] = v[i];
  }
};

KT_INLINE void for_vectors(int n, auto body) {
  int at = 0;
  for (; at + kLanes <= n; at += kLanes) body(WholeVector{at});
  if (at < n) body(LastLanes{at, n - at});
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^7 is within 6e-9. Below
// e^-80 the result is 0, so that no later product is subnormal. NaN stays NaN.
KT_INLINE F32 exp(F32 x) {
  const F32 bounded = x > 88.0f ? splat(88.0f) : x < -80.0f ? splat(-80.0f) : x;
  const I32 n = round_to_int(bounded * 1.44269504f);
  F32 r = fma(to_float(n), splat(-0.693359375f), bounded);
  r = fma(to_float(n), splat(2.12194440e-4f), r);
  F32 series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  KT_UNROLL for (float term : kTerms) series = fma(series, r, splat(term));
  return x < -80.0f ? F32{} : series * F32((U32(n) + 127) << 23);
}

template <int kSpan = 1>
KT_INLINE F32 rotate_lanes(F32 v) {
  if constexpr (kSpan == kLanes) {
    return v;
  } else {
    F32 sign;
    KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) sign[lane] = lane & kSpan ? -1.0f : 1.0f;
    return rotate_lanes<kSpan * 2>(fma(v, sign, swap_lanes<kSpan>(v)));
  }
}

template <int kBlock>
KT_INLINE void rotate_blocks(const float* x, int n, float* out) {
  constexpr int kVectors = kBlock / kLanes;
  const float norm = 1 / __builtin_sqrtf(kBlock);
  for (int at = 0; at < n; at += kBlock) {
    F32 v[kVectors];
    KT_UNROLL for (int i = 0; i < kVectors; ++i) v[i] =
        rotate_lanes(load<F32>(x + at + i * kLanes));
    KT_UNROLL for (int stage = 0; stage < __builtin_ctz(kVectors); ++stage) {
      KT_UNROLL for (int i = 0; i < kVectors; ++i) {
        const int other = i ^ 1 << stage;
        if (other < i) continue;
        const F32 a = v[i], b = v[other];
        v[i] = a + b, v[other] = a - b;
      }
    }
    KT_UNROLL for (int i = 0; i < kVectors; ++i) store(out + at + i * kLanes, v[i] * norm);
  }
}

inline void rotate(const float* x, int n, int block, float* out) {
  block == 128 ? rotate_blocks<128>(x, n, out) : rotate_blocks<64>(x, n, out);
}

KT_INLINE RowScale quantize_within(const float* x, int n, float largest, int8_t* codes) {
  if (!(largest > 1e-30f && largest < kInfinity)) {
    __builtin_memset(codes, 0, n);
    return {largest / 127, 0};
  }
  const float inverse = 127 / largest;
  I32 sums = {};
  for (int at = 0; at < n; at += kLanes) {
    const I32 rounded = round_to_int(load<F32>(x + at) * inverse);
    store_i8(codes + at, rounded);
    sums += rounded;
  }
  return {largest / 127, fold_lanes(sums, plus)[0]};
}

inline RowScale quantize(const float* x, int n, int8_t* codes) {
  I32 bits = {};  // As integers, sizes keep their order and NaN is the largest.
  for (int at = 0; at < n; at += kLanes) bits = larger(bits, load<I32>(x + at) & 0x7fffffff);
  return quantize_within(x, n, F32(fold_lanes(bits, larger))[0], codes);
}

// Each group takes one lane for its division, which would otherwise bound the loop.
inline void quantize_groups(const float* x, int n, int8_t* codes, InputGroup* groups) {
  constexpr int kVectors = kGroupInputs / kLanes;
  for (int first = 0; first < n; first += kLanes * kGroupInputs) {
    const int count = smaller(kLanes, (n - first) / kGroupInputs);
    int32_t peaks[kLanes] = {};
    for (int g = 0; g < count; ++g) {
      I32 bits = {};
      KT_UNROLL for (int v = 0; v < kVectors; ++v) {
        bits = larger(bits, load<I32>(x + first + g * kGroupInputs + v * kLanes) & 0x7fffffff);
      }
      peaks[g] = fold_lanes(bits, larger)[0];
    }
    const F32 largest = load<F32>(peaks), scales = largest / 127.0f, inverses = 127.0f / largest;
    for (int g = 0, at = first; g < count; ++g) {
      const bool usable = largest[g] > 1e-30f && largest[g] < kInfinity;
      I32 sums = {};
      KT_UNROLL for (int v = 0; v < kVectors; ++v, at += kLanes) {
        const I32 rounded = usable ? round_to_int(load<F32>(x + at) * inverses[g]) : I32{};
        store_i8(codes + at, rounded);
        sums += rounded;
      }
      *groups++ = {scales[g], float(fold_lanes(sums, plus)[0])};
    }
  }
}

inline void to_f16(const float* x, int n, uint16_t* out) {
  for (int at = 0; at < n; at += kLanes) {
    const F32 v = load<F32>(x + at), limit = splat(65504.0f);
    store_f16(out + at, v > limit ? limit : v < -limit ? -limit : v);
  }
}

inline void from_f16(const uint16_t* x, int n, float* out) {
  for (int at = 0; at < n; at += kLanes) store(out + at, load_f16(x + at));
}

// The second pass finds the state in L1, and meanwhile fetches the next block.
inline void delta_step(float* state, int key_dim, const float* query, const float* key,
                       const float* decays, float beta, float* values) {
  constexpr int kVectors = smaller(8, kStateColumns / kLanes);
  for (int first = 0; first < kStateColumns; first += kVectors * kLanes) {
    const auto at = [&](int d, int v) { return state + d * kStateColumns + first + v * kLanes; };
    F32 deltas[kVectors] = {}, outputs[kVectors] = {};
    for (int d = 0; d < key_dim; ++d) {
      KT_UNROLL for (int v = 0; v < kVectors; ++v) deltas[v] =
          fma(load<F32>(at(d, v)), splat(key[d] * decays[d]), deltas[v]);
    }
    KT_UNROLL for (int v = 0; v < kVectors; ++v) {
      deltas[v] = (load<F32>(values + first + v * kLanes) - deltas[v]) * beta;
    }
    for (int d = 0; d < key_dim; ++d) {
      const F32 decay = splat(decays[d]), own_key = splat(key[d]), own_query = splat(query[d]);
      KT_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v % kPanelVectors == 0)
          prefetch(uintptr_t(at(d, v)) + key_dim * kStateColumns * sizeof(float));
        const F32 updated = fma(deltas[v], own_key, load<F32>(at(d, v)) * decay);
        store(at(d, v), updated);
        outputs[v] = fma(updated, own_query, outputs[v]);
      }
    }
    KT_UNROLL for (int v = 0; v < kVectors; ++v) store(values + first + v * kLanes, outputs[v]);
  }
}

// Several chains of additions keep a long row from waiting on each one.
inline float sum_products(const float* x, const float* y, int n, auto of_x) {
  constexpr int kChains = 4;
  F32 sums[kChains] = {};
  const auto add = [&](F32& sum, auto i) { sum = fma(of_x(i.get(x)), i.get(y), sum); };
  for (; n >= kChains * kLanes; n -= kChains * kLanes) {
    KT_UNROLL for (int i = 0; i < kChains; ++i) add(sums[i], WholeVector{i * kLanes});
    x += kChains * kLanes, y += kChains * kLanes;
  }
  for_vectors(n, [&](auto i) { add(sums[0], i); });
  return fold_lanes(sums[0] + sums[1] + sums[2] + sums[3], plus)[0];
}

inline float dot(const float* x, const float* y, int n) {
  return sum_products(x, y, n, [](F32 v) { return v; });
}

inline void rms_norm(const float* x, const float* weight, float eps, int n, float* out) {
  const float inverse = 1 / __builtin_sqrtf(dot(x, x, n) / n + eps);
  for_vectors(n, [&](auto i) { i.put(out, i.get(x) * inverse * i.get(weight)); });
}

inline void swiglu(const float* gate, const float* up, int n, float* out) {
  for_vectors(n, [&](auto i) {
    const F32 g = i.get(gate);
    i.put(out, g / (1.0f + exp(-g)) * i.get(up));
  });
}

inline void glu(const float* gate, const float* up, const Glu& how, int n, float* out) {
  const F32 limit = splat(how.limit), alpha = splat(how.alpha), cubic = splat(how.cubic);
  const F32 offset = splat(how.offset);
  for_vectors(n, [&](auto i) {
    F32 g = i.get(gate), u = i.get(up);
    g = g > limit ? limit : g, u = u > limit ? limit : u < -limit ? -limit : u;
    i.put(out, g / (1.0f + exp(-g * fma(g * cubic, g, alpha))) * (u + offset));
  });
}

// log(1 + t) is 2 atanh(s) with s = t / (2 + t). For t up to 1, this series is within 1e-8.
inline void softplus(const float* x, int n, float* out) {
  for_vectors(n, [&](auto i) {
    const F32 v = i.get(x), t = exp(F32(U32(v) | 0x80000000u)), s = t / (2.0f + t);
    F32 series = splat(2.0f / 15);
    KT_UNROLL for (int odd = 13; odd > 0; odd -= 2) series = fma(series, s * s, splat(2.0f / odd));
    i.put(out, fma(series, s, v < 0.0f ? F32{} : v));
  });
}

inline void sigmoid(const float* x, int n, float* out) {
  for_vectors(n, [&](auto i) { i.put(out, 1.0f / (1.0f + exp(-i.get(x)))); });
}

inline float relu_dot(const float* x, const float* weights, int n) {
  return sum_products(x, weights, n, [](F32 v) { return larger(v, F32{}); });
}

inline void combine(const float* x, float a, const float* y, float b, int n, float* out) {
  for_vectors(n, [&](auto i) { i.put(out, fma(i.get(y), splat(b), i.get(x) * a)); });
}

inline void multiply(const float* x, const float* y, int n, float* out) {
  for_vectors(n, [&](auto i) { i.put(out, i.get(x) * i.get(y)); });
}

inline void rope(const float* x, const float* cos, const float* sin, int half, float* out) {
  for_vectors(half, [&](auto i) {
    const F32 a = i.get(x), b = i.get(x + half), c = i.get(cos), s = i.get(sin);
    i.put(out, fma(a, c, -b * s));
    i.put(out + half, fma(b, c, a * s));
  });
}

inline float maximum(const float* x, int n) {
  F32 largest = splat(-kInfinity);
  for_vectors(n, [&](auto i) { largest = larger(largest, i.get(x, -kInfinity)); });
  return fold_lanes(largest, larger)[0];
}

inline float exp_sum(const float* x, float shift, float scale, int n, float* out) {
  F32 sums = {};
  for_vectors(n, [&](auto i) {
    const F32 v = exp((i.get(x, -kInfinity) - shift) * scale);
    i.put(out, v);
    sums += v;
  });
  return fold_lanes(sums, plus)[0];
}

}  // namespace
}  // namespace kt
