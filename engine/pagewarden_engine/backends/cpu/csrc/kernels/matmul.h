// Rows times packed weights. Every output is its bias followed by one multiply-add for each input,
// in order. Tiling decides only which of these chains advance together, so it changes no bits.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr Index kDepth = 192;          // inputs of a panel that stay in L1 while the rows pass
constexpr Index kPrefetchBytes = 512;  // how far a lone tile looks ahead in each stream
static_assert(kDepth % kScaleGroup == 0 && kScaleGroup % kInputStep == 0);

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

template <class Format>
constexpr bool kScaled = sizeof(typename Format::Stored) == 1;

// Widens weights of the scale group that holds `input`.
template <class Format>
struct GroupReader {
  Vec scales[2];

  GroupReader(const std::uint16_t* panel_scales, Index input) {
    if constexpr (kScaled<Format>) {
      const std::uint16_t* group = panel_scales + std::uint64_t(input) / kScaleGroup * kPanelWidth;
      prefetch(group, kPrefetchBytes);
      InterleavedBfloat16::widen(group, scales[0], scales[1]);
    }
  }

  void read(const typename Format::Stored* from, Vec& first, Vec& second) const {
    Format::widen(from, first, second);
    if constexpr (kScaled<Format>) {
      first *= scales[0];
      second *= scales[1];
    }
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
    case WeightType::int8:
      return f.template operator()<Plain<std::int8_t>>();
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

// What to prefetch in each stream: from `offset` bytes past the first weight, `step` more for each
// input.
struct Lookahead {
  Index offset, step;
};

// Advances sums, [Rows, kPanelWidth], by `depth` inputs.
template <class Format, int Rows>
__attribute__((noinline)) void accumulate(const float* x, const typename Format::Stored* weights,
                                          const std::uint16_t* scales, Index stream_stride,
                                          Index depth, Lookahead ahead, float* sums) {
  constexpr Index kInputBytes = kPanelWidth * sizeof *weights;
  Vec tile[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    Plain<float>::widen(sums + r * kPanelWidth, tile[r][0], tile[r][1]);
  }
  Index done = 0;
  do {
    const GroupReader<Format> group(scales, done);
#pragma GCC unroll 1
    for (Index stream = 0; stream < kStreams; ++stream) {
      const auto* from = weights + stream * stream_stride;
      UNROLLED for (int i = 0; i < kStreamInputs; ++i) {
        if (i * kInputBytes % kCacheLine == 0) prefetch(from, ahead.offset + i * ahead.step);
        Vec first, second;
        group.read(from + i * kPanelWidth, first, second);
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const Vec input = broadcast(x[r * kInputStep + stream * kStreamInputs + i]);
          tile[r][0] = multiply_add(input, first, tile[r][0]);
          tile[r][1] = multiply_add(input, second, tile[r][1]);
        }
      }
    }
    x += Rows * kInputStep;
    weights += kStreamInputs * kPanelWidth;
    ahead.offset += kStreamInputs * (ahead.step - kInputBytes);
  } while ((done += kInputStep) < depth);
  UNROLLED for (int r = 0; r < Rows; ++r) {
    store(sums + r * kPanelWidth, tile[r][0]);
    store(sums + r * kPanelWidth + kLanes, tile[r][1]);
  }
}

template <class Format>
const typename Format::Stored* panel_weights(const PackedMatrix& matrix, Index panel) {
  return static_cast<const typename Format::Stored*>(matrix.weights) +
         panel * (matrix.padded_inputs / kStreams) * kPanelWidth;
}

// The scales of a panel from `input` on, or null.
inline const std::uint16_t* panel_scales(const PackedMatrix& matrix, Index panel, Index input) {
  const Index group = panel * divide_up(matrix.inputs, kScaleGroup) + input / kScaleGroup;
  return matrix.scales ? matrix.scales + group * kPanelWidth : nullptr;
}

// All the rows pass over one piece of the panel while it is in L1. Each tile prefetches its share
// of the next piece, so that memory works for as long as the arithmetic does.
template <class Format>
void accumulate_panel(const PackedMatrix& matrix, const Product& product) {
  const auto* panel = panel_weights<Format>(matrix, product.panel);
  constexpr Index kInputBytes = kPanelWidth * sizeof *panel;
  const RowTiles tiles(product.rows);
  const Index share = divide_up(kInputBytes, tiles.count);
  const Index piece = tiles.count == 1 ? matrix.padded_inputs : kDepth;
  const Index lead = tiles.count == 1 ? kPrefetchBytes : kDepth / kStreams * kInputBytes;
  for (Index start = 0; start < matrix.padded_inputs; start += piece) {
    const Index depth = min(piece, matrix.padded_inputs - start);
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index row = tiles.first(tile);
      const Lookahead ahead{lead + tile * (depth / kStreams) * share, share};
      with_constant<kTileRows>(tiles.rows(tile), [&]<int Rows>() {
        accumulate<Format, Rows>(product.packed_rows + row * matrix.padded_inputs + start * Rows,
                                 panel + start / kStreams * kPanelWidth,
                                 panel_scales(matrix, product.panel, start), matrix.stream_stride,
                                 depth, ahead, product.sums + row * kPanelWidth);
      });
    }
  }
}

inline Vec silu(Vec x) { return x / (1.0f + power_of_two(x * -kLog2E)); }

// x (1 + tanh(u)) / 2 is x sigmoid(2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
inline Vec gelu(Vec x) {
  return x / (1.0f + power_of_two((x + 0.044715f * x * x * x) * (-1.59576912f * kLog2E)));
}

void multiply(const PackedMatrix& matrix, const Product& product) {
  Vec first{}, second{};
  if (matrix.bias) Plain<float>::widen(matrix.bias + product.panel * kPanelWidth, first, second);
  for (Index row = 0; row < product.rows; ++row) {
    store(product.sums + row * kPanelWidth, first);
    store(product.sums + row * kPanelWidth + kLanes, second);
  }

  with_format(matrix.type, [&]<class Format>() { accumulate_panel<Format>(matrix, product); });

  const Index column = product.panel * (matrix.gated ? kLanes : kPanelWidth);
  const Index left = matrix.outputs - column;
  for (Index row = 0; row < product.rows; ++row) {
    Plain<float>::widen(product.sums + row * kPanelWidth, first, second);
    float* out = product.out + row * matrix.outputs + column;
    if (matrix.gated) first = (product.gelu ? gelu(first) : silu(first)) * second;
    store_first(out, first, left);
    if (!matrix.gated && left > kLanes) store_first(out + kLanes, second, left - kLanes);
  }
}

void read_output(const PackedMatrix& matrix, Index output, float* weights) {
  with_format(matrix.type, [&]<class Format>() {
    const auto* panel = panel_weights<Format>(matrix, output / kPanelWidth);
    const std::uint16_t* scales = panel_scales(matrix, output / kPanelWidth, 0);
    for (Index i = 0; i < matrix.inputs; ++i) {
      Vec halves[2];
      const Index stream = i / kStreamInputs % kStreams;
      const Index place = i / kInputStep * kStreamInputs + i % kStreamInputs;
      GroupReader<Format>(scales, i).read(
          panel + stream * matrix.stream_stride + place * kPanelWidth, halves[0], halves[1]);
      weights[i] = halves[output / kLanes % 2][output % kLanes];
    }
  });
}

}  // namespace
}  // namespace pagewarden
