// Dot products on 64-bit Arm, by sdot where the processor has it.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr int kIntegerRows = 6;
constexpr int kWideBias = 128;

constexpr int dot_width(int bits) { return bits < 8 ? 7 : 8; }

template <int Width>
struct Dot {
  int32x4_t sums;
  explicit Dot(std::int32_t start = 0) : sums(vdupq_n_s32(start)) {}
  void add(Bits codes, std::int32_t levels) {
    const auto a = int8x16_t(Width == 8 ? codes ^ 0x80808080 : codes);
    const auto b = int8x16_t(vdupq_n_s32(levels));
#ifdef __ARM_FEATURE_DOTPROD
    sums = vdotq_s32(sums, a, b);
#else
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    sums = vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(a, b)));  // levels stop at -127
#endif
  }
  Ints total() const { return Ints(sums); }
};

inline Bits look_up(Bits codes, const std::uint8_t* table) {
  return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

}  // namespace
}  // namespace pagewarden
