// AVX-512F and BW: 32 registers of 16 floats.
#pragma once

// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels.h"

#define DOT_HEADER "dot_x86.h"

namespace pagewarden {
namespace {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // registers left for sums
constexpr int kAttentionVectors = 4;

using Vec = float __attribute__((vector_size(64)));

inline Vec broadcast(float x) { return _mm512_set1_ps(x); }

// Given the intrinsic, GCC lets a tile's sums wander between registers, which is slower.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline float max_of_lanes(Vec v) { return _mm512_reduce_max_ps(v); }
inline float sum_of_lanes(Vec v) { return _mm512_reduce_add_ps(v); }

inline Vec load(const std::int8_t* from) {
  return _mm512_cvtepi32_ps(
      _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Vec load_bfloat16(const void* from) {
  const __m256i narrow = _mm256_loadu_si256(static_cast<const __m256i*>(from));
  return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(narrow), 16));
}

inline Vec load(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store(Half* to, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace pagewarden
