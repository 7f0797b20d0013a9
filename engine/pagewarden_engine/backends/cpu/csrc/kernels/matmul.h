// Rows times packed floats. Every output is its bias followed by one multiply-add for each input,
// in order. Tiling decides only which of these chains advance together, so it changes no bits.
#pragma once

#include "panel.h"

namespace pagewarden {
namespace {

constexpr int kTileRows = kAccumulators / 2;
constexpr Index kDepth = 192;          // inputs of a panel that stay in L1 while the rows pass
constexpr Index kPrefetchBytes = 512;  // how far a lone tile looks ahead in each stream
static_assert(kDepth % kInputStep == 0 && kStreamInputs == 2);

// A format says how rows are packed, and how they meet one stream's weights: kWords times, a word
// of each row multiplies what `widen` makes of each half of the panel.
struct FloatRows {
  static constexpr int kWords = kStreamInputs;
  static Vec multiply_add(Vec input, Vec weights, Vec sums) {
    return pagewarden::multiply_add(input, weights, sums);
  }
  static void pack(const float* x, Index count, float* packed) {
    for (Index i = 0; i < kInputStep; i += kLanes) {
      store(packed + i, count > i ? load_first(x + i, count - i) : Vec{});
    }
  }
};

template <class T>
struct Plain : FloatRows {
  using Stored = T;
  static Vec widen(const T* from, int word, int half, Vec) {
    return load(from + word * kPanelWidth + half * kLanes);
  }
};

struct Bfloat16 : FloatRows {
  using Stored = std::uint16_t;
  static Vec widen(const Stored* from, int word, int half, Vec) {
    const Bits pairs = read<Bits>(from + half * kPanelWidth);
    return Vec(word ? pairs & 0xffff0000 : pairs << 16);
  }
};

// Placed in a float16, e4m3's bits mean 1/256 of their value, subnormal ones too.
struct Float8 : FloatRows {
  using Stored = std::int8_t;
  static Vec widen(const Stored* from, int word, int half, Vec scale) {
    const Bytes bytes = read<Bytes>(from + word * kPanelWidth + half * kLanes);
    const Shorts bits = __builtin_convertvector(bytes, Shorts) << 7 & 0xbf80;
    Half halves[kLanes];
    __builtin_memcpy(halves, &bits, sizeof bits);
    return load(halves) * scale;
  }
};

// A packed tile is [inputs / kInputStep, rows, words]: one stream, read at constant offsets.
template <class Format>
void pack_rows(const PackedMatrix& matrix, const float* const* x, Index rows, float* packed) {
  const RowTiles tiles(rows, kTileRows);
  for (Index tile = 0; tile < tiles.count; ++tile) {
    for (Index step = 0; step < matrix.padded_inputs; step += kInputStep) {
      for (Index row = tiles.first(tile); row < tiles.first(tile + 1); ++row) {
        Format::pack(x[row] + step, matrix.inputs - step, packed);
        packed += kStreams * Format::kWords;
      }
    }
  }
}

// A run of a panel's inputs, and the scales that they share if they have any.
template <class Format>
struct Run {
  const typename Format::Stored* weights;
  Index stream_stride;
  Vec scales[2] = {};

