// Dot products of four codes with four levels in each lane, in the compiler's generic vectors.
// Each dot_*.h defines these same names, and gives the same integers.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr int kIntegerRows = 2;  // in a register tile
// What Dot<8> takes off each code, where the instructions cannot take all 8 bits unsigned.
constexpr int kWideBias = 0;

// Dot is the same for all code widths that this maps to one value.
constexpr int dot_width(int) { return 8; }

// For codes below 2^Width, and at most a block's additions.
template <int Width>
struct Dot {
  Ints sums;
  explicit Dot(std::int32_t start = 0) : sums(Ints{} + start) {}
  void add(Bits codes, std::int32_t levels) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
      sums += Ints(codes >> shift & 0xff) * std::int8_t(levels >> shift);
    }
  }
  Ints total() const { return sums; }
};

// Replaces each byte, which is below 16, with its entry.
inline Bits look_up(Bits codes, const std::uint8_t* table) {
  Bits found{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) {
      found[lane] |= std::uint32_t{table[codes[lane] >> shift & 15]} << shift;
    }
  }
  return found;
}

}  // namespace
}  // namespace pagewarden
