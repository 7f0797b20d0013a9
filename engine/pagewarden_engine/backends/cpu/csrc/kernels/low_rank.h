// Rows times one factor of an adapter. An output is one multiply-add for each input, in order.
#pragma once

#include "panel.h"

namespace pagewarden {
namespace {

constexpr int kStripVectors = kTileWidth / kLanes;
constexpr int kStripRows = min(6, kAccumulators / kStripVectors);
constexpr Index kFactorLead = 2048;  // bytes by which prefetching leads

template <NumberType Type>
inline Vec widen_factor(const std::uint8_t* from, int vector) {
  if (Type == NumberType::float32) return read<Vec>(from + vector * sizeof(Vec));
  const auto* halves = reinterpret_cast<const Half*>(from) + vector * kLanes;
  return Type == NumberType::bfloat16 ? load_bfloat16(halves) : load(halves);
}

template <NumberType Type, int Rows>
__attribute__((noinline)) void add_strips(const Factor factor, const float* const* x,
                                          float* const* out) {
  constexpr Index kInputBytes = kTileWidth * (Type == NumberType::float32 ? 4 : 2);
  const std::uint8_t* weights = factor.weights;
  for (Index column = 0; column < factor.outputs; column += kTileWidth) {
    Vec sums[Rows][kStripVectors] = {};
    for (Index i = 0; i < factor.inputs; ++i, weights += kInputBytes) {
      prefetch(weights, kFactorLead);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec input = broadcast(x[r][i]);
        UNROLLED for (int v = 0; v < kStripVectors; ++v) {
          sums[r][v] = multiply_add(input, widen_factor<Type>(weights, v), sums[r][v]);
        }
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kStripVectors; ++v) {
        const Index at = column + v * kLanes, left = factor.outputs - at;
        if (left > 0) store_first(out[r] + at, load_first(out[r] + at, left) + sums[r][v], left);
      }
    }
  }
}

void add_product(const Factor& factor, const float* const* x, float* const* out, Index rows) {
  const RowTiles tiles(rows, kStripRows);
  for (Index tile = 0; tile < tiles.count; ++tile) {
    with_constant<kStripRows>(tiles.rows(tile), [&]<int Rows>() {
      using enum NumberType;
      const auto kernel = factor.type == float32    ? add_strips<float32, Rows>
                          : factor.type == bfloat16 ? add_strips<bfloat16, Rows>
                                                    : add_strips<float16, Rows>;
      kernel(factor, x + tiles.first(tile), out + tiles.first(tile));
    });
  }
}

}  // namespace
}  // namespace pagewarden
