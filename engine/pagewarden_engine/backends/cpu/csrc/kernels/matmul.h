// Rows times packed weights. Every output is its bias followed by one multiply-add for each input,
// in order. Tiling decides only which of these chains advance together, so it changes no bits.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr Index kMostTilesUnwidened = 3;  // with more, widening a panel once is cheaper
constexpr Index kPrefetchBytes = 2048;

// A weight format widens one input's weights in a panel to two vectors.
template <class T>
struct Plain {
  using Stored = T;
  static void widen(const Stored* from, Vec& first, Vec& second) {
    first = load(from);
    second = load(from + kLanes);
  }
};

struct InterleavedBfloat16 {
  using Stored = std::uint16_t;
  static void widen(const Stored* from, Vec& first, Vec& second) {
    Bits pairs;
    __builtin_memcpy(&pairs, from, sizeof pairs);
    first = Vec(pairs << 16);
    second = Vec(pairs & 0xffff0000);
  }
};

template <class F>
void with_format(WeightType type, const F& f) {
  switch (type) {
    case WeightType::bfloat16:
      return f.template operator()<InterleavedBfloat16>();
    case WeightType::float16:
      return f.template operator()<Plain<Half>>();
    case WeightType::float32:
      return f.template operator()<Plain<float>>();
  }
}

// Rows are shared evenly between tiles, since a tile of few rows has too few chains to fill the
// processor.
struct RowTiles {
  Index count, size, larger;  // the first `larger` tiles have one more row
  explicit RowTiles(Index rows)
      : count(divide_up(rows, kTileRows)), size(rows / count), larger(rows % count) {}
  Index first(Index tile) const { return tile * size + min(tile, larger); }
  Index rows(Index tile) const { return size + (tile < larger); }
};

// A packed tile is [inputs / kInputStep, rows, kInputStep]: one stream, read at constant offsets.
void pack_rows(const PackedMatrix& matrix, const float* x, Index rows, float* packed) {
  const RowTiles tiles(rows);
  for (Index tile = 0; tile < tiles.count; ++tile) {
    for (Index step = 0; step < matrix.padded_inputs; step += kInputStep) {
      for (Index row = tiles.first(tile); row < tiles.first(tile + 1); ++row) {
        for (Index i = step; i < step + kInputStep; i += kLanes, packed += kLanes) {
          const Index left = matrix.inputs - i;
          store(packed, left > 0 ? load_first(x + row * matrix.inputs + i, left) : Vec{});
        }
      }
    }
  }
}

// What to prefetch: for each input, `step` more bytes from `base + offset`.
struct Lookahead {
  const void* base;
  Index offset, step;
};

// Advances sums, [Panels, Rows, kPanelWidth], by `depth` inputs.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void accumulate(const float* x, const typename Format::Stored* weights,
                                          Index panel_stride, Index depth, Lookahead ahead,
                                          float* sums) {
  Vec tile[Panels][Rows][2];
  UNROLLED for (int p = 0; p < Panels; ++p) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      Plain<float>::widen(sums + (p * Rows + r) * kPanelWidth, tile[p][r][0], tile[p][r][1]);
    }
  }
  for (Index step = 0; step < depth; step += kInputStep, x += Rows * kInputStep) {
#pragma GCC unroll 1
    for (Index pair = 0; pair < kInputStep; pair += 2) {
      UNROLLED for (int i = 0; i < 2; ++i, weights += kPanelWidth, ahead.offset += ahead.step) {
        UNROLLED for (int p = 0; p < Panels; ++p) {
          if (i == 0 || kLanes == 16)
            prefetch(ahead.base, ahead.offset + p * panel_stride * sizeof *weights);
          Vec first, second;
          Format::widen(weights + p * panel_stride, first, second);
          UNROLLED for (int r = 0; r < Rows; ++r) {
            const Vec input = broadcast(x[r * kInputStep + pair + i]);
            tile[p][r][0] = multiply_add(input, first, tile[p][r][0]);
            tile[p][r][1] = multiply_add(input, second, tile[p][r][1]);
          }
        }
      }
    }
  }
  UNROLLED for (int p = 0; p < Panels; ++p) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      store(sums + (p * Rows + r) * kPanelWidth, tile[p][r][0]);
      store(sums + (p * Rows + r) * kPanelWidth + kLanes, tile[p][r][1]);
    }
  }
}

// One tile of rows is bound by memory, so it reads several panels as separate streams.
template <class Format>
void accumulate_few_rows(const PackedMatrix& matrix, const Product& product,
                         const typename Format::Stored* weights) {
  const Lookahead ahead{weights, kPrefetchBytes, kPanelWidth * sizeof *weights};
  with_constant<kTileRows>(product.rows, [&]<int Rows>() {
    with_constant<min(kMaxPanels, kTileRows / Rows)>(product.panels, [&]<int Panels>() {
      accumulate<Format, Rows, Panels>(product.packed_rows, weights,
                                       matrix.padded_inputs * kPanelWidth, matrix.padded_inputs,
                                       ahead, product.sums);
    });
  });
}

