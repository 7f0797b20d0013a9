// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include "kernels.h"

#define DOT_HEADER "dot_x86.h"

namespace pagewarden {
namespace {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;  // registers left for sums
constexpr int kAttentionVectors = 2;

using Vec = float __attribute__((vector_size(32)));

inline Vec broadcast(float x) { return _mm256_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

inline float max_of_lanes(Vec v) {
  __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_max_ps(x, _mm_movehl_ps(x, x));
  return _mm_max_ss(x, _mm_movehdup_ps(x))[0];
}

inline float sum_of_lanes(Vec v) {
  __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  x += _mm_movehl_ps(x, x);
  return x[0] + x[1];
}

inline Vec load(const std::int8_t* from) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline Vec load_bfloat16(const void* from) {
  const __m128i narrow = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}

inline Vec load(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store(Half* to, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace pagewarden
