// Stands before the compiler's own header, and replaces the AVX-512 and AVX-VNNI intrinsics that
// the kernels use with plain C++, so that their real source runs on a CPU with only AVX2.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <cstdint>

// The stand-ins touch only their operands, so they run optimized and unchecked in every build.
#pragma GCC push_options
#pragma GCC optimize("O2")
#define KT_UNCHECKED __attribute__((no_sanitize("address", "undefined")))

namespace emulated {
namespace {

// out[i] = lane(i), for each lane of type Lane in a Vector.
template <class Vector, class Lane>
KT_UNCHECKED Vector each_lane(auto lane) {
  Lane lanes[sizeof(Vector) / sizeof(Lane)];
  for (unsigned i = 0; i < sizeof lanes / sizeof *lanes; ++i) lanes[i] = Lane(lane(i));
  Vector out;
  __builtin_memcpy(&out, lanes, sizeof out);
  return out;
}

template <class Lane>
KT_UNCHECKED Lane at(const auto& vector, unsigned index) {
  Lane lane;
  __builtin_memcpy(&lane, reinterpret_cast<const char*>(&vector) + index * sizeof lane,
                   sizeof lane);
  return lane;
}

// Each 32-bit lane gains the products of its narrower lanes, wrapping.
template <class A, class B, class Vector>
KT_UNCHECKED __attribute__((noinline)) Vector dot(const Vector& sum, const Vector& a,
                                                  const Vector& b) {
  constexpr unsigned kTerms = 4 / sizeof(A);
  return each_lane<Vector, uint32_t>([&](unsigned i) KT_UNCHECKED {
    uint32_t total = at<uint32_t>(sum, i);
    for (unsigned j = i * kTerms; j < (i + 1) * kTerms; ++j) total += at<A>(a, j) * at<B>(b, j);
    return total;
  });
}

template <class Vector, class To, class From>
KT_UNCHECKED __attribute__((noinline)) Vector convert(const auto& from) {
  return each_lane<Vector, To>([&](unsigned i) KT_UNCHECKED { return at<From>(from, i); });
}

KT_UNCHECKED __attribute__((noinline)) inline __m512 fmadd(const __m512& a, const __m512& b,
                                                           const __m512& c) {
  return each_lane<__m512, float>([&](unsigned i)
                                      KT_UNCHECKED { return __builtin_fmaf(a[i], b[i], c[i]); });
}

KT_UNCHECKED __attribute__((noinline)) inline __m512i round(const __m512& v) {
  return each_lane<__m512i, int32_t>([&](unsigned i)
                                         KT_UNCHECKED { return _mm_cvtss_si32(_mm_set_ss(v[i])); });
}

KT_UNCHECKED __attribute__((noinline)) inline __m512 from_half(const __m256i& v) {
  return each_lane<__m512, float>([&](unsigned i)
                                      KT_UNCHECKED { return _cvtsh_ss(at<uint16_t>(v, i)); });
}

KT_UNCHECKED __attribute__((noinline)) inline __m256i to_half(const __m512& v) {
  return each_lane<__m256i, uint16_t>([&](unsigned i) KT_UNCHECKED { return _cvtss_sh(v[i], 0); });
}

KT_UNCHECKED __attribute__((noinline)) inline __m512i shuffle(const __m512i& table,
                                                              const __m512i& indices) {
  return each_lane<__m512i, uint8_t>([&](unsigned i) KT_UNCHECKED {
    const int index = at<int8_t>(indices, i);
    return index < 0 ? 0 : at<uint8_t>(table, i / 16 * 16 + index % 16);
  });
}

// The smaller of two bytes, or what the first has beyond the second.
template <bool kExcess>
KT_UNCHECKED __attribute__((noinline)) __m512i limit(const __m512i& a, const __m512i& b) {
  return each_lane<__m512i, uint8_t>([&](unsigned i) KT_UNCHECKED {
    const int x = at<uint8_t>(a, i), y = at<uint8_t>(b, i), least = x < y ? x : y;
    return kExcess ? x - least : least;
  });
}

// Each run of kRun lanes of `high` is put after that of `low`, and the two are shifted down.
template <class Lane, unsigned kRun>
KT_UNCHECKED __attribute__((noinline)) __m512i align(const __m512i& high, const __m512i& low,
                                                     unsigned by) {
  return each_lane<__m512i, Lane>([&](unsigned i) KT_UNCHECKED {
    return i % kRun + by < kRun ? at<Lane>(low, i + by) : at<Lane>(high, i + by - kRun);
  });
}

}  // namespace
}  // namespace emulated

#pragma GCC pop_options

#undef _mm512_cvtps_ph
#undef _mm512_alignr_epi8
#undef _mm512_alignr_epi64
#define _mm512_min_epu8 emulated::limit<false>
#define _mm512_subs_epu8 emulated::limit<true>
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_alignr_epi8 emulated::align<uint8_t, 16>
#define _mm512_alignr_epi64 emulated::align<uint64_t, 8>
#define _mm256_dpbusd_avx_epi32 emulated::dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_cvtepu16_epi32 emulated::convert<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int32_t, int8_t>
#define _mm512_cvtepi32_epi8 emulated::convert<__m128i, int8_t, int32_t>
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_cvtps_epi32 emulated::round
#define _mm512_cvtph_ps emulated::from_half
#define _mm512_cvtps_ph(v, nearest) emulated::to_half(v)
