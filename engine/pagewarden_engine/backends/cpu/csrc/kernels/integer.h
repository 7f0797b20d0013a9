// Rows times quantized weights. A row is rounded to int8 in blocks, and each run of coding.block
// inputs gives an exact integer dot product. An output is its bias, then one multiply-add for each
// such product, and one for its minimum, in order. So no tile, batch or thread changes its bits.
#pragma once

#include "codes.h"

namespace pagewarden {
namespace {

// Up to so many rows use each code too seldom for it to be worth storing unpacked.
constexpr int kMostDirectRows = 2;

// In stages, each over all of a piece's blocks, since one block's steps wait on each other.
template <int Runs>
inline void round_piece(const float* x, Index count, int offset, RowBlock* blocks) {
  float peaks[kPieceBlocks] = {}, inverses[kPieceBlocks];
  for (Index b = 0; b < count; ++b) peaks[b] = peak_of(x + b * kBlock, kBlock);
  for (Index b = 0; b < kPieceBlocks; ++b) inverses[b] = 127 / peaks[b];
  Vec levels[kPieceBlocks][Runs];
  for (Index b = 0; b < count; ++b) {
    UNROLLED for (Index i = 0; i < kBlock; i += kLanes) {
      const Vec each = store_levels(blocks[b].levels + i, load(x + b * kBlock + i) * inverses[b]);
      Vec& sum = levels[b][i * Runs / kBlock];
      sum = i * Runs % kBlock ? sum + each : each;
    }
  }
  for (Index b = 0; b < count; ++b) {
    const float scale = blocks[b].scale = peaks[b] * (1.f / 127);
    UNROLLED for (int run = 0; run < Runs; ++run) {
      const float sum = sum_of_lanes(levels[b][run]);
      blocks[b].starts[run] = sum == sum ? offset * std::int32_t(sum) : 0;
      blocks[b].sums[run] = -scale * sum;
    }
  }
}

void round_row(const PackedMatrix& matrix, const float* x, RowBlock* blocks, Index piece_stride) {
  const Coding& coding = matrix.coding;
  const int offset = (dot_width(width_of(coding)) == 8 ? kWideBias : 0) - coding.zero;
  for (Index start = 0; start < matrix.inputs; start += kPieceInputs, blocks += piece_stride) {
    const Index size = min(kPieceInputs, matrix.inputs - start), count = divide_up(size, kBlock);
    const float* values = x + start;
    float gathered[kPieceInputs];
    if (matrix.order || size % kBlock) {
      for (Index i = 0; i < count * kBlock; ++i) {
        gathered[i] = i >= size ? 0 : matrix.order ? x[matrix.order[start + i]] : values[i];
      }
      values = gathered;
    }
    with_constant<2>(kBlock / coding.block,
                     [&]<int Runs>() { round_piece<Runs>(values, count, offset, blocks); });
  }
}

// The lines of each block ahead that a tile prefetches.
struct Share {
  Index first, end;
};

template <bool HasMins>
inline Vec add_run(Vec sums, Ints dot, const RowBlock& row, int run, Vec scale, Vec minimum) {
  sums = multiply_add(__builtin_convertvector(dot, Vec), scale * broadcast(row.scale), sums);
  return HasMins ? multiply_add(minimum, broadcast(row.sums[run]), sums) : sums;
}

// Advances sums, [Rows, kPanelWidth], over a piece. A block is one run or two.
template <int Width, int Runs, bool HasMins, int Rows, class Codes>
__attribute__((noinline)) void accumulate(const Piece& piece, const Codes codes,
                                          const RowBlock* rows, Share share, float* sums) {
  constexpr int kVectors = kBlockVectors / Runs;
  Vec tile[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    tile[r][0] = load(sums + r * kPanelWidth);
    tile[r][1] = load(sums + r * kPanelWidth + kLanes);
  }
  Index b = 0;
  do {
    if constexpr (requires { Codes::kLines; }) share = {0, Codes::kLines};
    for (Index line = share.first; line < share.end; ++line) {
      prefetch(piece.ahead(b), line * kCacheLine);
    }
    UNROLLED for (int run = 0; run < Runs; ++run) {
      Dot<Width> dots[Rows][2];
      UNROLLED for (int r = 0; r < Rows; ++r) {
        dots[r][0] = dots[r][1] = Dot<Width>(rows[r * kPieceBlocks + b].starts[run]);
      }
      UNROLLED for (int i = 0; i < kVectors; ++i) {
        const int j = run * kVectors + i;
        const Bits first = codes(piece, b, j, 0), second = codes(piece, b, j, 1);
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const auto levels = read<std::int32_t>(rows[r * kPieceBlocks + b].levels + 4 * j);
          dots[r][0].add(first, levels);
          dots[r][1].add(second, levels);
        }
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int half = 0; half < 2; ++half) {
          tile[r][half] = add_run<HasMins>(
              tile[r][half], dots[r][half].total(), rows[r * kPieceBlocks + b], run,
              piece.scales[b * Runs + run][half], piece.mins[b * Runs + run][half]);
        }
      }
    }
  } while (++b < piece.blocks);
  UNROLLED for (int r = 0; r < Rows; ++r) {
    store(sums + r * kPanelWidth, tile[r][0]);
    store(sums + r * kPanelWidth + kLanes, tile[r][1]);
  }
}

