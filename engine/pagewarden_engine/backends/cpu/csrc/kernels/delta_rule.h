// The gated delta rule, a token at a time in prefill as in decode. A state stays in float32, and
// each sum over it is taken in one order, so the place where a span ends changes no bits.
#pragma once

#include "rows.h"

namespace pagewarden {
namespace {

constexpr int kTileVectors = kTileWidth / kLanes;
constexpr int kTileChains = kLanes / 4;  // a sum over a tile's rows is split, to fill the processor

// Tile `index` of the layer, in the state that has these pages.
inline float* state_tile(const DeltaLayer& layer, const std::int32_t* pages, Index index) {
  const Index tile = layer.first_tile + index;
  return layer.pool + pages[tile / layer.tiles_per_page] * layer.page_stride +
         tile % layer.tiles_per_page * layer.tile_stride;
}

inline Index tiles_in_head(const DeltaRule& rule) { return divide_up(rule.value_dim, kTileWidth); }

// A channel's oldest input. Each later one is kTileWidth floats on.
inline float* find_history(const DeltaLayer& layer, const std::int32_t* pages, Index channel) {
  const DeltaRule& rule = layer.rule;
  const Index run = channel / kTileWidth, runs_in_tile = rule.key_dim / (rule.taps - 1);
  return state_tile(layer, pages, rule.value_heads * tiles_in_head(rule) + run / runs_in_tile) +
         run % runs_in_tile * (rule.taps - 1) * kTileWidth + channel % kTileWidth;
}

// Sets `out` to the silu of the convolution of `width` channels, and moves their history on.
void convolve(const DeltaLayer& layer, const Transition& span, Index first, Index width, float* out,
              Index out_stride) {
  const Index kept = layer.rule.taps - 1;
  for (Index done = 0, count; done < width; done += count) {
    const Index channel = first + done;
    count = min(width - done, kLanes - channel % kLanes);
    Vec inputs[kMaxTaps + kStateTokens], weights[kMaxTaps];
    const float* before = span.before ? find_history(layer, span.before, channel) : nullptr;
    for (Index i = 0; i < kept; ++i) {
      inputs[i] = before ? load_first(before + i * kTileWidth, count) : Vec{};
    }
    for (Index t = 0; t < span.count; ++t) {
      const float* input = layer.rows + (span.row + t) * layer.row_width + channel;
      prefetch(input, 2 * kCacheLine);
      inputs[kept + t] = load_first(input, count);
    }
    for (Index i = 0; i <= kept; ++i) {
      weights[i] = load_first(layer.convolution + i * layer.channels + channel, count);
    }
    for (Index t = 0; t < span.count; ++t) {
      Vec sum{};
      for (Index i = 0; i <= kept; ++i) sum = multiply_add(weights[i], inputs[t + i], sum);
      store_first(out + t * out_stride + done, times_sigmoid(sum, sum), count);
    }
    float* after = find_history(layer, span.after, channel);
    for (Index i = 0; i < kept; ++i) {
      store_first(after + i * kTileWidth, inputs[span.count + i], count);
    }
  }
}

void set_length(float* head, Index dim, float length) {
  Vec squares{};
  for (Index i = 0; i < dim; i += kLanes) {
    const Vec x = load_first(head + i, dim - i);
    squares = multiply_add(x, x, squares);
  }
  const float scale = length / __builtin_sqrtf(sum_of_lanes(squares) + 1e-6f);
  for (Index i = 0; i < dim; ++i) head[i] *= scale;
}

// A vector times a tile, with row i in chain i % kTileChains.
struct TileProduct {
  Vec chains[kTileChains][kTileVectors] = {};