  Run(const PackedMatrix& matrix, Index panel, Index input)
      : weights(reinterpret_cast<decltype(weights)>(matrix.weights) +
                (panel * matrix.padded_inputs + input) / kStreams * kPanelWidth),
        stream_stride(matrix.stream_stride / sizeof *weights) {
    for (Index half = 0; matrix.scales && half < 2; ++half) {
      const Coding& coding = matrix.coding;
      const Index group = panel * divide_up(matrix.inputs, coding.group) + input / coding.group;
      scales[half] = load_scales(matrix.scales, coding.scale_type, group, half) * 256;
    }
  }
};

// What to prefetch in each stream: from `offset` bytes past the first weight, `step` more for each
// input.
struct Lookahead {
  Index offset, step;
};

// Advances sums, [Rows, kPanelWidth], by `depth` inputs.
template <class Format, int Rows>
__attribute__((noinline)) void accumulate(const float* x, const Run<Format>& run, Index depth,
                                          Lookahead ahead, float* sums) {
  constexpr Index kInputBytes = kPanelWidth * sizeof *run.weights;
  constexpr Index kRowWords = kStreams * Format::kWords;
  const auto* weights = run.weights;
  Vec tile[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    tile[r][0] = load(sums + r * kPanelWidth);
    tile[r][1] = load(sums + r * kPanelWidth + kLanes);
  }
  do {
#pragma GCC unroll 1
    for (Index stream = 0; stream < kStreams; ++stream) {
      const auto* from = weights + stream * run.stream_stride;
      UNROLLED for (int i = 0; i < kStreamInputs; ++i) {
        if (i * kInputBytes % kCacheLine == 0) prefetch(from, ahead.offset + i * ahead.step);
      }
      UNROLLED for (int word = 0; word < Format::kWords; ++word) {
        const Vec first = Format::widen(from, word, 0, run.scales[0]);
        const Vec second = Format::widen(from, word, 1, run.scales[1]);
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const Vec input = broadcast(x[r * kRowWords + stream * Format::kWords + word]);
          tile[r][0] = Format::multiply_add(input, first, tile[r][0]);
          tile[r][1] = Format::multiply_add(input, second, tile[r][1]);
        }
      }
    }
    x += Rows * kRowWords;
    weights += kStreamInputs * kPanelWidth;
    ahead.offset += kStreamInputs * (ahead.step - kInputBytes);
  } while ((depth -= kInputStep) > 0);
  UNROLLED for (int r = 0; r < Rows; ++r) {
    store(sums + r * kPanelWidth, tile[r][0]);
    store(sums + r * kPanelWidth + kLanes, tile[r][1]);
  }
}

// All the rows pass over one piece of the panel while it is in L1. Each tile prefetches its share
// of the next piece, so that memory works for as long as the arithmetic does.
template <class Format>
void multiply_as(const PackedMatrix& matrix, const Product& product) {
  constexpr Index kInputBytes = kPanelWidth * sizeof(typename Format::Stored);
  const RowTiles tiles(product.rows, kTileRows);
  const Index share = divide_up(kInputBytes, tiles.count);
  const Index piece = tiles.count == 1 ? matrix.padded_inputs : kDepth;
  const Index lead = tiles.count == 1 ? kPrefetchBytes : kDepth / kStreams * kInputBytes;
  start_sums(matrix, product);
  for (Index start = 0, depth; start < matrix.padded_inputs; start += depth) {
    depth = min(piece, matrix.padded_inputs - start);
    if (matrix.scales) depth = min(depth, matrix.coding.group - start % matrix.coding.group);
    const Run<Format> run(matrix, product.panel, start);
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index row = tiles.first(tile);
      const Lookahead ahead{lead + tile * (depth / kStreams) * share, share};
      with_constant<kTileRows>(tiles.rows(tile), [&]<int Rows>() {
        const Index skipped = (row * matrix.padded_inputs + start * Rows) / kStreamInputs;
        const float* x = static_cast<const float*>(product.packed_rows) + skipped * Format::kWords;
        accumulate<Format, Rows>(x, run, depth, ahead, product.sums + row * kPanelWidth);
      });
    }
  }
  write_sums(matrix, product);
}

template <class F>
void with_format(NumberType type, const F& f) {
  if (type == NumberType::bfloat16) return f.template operator()<Bfloat16>();
  if (type == NumberType::float16) return f.template operator()<Plain<Half>>();
  if (type == NumberType::float8) return f.template operator()<Float8>();
  f.template operator()<Plain<float>>();
}

inline void multiply(const PackedMatrix& matrix, const Product& product) {
  with_format(matrix.type, [&]<class Format>() { multiply_as<Format>(matrix, product); });
}

inline void read_output(const PackedMatrix& matrix, Index output, float* weights) {
  with_format(matrix.type, [&]<class Format>() {
    const int half = output / kLanes % 2;
    for (Index start = 0; start < matrix.inputs; start += kInputStep) {
      const Run<Format> run(matrix, output / kPanelWidth, start);
      for (Index i = 0; i < min(kInputStep, matrix.inputs - start); ++i) {
        const auto* from = run.weights + i / kStreamInputs * run.stream_stride;
        const Vec widened = Format::widen(from, i % kStreamInputs, half, run.scales[half]);
        weights[start + i] = widened[output % kLanes];
      }
    }
  });
}

}  // namespace
}  // namespace pagewarden
