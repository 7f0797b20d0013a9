// What every instruction set shares, written over its Vec.
#pragma once

#include SIMD_HEADER

// Loops over a register tile must unroll fully, or the tile lives in memory.
#define UNROLLED _Pragma("GCC unroll 16")

namespace pagewarden {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
static_assert(kLanes <= kMaxLanes);

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
using Ints = std::int32_t __attribute__((vector_size(sizeof(Vec))));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

constexpr float kLog2E = 1.44269504089f;
constexpr Index kCacheLine = 64;

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// Calls f<n>() for a run-time n from 1 to Most.
template <int Most, class F>
inline void with_constant(Index n, const F& f) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, f);
  }
  f.template operator()<Most>();
}

template <class T>
inline T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline Vec load(const float* from) { return read<Vec>(from); }

inline void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// These two touch no more than `count` floats. Missing lanes are zero.
inline Vec load_first(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  for (Index i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

inline void store_first(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (Index i = 0; i < count; ++i) to[i] = lanes[i];
}

// To nearest even, as a float. A NaN whose payload is in the high bits stays one.
inline float round_to_bfloat16(float x) {
  const auto bits = __builtin_bit_cast(std::uint32_t, x);
  return __builtin_bit_cast(float, (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// The largest magnitude, at least 2^-100 so that it can divide. Infinite unless all are finite.
inline float peak_of(const float* values, Index count) {
  Ints most = Ints(broadcast(0x1p-100f));
  for (Index i = 0; i < count; i += kLanes) {
    const Ints each = Ints(load_first(values + i, count - i)) & 0x7fffffff;
    most = each > most ? each : most;  // as integers, a NaN is the largest
  }
  const Ints infinity = Ints(broadcast(__builtin_inff()));
  return max_of_lanes(Vec(most < infinity ? most : infinity));
}

// Rounds to the nearest integers, which must fit in int8. Stores them, and returns them as floats.
inline Vec store_levels(std::int8_t* to, Vec x) {
  const Vec rounded = x + 0x1.8p23f;  // which leaves an integer in the low bits
  const Bytes levels = __builtin_convertvector(Ints(rounded), Bytes);
  __builtin_memcpy(to, &levels, sizeof levels);
  return rounded - 0x1.8p23f;
}

// Into L2. The address need not be valid.
inline void prefetch(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes),
                     0, 2);
}

// 2^x, exact at 0. It stops falling at 2^-100, because subnormal products are slow.
inline Vec power_of_two(Vec x) {
  x = min(broadcast(128), max(broadcast(-100), x));
  // This sum rounds x to an integer, and leaves it in the low bits with the exponent's bias added.
  const Vec rounder = broadcast(0x1.8p23f + 127);
  const Vec rounded = x + rounder;
  const Vec fraction = x - (rounded - rounder);
  constexpr float kTaylor[] = {1.54035304e-4f,
                               1.33335581e-3f,
                               9.61812911e-3f,
                               5.55041087e-2f,
                               2.40226507e-1f,
                               6.93147181e-1f,
                               1.0f};
  Vec power = broadcast(kTaylor[0]);
  UNROLLED for (int i = 1; i < 7; ++i)
    power = multiply_add(power, fraction, broadcast(kTaylor[i]));
  return power * Vec(Bits(rounded) << 23);
}

}  // namespace
}  // namespace pagewarden