  void add(int chain, int v, float factor, Vec row) {
    chains[chain][v] = multiply_add(broadcast(factor), row, chains[chain][v]);
  }
  Vec total(int v) const {
    Vec sum = chains[0][v];
    UNROLLED for (int chain = 1; chain < kTileChains; ++chain)
      sum += chains[chain][v];
    return sum;
  }
};

template <class F>
__attribute__((always_inline)) inline void each_tile_row(Index rows, const F& f) {
  Index i = 0;
  for (; i + kTileChains <= rows; i += kTileChains) {
    UNROLLED for (int chain = 0; chain < kTileChains; ++chain)
      f(i + chain, chain);
  }
  UNROLLED for (int chain = 0; chain < kTileChains - 1; ++chain) {
    if (i + chain < rows) f(i + chain, chain);
  }
}

// What a span's tokens bring to one value head.
struct HeadInputs {
  Index tokens, key_dim, value_stride;
  const float *queries, *keys;  // [tokens, key_dim]
  float decays[kStateTokens], strengths[kStateTokens];
};

// Takes a tile through the tokens, and replaces their values with their outputs. One pass over it
// writes a token, answers its query, and finds what the next token's key recalls.
__attribute__((noinline)) void advance_tile(const HeadInputs& head, const float* before,
                                            float* after, const float* upcoming, float* values) {
  const Index dim = head.key_dim;
  TileProduct recalled;
  each_tile_row(dim, [&](Index i, int chain) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      recalled.add(chain, v, head.keys[i], load(before + i * kTileWidth + v * kLanes));
    }
  });
  for (Index t = 0; t < head.tokens; ++t, values += head.value_stride, before = after) {
    const float *query = head.queries + t * dim, *key = head.keys + t * dim;
    const float* next_key = t + 1 < head.tokens ? key + dim : key;
    const Vec decay = broadcast(head.decays[t]);
    Vec change[kTileVectors];
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      change[v] = (load(values + v * kLanes) - decay * recalled.total(v)) * head.strengths[t];
    }
    TileProduct answer;
    recalled = {};
    each_tile_row(dim, [&](Index i, int chain) {
      if (t == 0) prefetch(upcoming, i * kTileWidth * sizeof(float));
      const float writes = key[i], asks = query[i], recalls = next_key[i];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        const Index at = i * kTileWidth + v * kLanes;
        const Vec row = multiply_add(broadcast(writes), change[v], load(before + at) * decay);
        store(after + at, row);
        answer.add(chain, v, asks, row);
        recalled.add(chain, v, recalls, row);
      }
    });
    UNROLLED for (int v = 0; v < kTileVectors; ++v)
      store(values + v * kLanes, answer.total(v));
  }
}

void advance_head(const DeltaLayer& layer, const Transition& span, Index head, HeadInputs& inputs,
                  float* values) {
  const DeltaRule& rule = layer.rule;
  const Index tiles = tiles_in_head(rule), all_values = rule.value_heads * rule.value_dim;
  const float* rows = layer.rows + span.row * layer.row_width;
  for (Index t = 0; t < span.count; ++t) {
    const float* b = rows + t * layer.row_width + layer.channels + all_values + head;
    const float a = b[rule.value_heads] + layer.step_biases[head];
    const float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
    inputs.decays[t] = __builtin_expf(layer.rates[head] * softplus);
    inputs.strengths[t] = 1 / (1 + __builtin_expf(-*b));
    for (Index i = rule.value_dim; i < inputs.value_stride; ++i) {
      values[t * inputs.value_stride + i] = 0;
    }
  }
  convolve(layer, span, layer.channels - all_values + head * rule.value_dim, rule.value_dim, values,
           inputs.value_stride);

  const std::int32_t* source = span.before ? span.before : span.after;
  for (Index i = 0, tile = head * tiles; i < tiles; ++i, ++tile) {
    float* after = state_tile(layer, span.after, tile);
    if (!span.before) __builtin_memset(after, 0, rule.key_dim * kTileWidth * sizeof(float));
    // There is always a next tile, since the history's follow the last head's.
    advance_tile(inputs, state_tile(layer, source, tile), after,
                 state_tile(layer, source, tile + 1), values + i * kTileWidth);
  }

  for (Index t = 0; t < span.count; ++t) {
    float* out = layer.out + (span.row + t) * all_values + head * rule.value_dim;
    const float* z = rows + t * layer.row_width + layer.channels + head * rule.value_dim;
    add_norm(values + t * inputs.value_stride, nullptr, layer.gain, layer.eps, rule.value_dim, out);
    gate(z, false, Activation::silu, out, rule.value_dim);
  }
}

void recur(const DeltaLayer& layer, const Transition& span, Index key_head, float* scratch) {
  const DeltaRule& rule = layer.rule;
  const Index dim = rule.key_dim, takers = rule.value_heads / rule.key_heads;
  float *queries = scratch, *keys = queries + span.count * dim, *values = keys + span.count * dim;
  convolve(layer, span, key_head * dim, dim, queries, dim);
  convolve(layer, span, (rule.key_heads + key_head) * dim, dim, keys, dim);
  for (Index t = 0; t < span.count; ++t) {
    set_length(queries + t * dim, dim, 1 / __builtin_sqrtf(dim));
    set_length(keys + t * dim, dim, 1);
  }
  HeadInputs inputs{span.count, dim, tiles_in_head(rule) * kTileWidth, queries, keys, {}, {}};
  for (Index head = key_head * takers; head < (key_head + 1) * takers; ++head) {
    advance_head(layer, span, head, inputs, values);
  }
}

}  // namespace
}  // namespace pagewarden
