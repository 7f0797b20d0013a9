// The compiler's generic vectors of 4 floats, for any little-endian processor. Each simd_*.h
// defines these same names.
#pragma once

#include "kernels.h"

#define DOT_HEADER "dot_portable.h"

namespace pagewarden {
namespace {

constexpr int kLanes = 4;
constexpr int kAccumulators = 8;      // registers left for sums
constexpr int kAttentionVectors = 2;  // the width of attention's register tile

using Vec = float __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Halves = Half __attribute__((vector_size(8)));

inline Vec broadcast(float x) { return Vec{x, x, x, x}; }

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Both return NaN if b is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

inline float max_of_lanes(Vec v) {
  v = max(v, Vec{v[2], v[3], v[0], v[1]});
  return v[0] > v[1] ? v[0] : v[1];
}

inline float sum_of_lanes(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }

inline Vec load(const std::int8_t* from) {
  return Vec{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}

inline Vec load_bfloat16(const void* from) {
  Halves narrow;
  __builtin_memcpy(&narrow, from, sizeof narrow);
  return Vec(__builtin_convertvector(narrow, Words) << 16);
}

constexpr std::uint32_t kExponentGap = (127 - 15) << 23;  // float32's bias less float16's

inline Vec load(const Half* from) {
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  const Words bits = __builtin_convertvector(halves, Words);
  const Words magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kExponentGap;
  const Words subnormal = Words(Vec(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Vec((magnitude < 0x7c00 ? finite : normal + kExponentGap) | (bits & 0x8000) << 16);
}

// Rounds to nearest even. Each lane is NaN or within float16's range.
inline void store(Half* to, Vec v) {
  const Words magnitude = Words(v) & 0x7fffffff;
  const Words normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, float16's smallest step.
  const Words subnormal = Words(Vec(magnitude) + 0.5f) & 0x7ff;
  const Words finite = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  const Words bits =
      (magnitude > 0x7f800000 ? Words{} + 0x7e00 : finite) | (Words(v) >> 16 & 0x8000);
  const Halves halves = __builtin_convertvector(bits, Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

}  // namespace
}  // namespace pagewarden
