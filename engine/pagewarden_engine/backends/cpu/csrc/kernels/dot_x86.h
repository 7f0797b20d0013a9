// Dot products on x86, in 256 or 512 bits, by VNNI where the processor has it.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

#ifdef __AVX512F__
using Register = __m512i;
#define WIDE(name) _mm512_##name
inline Register in_each_128(__m128i x) { return _mm512_maskz_broadcast_i32x4(0xffff, x); }
#else
using Register = __m256i;
#define WIDE(name) _mm256_##name
inline Register in_each_128(__m128i x) { return _mm256_broadcastsi128_si256(x); }
#endif

constexpr int kIntegerRows = kLanes == 16 ? 6 : 3;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr int kWideBias = 0;
constexpr int dot_width(int) { return 8; }

template <int Width>
struct Dot {
  Ints sums;
  explicit Dot(std::int32_t start = 0) : sums(Ints{} + start) {}
  // Given the intrinsic, GCC copies the sums between registers.
  void add(Bits codes, std::int32_t levels) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(Ints{} + levels));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(Ints{} + levels));
#endif
  }
  Ints total() const { return sums; }
};

#else

constexpr int kWideBias = 128;
constexpr int dot_width(int bits) { return bits <= 4 ? 4 : bits < 8 ? 7 : 8; }

// maddubs adds two products in 16 bits, and saturates. A whole block of 4-bit codes fits in those
// bits, and one pair of 7-bit ones. 8-bit codes are centred, and lend their signs to the levels.
template <int Width>
struct Dot {
  Ints sums;
  Register pairs{};
  explicit Dot(std::int32_t start = 0) : sums(Ints{} + start) {}
  void add(Bits codes, std::int32_t levels) {
    Register a = Register(codes), b = WIDE(set1_epi32)(levels);
    if constexpr (Width == 8) {
      a = Register(codes ^ 0x80808080);
#ifdef __AVX512F__
      b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), Register{}, b);
#else
      b = _mm256_sign_epi8(b, a);
#endif
      a = WIDE(abs_epi8)(a);
    }
    const Register products = WIDE(maddubs_epi16)(a, b);
    // The empty statements stop GCC from regrouping the sums into more than the registers hold.
    if constexpr (Width == 4) {
      pairs = WIDE(add_epi16)(pairs, products);
      __asm__("" : "+v"(pairs));
    } else {
      sums += widened(products);
      __asm__("" : "+v"(sums));
    }
  }
  Ints total() const { return Width == 4 ? sums + widened(pairs) : sums; }
  static Ints widened(Register x) { return Ints(WIDE(madd_epi16)(x, WIDE(set1_epi16)(1))); }
};

#endif

inline Bits look_up(Bits codes, const std::uint8_t* table) {
  return Bits(WIDE(shuffle_epi8)(in_each_128(read<__m128i>(table)), Register(codes)));
}

}  // namespace
}  // namespace pagewarden