// Takes rows in tiles of registers. Each tile prefetches its share of what is ahead.
struct RegisterTiles {
  static constexpr Index kRows = kIntegerRows;
  RegisterTiles(const PackedMatrix&, Index) {}

  template <int Width, int Runs, bool HasMins>
  static void pass(const Piece& piece, const RowBlock* rows, Index count, Index lines,
                   float* sums) {
    const RowTiles tiles(count, kRows);
    const Index each = divide_up(lines, tiles.count);
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index row = tiles.first(tile);
      const Share share{tile * each, min(lines, (tile + 1) * each)};
      with_constant<kRows>(tiles.rows(tile), [&]<int Rows>() {
        accumulate<Width, Runs, HasMins, Rows>(piece, Unpacked(), rows + row * kPieceBlocks, share,
                                               sums + row * kPanelWidth);
      });
    }
  }
};

template <class Tiles, int Runs, bool HasMins>
void multiply_as(const PackedMatrix& matrix, const Product& product) {
  const Tiles tiles(matrix, product.rows);
  const auto* rows = static_cast<const RowBlock*>(product.packed_rows);
  const Index lines = divide_up(block_bytes(matrix), kCacheLine), count = product.rows;
  const int width = width_of(matrix.coding);
  PanelReader reader(matrix, product.panel);
  for (Piece piece; reader.next(piece); rows += product.piece_stride) {
    if (count <= kMostDirectRows) {
      with_packed(matrix.coding, [&]<class Codes>(const Codes& codes) {
        with_constant<kMostDirectRows>(count, [&]<int Rows>() {
          accumulate<dot_width(Codes::kWidth), Runs, HasMins, Rows>(piece, codes, rows, {},
                                                                    product.sums);
        });
      });
      continue;
    }
    unpack_codes(matrix.coding, piece);
    if (width <= 4) {
      tiles.template pass<dot_width(4), Runs, HasMins>(piece, rows, count, lines, product.sums);
    } else if (width < 8) {
      tiles.template pass<dot_width(7), Runs, HasMins>(piece, rows, count, lines, product.sums);
    } else {
      tiles.template pass<dot_width(8), Runs, HasMins>(piece, rows, count, lines, product.sums);
    }
  }
}

template <class Tiles>
void multiply(const PackedMatrix& matrix, const Product& product) {
  start_sums(matrix, product);
  with_constant<2>(kBlock / matrix.coding.block, [&]<int Runs>() {
    if (matrix.min_scales) return multiply_as<Tiles, Runs, true>(matrix, product);
    multiply_as<Tiles, Runs, false>(matrix, product);
  });
  write_sums(matrix, product);
}

void read_output(const PackedMatrix& matrix, Index output, float* weights) {
  const Coding& coding = matrix.coding;
  const Index half = output / kLanes % 2, lane = output % kLanes;
  PanelReader reader(matrix, output / kPanelWidth);
  Piece piece;
  for (Index start = 0; reader.next(piece); start += kPieceInputs) {
    unpack_codes(coding, piece);
    for (Index i = 0; i < min(kPieceInputs, matrix.inputs - start); ++i) {
      const int code = piece.codes[i / kBlock][i % kBlock / 4][half][lane] >> i % 4 * 8 & 0xff;
      const Index run = coding.block == kBlock ? i / kBlock : 2 * i / kBlock;
      float weight = piece.scales[run][half][lane] * (code - coding.zero);
      if (matrix.min_scales) weight -= piece.mins[run][half][lane];
      weights[matrix.order ? matrix.order[start + i] : start + i] = weight;
    }
  }
}

}  // namespace
}  // namespace pagewarden