// Many rows pass over one piece of one panel while it is in L1. Each tile prefetches its share of
// the next piece, so that memory works for as long as the arithmetic does.
template <class Format>
void accumulate_many_rows(const PackedMatrix& matrix, const Product& product,
                          const typename Format::Stored* panel) {
  constexpr Index kInputBytes = kPanelWidth * sizeof *panel;
  const RowTiles tiles(product.rows);
  const bool widen_once = sizeof *panel < sizeof(float) && tiles.count > kMostTilesUnwidened;
  const Index share = divide_up(kInputBytes, tiles.count);
  for (Index start = 0; start < matrix.padded_inputs; start += kDepth) {
    const Index depth = min(kDepth, matrix.padded_inputs - start);
    const auto* weights = panel + start * kPanelWidth;
    for (Index i = 0; widen_once && i < depth * kPanelWidth; i += kPanelWidth) {
      Vec first, second;
      Format::widen(weights + i, first, second);
      store(product.widened + i, first);
      store(product.widened + i + kLanes, second);
    }
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Lookahead ahead{weights, kDepth * kInputBytes + tile * depth * share, share};
      float* sums = product.sums + tiles.first(tile) * kPanelWidth;
      with_constant<kTileRows>(tiles.rows(tile), [&]<int Rows>() {
        const float* x =
            product.packed_rows + tiles.first(tile) * matrix.padded_inputs + start * Rows;
        if (widen_once) {
          accumulate<Plain<float>, Rows, 1>(x, product.widened, 0, depth, ahead, sums);
        } else {
          accumulate<Format, Rows, 1>(x, weights, 0, depth, ahead, sums);
        }
      });
    }
  }
}

void start_sums(const PackedMatrix& matrix, Index panel, Index rows, float* sums) {
  Vec first{}, second{};
  if (matrix.bias) Plain<float>::widen(matrix.bias + panel * kPanelWidth, first, second);
  for (Index row = 0; row < rows; ++row, sums += kPanelWidth) {
    store(sums, first);
    store(sums + kLanes, second);
  }
}

inline Vec silu(Vec x) { return x / (1.0f + power_of_two(x * -kLog2E)); }

void write_outputs(const PackedMatrix& matrix, Index panel, Index rows, const float* sums,
                   float* out) {
  const Index column = panel * (matrix.gated ? kLanes : kPanelWidth);
  const Index left = matrix.outputs - column;
  for (Index row = 0; row < rows; ++row, sums += kPanelWidth) {
    float* to = out + row * matrix.outputs + column;
    if (matrix.gated) {
      store_first(to, silu(load(sums)) * load(sums + kLanes), left);
    } else {
      store_first(to, load(sums), left);
      if (left > kLanes) store_first(to + kLanes, load(sums + kLanes), left - kLanes);
    }
  }
}

template <class Format>
const typename Format::Stored* panel_weights(const PackedMatrix& matrix, Index panel) {
  return static_cast<const typename Format::Stored*>(matrix.weights) +
         panel * matrix.padded_inputs * kPanelWidth;
}

// Takes one panel, or up to kMaxPanels if rows * panels <= kTileRows.
void multiply(const PackedMatrix& matrix, const Product& product) {
  const Index panel_sums = product.rows * kPanelWidth;
  for (Index p = 0; p < product.panels; ++p) {
    start_sums(matrix, product.first_panel + p, product.rows, product.sums + p * panel_sums);
  }
  with_format(matrix.type, [&]<class Format>() {
    const auto* weights = panel_weights<Format>(matrix, product.first_panel);
    if (product.rows <= kTileRows) {
      accumulate_few_rows<Format>(matrix, product, weights);
    } else {
      accumulate_many_rows<Format>(matrix, product, weights);
    }
  });
  for (Index p = 0; p < product.panels; ++p) {
    write_outputs(matrix, product.first_panel + p, product.rows, product.sums + p * panel_sums,
                  product.out);
  }
}

void read_output(const PackedMatrix& matrix, Index output, float* weights) {
  with_format(matrix.type, [&]<class Format>() {
    const auto* panel = panel_weights<Format>(matrix, output / kPanelWidth);
    for (Index i = 0; i < matrix.inputs; ++i) {
      Vec halves[2];
      Format::widen(panel + i * kPanelWidth, halves[0], halves[1]);
      weights[i] = halves[output / kLanes % 2][output % kLanes];
    }
  });
}

}  // namespace
}  // namespace pagewarden
