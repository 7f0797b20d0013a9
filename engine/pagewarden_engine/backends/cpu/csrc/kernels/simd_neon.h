// NEON on 64-bit Arm: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "kernels.h"

#define DOT_HEADER "dot_neon.h"

namespace pagewarden {
namespace {

constexpr int kLanes = 4;
constexpr int kAccumulators = 16;  // registers left for sums
constexpr int kAttentionVectors = 4;

using Vec = float __attribute__((vector_size(16)));

inline Vec broadcast(float x) { return vdupq_n_f32(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
inline Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
inline float max_of_lanes(Vec v) { return vmaxvq_f32(v); }
inline float sum_of_lanes(Vec v) { return vaddvq_f32(v); }

inline Vec load(const std::int8_t* from) {
  std::int32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  const int16x8_t widened = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(widened)));
}

inline Vec load_bfloat16(const void* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(static_cast<const Half*>(from)), 16));
}

inline Vec load(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline void store(Half* to, Vec v) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

}  // namespace
}  // namespace pagewarden
