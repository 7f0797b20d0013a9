// Unpacks a piece of a quantized panel: its codes to bytes, and its factors to floats.
//
// Unpacked, a block of half a panel is eight vectors, and a lane of vector j holds one output's
// codes for inputs 4j to 4j + 3. Packed, their low 2, 4 or 8 bits fill that many vectors, with
// vector j in the j % low'th, shifted left by j / low * low. Any higher bits follow, laid out in
// the same way.
#pragma once

#include "panel.h"
// The set's own header, which panel.h includes, names this one.
#include DOT_HEADER

namespace pagewarden {
namespace {

constexpr int kBlockVectors = kBlock / 4;
constexpr Index kPieceInputs = kPieceBlocks * kBlock;
constexpr Index kBlocksAhead = kPieceBlocks;  // how far prefetching leads

struct Piece {
  Bits codes[kPieceBlocks][kBlockVectors][2];
  Vec scales[2 * kPieceBlocks][2], mins[2 * kPieceBlocks][2];  // for each run of coding.block
  const std::uint8_t* packed;
  Index blocks, block_bytes;

  const void* ahead(Index b) const { return packed + (b + kBlocksAhead) * block_bytes; }
};

// The bits that an unpacked code may have. MXFP4's entries are small, and so multiply faster.
inline int width_of(const Coding& coding) {
  if (!coding.has_table) return coding.bits;
  const auto entries = read<std::uint64_t>(coding.table) | read<std::uint64_t>(coding.table + 8);
  return entries & 0x8080808080808080 ? 8 : 7;
}

inline Index block_bytes(const PackedMatrix& matrix) {
  return matrix.coding.bits * 2 * sizeof(Vec);
}

template <int Width>
inline Bits plane(const std::uint8_t* vectors, int j, int half) {
  const Bits packed = read<Bits>(vectors + (j % Width * 2 + half) * sizeof(Vec));
  return packed >> (j / Width * Width) & 0x01010101u * ((1 << Width) - 1);
}

// The two places that a piece's codes can be read from.
struct Unpacked {
  Bits operator()(const Piece& piece, Index b, int j, int half) const {
    return piece.codes[b][j][half];
  }
};

template <int Width, int TableWidth = 0>
struct Packed {
  static constexpr int kWidth = TableWidth ? TableWidth : Width;  // of what it gives
  static constexpr Index kBytes = Width * 2 * sizeof(Vec), kLines = divide_up(kBytes, kCacheLine);
  std::uint8_t table[16];

  explicit Packed(const Coding& coding) { __builtin_memcpy(table, coding.table, sizeof table); }

  Bits operator()(const Piece& piece, Index b, int j, int half) const {
    constexpr int kLow = Width == 8 ? 8 : Width >= 4 ? 4 : 2;
    const std::uint8_t* block = piece.packed + b * kBytes;
    Bits codes = plane<kLow>(block, j, half);
    if constexpr (Width > kLow) {
      codes |= plane<Width - kLow>(block + kLow * 2 * sizeof(Vec), j, half) << kLow;
    }
    return TableWidth ? look_up(codes, table) : codes;
  }
};

template <class F>
inline void with_packed(const Coding& coding, const F& f) {
  if (coding.has_table && width_of(coding) == 7) return f(Packed<4, 7>(coding));
  if (coding.has_table) return f(Packed<4, 8>(coding));
  if (coding.bits == 2) return f(Packed<2>(coding));
  if (coding.bits == 3) return f(Packed<3>(coding));
  if (coding.bits == 4) return f(Packed<4>(coding));
  if (coding.bits == 5) return f(Packed<5>(coding));
  if (coding.bits == 6) return f(Packed<6>(coding));
  f(Packed<8>(coding));
}

void unpack_codes(const Coding& coding, Piece& piece) {
  with_packed(coding, [&](const auto packed) {
    for (Index b = 0; b < piece.blocks; ++b) {
      Bits codes[kBlockVectors][2];  // first, so that no store comes between the loads
      UNROLLED for (int i = 0; i < 2 * kBlockVectors; ++i) {
        codes[i / 2][i % 2] = packed(piece, b, i / 2, i % 2);
      }
      UNROLLED for (int i = 0; i < 2 * kBlockVectors; ++i) {
        piece.codes[b][i / 2][i % 2] = codes[i / 2][i % 2];
      }
    }
  });
}

// Walks along a panel, a piece at a time.
class PanelReader {
 public:
  PanelReader(const PackedMatrix& matrix, Index panel)
      : matrix_(matrix),
        left_(matrix.padded_inputs / kBlock),
        block_(panel * left_),
        group_(panel * divide_up(matrix.padded_inputs, matrix.coding.group)) {}

  // Fills in all of the piece but its codes. Returns false at the panel's end.
  bool next(Piece& piece) {
    piece.blocks = min(kPieceBlocks, left_);
    if (left_ == 0) return false;
    piece.block_bytes = block_bytes(matrix_);
    piece.packed = matrix_.weights + block_ * piece.block_bytes;
    const Place end = factors(matrix_.scales, matrix_.steps, piece, piece.scales);
    if (matrix_.min_scales) factors(matrix_.min_scales, matrix_.min_steps, piece, piece.mins);
    place_ = end;
    block_ += piece.blocks;
    left_ -= piece.blocks;
    return true;
  }

 private:
  struct Place {
    Index group = 0, input = 0;  // which of the panel's groups, and how far into it
  };

  // Returns the place that follows the piece.
  Place factors(const std::uint8_t* scales, const std::int8_t* steps, const Piece& piece,
                Vec (*out)[2]) const {
    const Coding coding = matrix_.coding;
    const Index each = coding.block == kBlock ? 1 : 2, runs = piece.blocks * each;
    const Index scale_bytes = kPanelWidth * (coding.scale_type == NumberType::float32 ? 4 : 2);
    Place place = place_;
    Vec scale[2] = {};
    for (Index run = 0; run < runs; ++run) {
      if (run == 0 || place.input == 0) {
        const Index group = group_ + place.group;
        prefetch(scales, (group + kBlocksAhead) * scale_bytes);
        scale[0] = load_scales(scales, coding.scale_type, group, 0);
        scale[1] = load_scales(scales, coding.scale_type, group, 1);
      }
      const Index step = (block_ * each + run) * kPanelWidth;
      if (steps) prefetch(steps, step + 2 * kBlocksAhead * kPanelWidth);
      out[run][0] = steps ? scale[0] * load(steps + step) : scale[0];
      out[run][1] = steps ? scale[1] * load(steps + step + kLanes) : scale[1];
      if ((place.input += coding.block) == coding.group) place = {place.group + 1, 0};
    }
    return place;
  }

  const PackedMatrix& matrix_;
  Index left_, block_, group_;
  Place place_;
};

}  // namespace
}  // namespace pagewarden
