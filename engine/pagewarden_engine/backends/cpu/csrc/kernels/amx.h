// The integer dot products of 16 rows at once, in AMX's tiles. They are the integers that VNNI
// gives, and are summed in the same order, so fewer rows can be left to VNNI.
#pragma once

#include "integer.h"

namespace pagewarden {
namespace {

class MatrixTiles {
 public:
  static constexpr Index kRows = 16;

  // Tiles 0 to 3 take products, 4 and 5 a run's levels, and 6 and 7 its codes.
  MatrixTiles(const PackedMatrix& matrix, Index rows) : in_use_(rows >= kRows) {
    struct alignas(64) {
      std::uint8_t palette = 1, unused[15] = {};
      std::uint16_t row_bytes[16] = {};
      std::uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = tile == 4 || tile == 5 ? matrix.coding.block : sizeof(Vec);
      shapes.rows[tile] = tile >= 6 ? matrix.coding.block / 4 : kRows;
    }
    expose(&shapes);
    if (in_use_) _tile_loadconfig(&shapes);
  }

  ~MatrixTiles() {
    if (in_use_) _tile_release();
  }

  template <int Width, int Runs, bool HasMins>
  static void pass(const Piece& piece, const RowBlock* rows, Index count, Index lines,
                   float* sums) {
    const Index tiles = count / kRows;
    for (Index tile = 0; tile < tiles; ++tile) {
      for (Index b = 0; b < piece.blocks; ++b) {
        for (Index line = tile; line < lines; line += tiles) {
          prefetch(piece.ahead(b), line * kCacheLine);
        }
      }
      Ints dots[kPieceBlocks * Runs][kRows][2];
      find_dots<Runs>(piece, rows, dots);
      add_dots<Runs, HasMins>(piece, rows, dots, sums);
      rows += kRows * kPieceBlocks;
      sums += kRows * kPanelWidth;
    }
    if (count % kRows) {
      RegisterTiles::pass<Width, Runs, HasMins>(piece, rows, count % kRows, tiles ? 0 : lines,
                                                sums);
    }
  }

 private:
  // GCC's tile intrinsics do not tell it what memory they touch.
  static void expose(const void* memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

  template <int Runs>
  static void find_dots(const Piece& piece, const RowBlock* rows, Ints (*dots)[kRows][2]) {
    constexpr Index kRowStride = kPieceBlocks * sizeof(RowBlock), kStride = 2 * sizeof(Vec);
    expose(&piece);
    for (Index run = 0; run < piece.blocks * Runs; ++run) {
      const std::int8_t* levels = rows[run / Runs].levels + run % Runs * kBlock / Runs;
      const Bits* codes = piece.codes[run / Runs][run % Runs * kBlockVectors / Runs];
      // Runs take turns at two sets of tiles, so that one need not wait for the last one's store.
#define MULTIPLY(first, second, inputs)           \
  _tile_zero(first);                              \
  _tile_zero(second);                             \
  _tile_loadd(inputs, levels, kRowStride);        \
  _tile_loadd(6, codes, kStride);                 \
  _tile_dpbsud(first, inputs, 6);                 \
  _tile_loadd(7, codes + 1, kStride);             \
  _tile_dpbsud(second, inputs, 7);                \
  _tile_stored(first, &dots[run][0][0], kStride); \
  _tile_stored(second, &dots[run][0][1], kStride)
      if (run % 2) {
        MULTIPLY(2, 3, 5);
      } else {
        MULTIPLY(0, 1, 4);
      }
#undef MULTIPLY
    }
    expose(dots);
  }

  template <int Runs, bool HasMins>
  static void add_dots(const Piece& piece, const RowBlock* rows, const Ints (*dots)[kRows][2],
                       float* sums) {
    for (Index half = 0; half < 2; ++half) {
      Vec tile[kRows];
      UNROLLED for (int r = 0; r < kRows; ++r)
        tile[r] = load(sums + (2 * r + half) * kLanes);
      for (Index run = 0; run < piece.blocks * Runs; ++run) {
        UNROLLED for (int r = 0; r < kRows; ++r) {
          const RowBlock& row = rows[r * kPieceBlocks + run / Runs];
          tile[r] = add_run<HasMins>(tile[r], dots[run][r][half] + row.starts[run % Runs], row,
                                     run % Runs, piece.scales[run][half], piece.mins[run][half]);
        }
      }
      UNROLLED for (int r = 0; r < kRows; ++r)
        store(sums + (2 * r + half) * kLanes, tile[r]);
    }
  }

  bool in_use_;
};

}  // namespace
}  // namespace pagewarden
