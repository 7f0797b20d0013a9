// AMX's tile instructions in plain C++, which stop the program where a processor would fault.
#pragma once

#include "kernels/simd_avx512.h"

namespace emulated {

struct Shapes {
  std::uint8_t palette, start_row, reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

inline thread_local Shapes shapes;
inline thread_local std::uint8_t tiles[8][16][64];

inline void check(bool condition) {
  if (!condition) __builtin_trap();
}

inline void configure(const void* from) {
  __builtin_memcpy(&shapes, from, 64);
  check(shapes.palette == 1 && shapes.start_row == 0);
  for (const auto byte : shapes.reserved) check(byte == 0);
  for (int t = 0; t < 16; ++t) {
    check(shapes.row_bytes[t] <= (t < 8 ? 64 : 0) && shapes.rows[t] <= (t < 8 ? 16 : 0));
  }
}

inline void move(int t, const void* memory, long stride, bool loading) {
  check(shapes.palette == 1 && shapes.rows[t] > 0 && shapes.row_bytes[t] % 4 == 0);
  for (int r = 0; r < shapes.rows[t]; ++r) {
    void* row = const_cast<char*>(static_cast<const char*>(memory)) + r * stride;
    __builtin_memcpy(loading ? tiles[t][r] : row, loading ? row : tiles[t][r], shapes.row_bytes[t]);
  }
}

// Signed bytes of a, times unsigned bytes of b.
inline void multiply(int c, int a, int b) {
  check(shapes.palette == 1 && c != a && c != b && a != b && shapes.rows[c] == shapes.rows[a]);
  check(shapes.row_bytes[a] == 4 * shapes.rows[b] && shapes.row_bytes[c] == shapes.row_bytes[b]);
  for (int m = 0; m < shapes.rows[c]; ++m) {
    for (int n = 0; n < shapes.row_bytes[c]; n += 4) {
      std::int32_t sum;
      __builtin_memcpy(&sum, &tiles[c][m][n], 4);
      for (int k = 0; k < shapes.row_bytes[a]; ++k) {
        sum += std::int8_t(tiles[a][m][k]) * tiles[b][k / 4][n + k % 4];
      }
      __builtin_memcpy(&tiles[c][m][n], &sum, 4);
    }
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig(from) emulated::configure(from)
#define _tile_release() (emulated::shapes = {})
#define _tile_zero(t) __builtin_memset(emulated::tiles[t], 0, sizeof emulated::tiles[t])
#define _tile_loadd(t, from, stride) emulated::move(t, from, stride, true)
#define _tile_stored(t, to, stride) emulated::move(t, to, stride, false)
#define _tile_dpbsud(c, a, b) emulated::multiply(c, a, b)
