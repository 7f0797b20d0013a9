// What every product of rows with a panel shares: its tiles, its start and its end.
#pragma once

#include "activations.h"

namespace pagewarden {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

// Rows are shared evenly between tiles, since a tile of few rows has too few chains to fill the
// processor.
struct RowTiles {
  Index count, size, larger;  // the first `larger` tiles have one more row
  RowTiles(Index rows, Index most)
      : count(divide_up(rows, most)), size(rows / count), larger(rows % count) {}
  Index first(Index tile) const { return tile * size + min(tile, larger); }
  Index rows(Index tile) const { return size + (tile < larger); }
};

inline void start_sums(const PackedMatrix& matrix, const Product& product) {
  const Index width = matrix.gated ? kLanes : kPanelWidth;
  for (Index row = 0; row < product.rows; ++row) {
    // The rows' outputs lie far apart, where the processor would not look ahead.
    const float* out = product.out + row * product.out_stride + product.panel * width;
    prefetch(out, width * sizeof(float) - 1);
    prefetch(out, 0);
  }
  for (Index half = 0; half < kPanelWidth; half += kLanes) {
    const Vec bias = matrix.bias ? load(matrix.bias + product.panel * kPanelWidth + half) : Vec{};
    for (Index row = 0; row < product.rows; ++row) {
      store(product.sums + row * kPanelWidth + half, bias);
    }
  }
}

inline void write_sums(const PackedMatrix& matrix, const Product& product) {
  const Index width = matrix.gated ? kLanes : kPanelWidth, column = product.panel * width;
  const Index left = min(width, matrix.outputs - column);
  for (Index row = 0; row < product.rows; ++row) {
    const float* sums = product.sums + row * kPanelWidth;
    float* out = product.out + row * product.out_stride + column;
    for (Index i = 0; i < left; i += kLanes) {
      Vec result = load(sums + i);
      if (product.activation != Activation::none) {
        const Vec up = matrix.gated ? load(sums + kLanes) : load_first(out + i, left - i);
        result = activate(product.activation, result, up);
      }
      store_first(out + i, result, left - i);
    }
  }
}

// One half of a panel's scales for the group with this index, counting through all the panels.
inline Vec load_scales(const std::uint8_t* scales, NumberType type, Index group, Index half) {
  const Index place = group * kPanelWidth + half * kLanes;
  if (type == NumberType::float32) return read<Vec>(scales + place * 4);
  if (type == NumberType::bfloat16) return load_bfloat16(scales + place * 2);
  return load(reinterpret_cast<const Half*>(scales) + place);
}

}  // namespace
}  // namespace pagewarden
