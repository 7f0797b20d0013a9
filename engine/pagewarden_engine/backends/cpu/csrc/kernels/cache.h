// RoPE, and the way keys and values enter and leave the pool.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr Index kTileGroups = kKeyTile / kKeyGroup;
static_assert(kKeyGroup % kLanes == 0);

// The start of the run that holds a position.
inline Half* find_run(const AttentionLayer& layer, const std::int32_t* pages, Index kv_head,
                      Index position) {
  const Index slot = (position % layer.page_size) & -layer.run;
  return layer.pool + pages[position / layer.page_size] * layer.page_stride +
         (kv_head * layer.page_size + slot) * 2 * layer.head_dim;
}

inline const float* find_head(const AttentionLayer& layer, Index row, Index head) {
  return layer.qkv + (row * (layer.heads + 2 * layer.kv_heads) + head) * layer.head_dim;
}

void rotate(const AttentionLayer& layer, const float* head, Index position, float scale,
            float* out) {
  const Index half = layer.head_dim / 2;
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const Vec cos = load_first(layer.cos + position * half + i, left);
    const Vec sin = load_first(layer.sin + position * half + i, left);
    const Vec a = load_first(head + i, left), b = load_first(head + half + i, left);
    store_first(out + i, (a * cos - b * sin) * scale, left);
    store_first(out + half + i, (b * cos + a * sin) * scale, left);
  }
}

// Saturates, and keeps NaN. Writes whole vectors.
void narrow(const float* from, Index count, Half* to) {
  const Vec largest = broadcast(65504);
  for (Index i = 0; i < count; i += kLanes) {
    store(to + i, min(largest, max(-largest, load_first(from + i, count - i))));
  }
}

void write_cache(const AttentionLayer& layer, const Tokens& tokens) {
  const Index dim = layer.head_dim;
  float rotated[kMaxHeadDim];
  Half halves[kMaxHeadDim];
  for (Index head = 0; head < layer.kv_heads; ++head) {
    for (Index t = 0; t < tokens.count; ++t) {
      const Index row = tokens.row + t, position = tokens.position + t;
      Half* run = find_run(layer, tokens.pages, head, position);
      const Index slot = position % layer.run;

      rotate(layer, find_head(layer, row, layer.heads + head), position, 1, rotated);
      narrow(rotated, dim, halves);
      for (Index d = 0; d < dim; ++d) run[d * layer.run + slot] = halves[d];

      narrow(find_head(layer, row, layer.heads + layer.kv_heads + head), dim, halves);
      __builtin_memcpy(run + (layer.run + slot) * dim, halves, dim * sizeof(Half));
    }
  }
}

// A key tile. Each group is keys, [head_dim, kKeyGroup], then values, [kKeyGroup, head_dim].
// Groups past the last key repeat the last group, so that whole vectors can always be read.
template <class T>
struct KeyTile {
  const T* groups[kTileGroups];
};

// For runs of kKeyGroup: the tile at `start` where it lies in the pool. Keys stop at `end`.
KeyTile<Half> find_tile(const AttentionLayer& layer, const Queries& queries, Index start,
                        Index end) {
  KeyTile<Half> tile;
  for (Index g = 0; g < kTileGroups; ++g) {
    const Index position = min(start + g * kKeyGroup, end - 1);
    tile.groups[g] = find_run(layer, queries.tokens.pages, queries.kv_head, position);
  }
  return tile;
}

// Joins shorter runs into one group.
void gather_group(const AttentionLayer& layer, const Queries& queries, Index start, Index end,
                  Half* group) {
  const Index dim = layer.head_dim;
  __builtin_memset(group, 0, 2 * kKeyGroup * dim * sizeof(Half));
  for (Index slot = 0; slot < min(kKeyGroup, end - start); slot += layer.run) {
    const Half* run = find_run(layer, queries.tokens.pages, queries.kv_head, start + slot);
    for (Index i = 0; i < layer.run; ++i) {
      for (Index d = 0; d < dim; ++d) group[d * kKeyGroup + slot + i] = run[d * layer.run + i];
    }
    __builtin_memcpy(group + (kKeyGroup + slot) * dim, run + layer.run * dim,
                     layer.run * dim * sizeof(Half));
  }
}

// For any run: a float32 copy of the tile at `start`.
KeyTile<float> widen_tile(const AttentionLayer& layer, const Queries& queries, Index start,
                          Index end, float* widened) {
  const Index size = 2 * kKeyGroup * layer.head_dim;
  Half gathered[2 * kKeyGroup * kMaxHeadDim];
  KeyTile<float> tile;
  for (Index g = 0; g < kTileGroups; ++g, start += kKeyGroup) {
    if (start >= end) {
      tile.groups[g] = tile.groups[g - 1];
      continue;
    }
    const Half* group = gathered;
    if (layer.run == kKeyGroup) {
      group = find_run(layer, queries.tokens.pages, queries.kv_head, start);
    } else {
      gather_group(layer, queries, start, end, gathered);
    }
    for (Index i = 0; i < size; i += kLanes) store(widened + g * size + i, load(group + i));
    tile.groups[g] = widened + g * size;
  }
  return tile;
}

}  // namespace
}  // namespace pagewarden
