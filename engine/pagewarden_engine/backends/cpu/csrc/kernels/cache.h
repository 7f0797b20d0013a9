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
         (kv_head * layer.page_size + slot) * layer.slot_size;
}

inline const float* find_head(const AttentionLayer& layer, Index row, Index head) {
  return layer.qkv + (row * layer.row_heads + head) * layer.head_dim;
}

// Turns a head by an orthogonal matrix, which is its own inverse: Hadamard's, over as long
// stretches as divide it. A few dimensions of a key are far larger than the rest, and would set the
// scale for all of them. Queries are turned too, so the scores stay the same.
void spread(float* head, Index dim) {
  const Index stretch = dim & -dim;
  const float scale = 1 / __builtin_sqrtf(stretch);
  if (stretch < kLanes) return;
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for (Index d = 0; d < dim; d += kLanes) {
    Vec x = load(head + d) * scale;
    UNROLLED for (int gap = 1; gap < kLanes; gap *= 2) {
      Vec other;
      UNROLLED for (int i = 0; i < kLanes; ++i)
        other[i] = x[i ^ gap];
      x = other + ((lanes & gap) != 0 ? -x : x);
    }
    store(head + d, x);
  }
  for (Index gap = kLanes; gap < stretch; gap *= 2) {
    for (Index d = 0; d < dim; d += kLanes) {
      if (d & gap) continue;
      const Vec a = load(head + d), b = load(head + d + gap);
      store(head + d, a + b);
      store(head + d + gap, a - b);
    }
  }
}

void rotate(const AttentionLayer& layer, const float* head, Index position, float scale,
            float* out) {
  const Index pairs = layer.pairs;
  for (Index i = 0; i < pairs; i += kLanes) {
    const Index left = pairs - i;
    const Vec cos = load_first(layer.cos + position * pairs + i, left);
    const Vec sin = load_first(layer.sin + position * pairs + i, left);
    const Vec a = load_first(head + i, left), b = load_first(head + pairs + i, left);
    store_first(out + i, (a * cos - b * sin) * scale, left);
    store_first(out + pairs + i, (b * cos + a * sin) * scale, left);
  }
  for (Index i = 2 * pairs; i < layer.head_dim; ++i) out[i] = head[i] * scale;
  if (layer.int8) spread(out, layer.head_dim);
}

// Saturates, and keeps NaN. Writes whole vectors.
void narrow(const float* from, Index count, Half* to) {
  const Vec largest = broadcast(65504);
  for (Index i = 0; i < count; i += kLanes) {
    store(to + i, min(largest, max(-largest, load_first(from + i, count - i))));
  }
}

// Returns the bits of the levels' bfloat16 scale. Writes whole vectors.
Half narrow(const float* from, Index count, std::int8_t* to) {
  const float scale = round_to_bfloat16(peak_of(from, count) / 127);
  for (Index i = 0; i < count; i += kLanes) {
    store_levels(to + i, load_first(from + i, count - i) / scale);
  }
  return __builtin_bit_cast(std::uint32_t, scale) >> 16;
}

template <class T>
void write_slot(const AttentionLayer& layer, const float* key, const float* value, Half* run,
                Index slot) {
  const Index dim = layer.head_dim;
  T narrowed[2][kMaxHeadDim], *elements = reinterpret_cast<T*>(run);
  if constexpr (sizeof(T) == 1) {
    run[layer.run * dim + slot] = narrow(key, dim, narrowed[0]);
    run[layer.run * (dim + 1) + slot] = narrow(value, dim, narrowed[1]);
  } else {
    narrow(key, dim, narrowed[0]);
    narrow(value, dim, narrowed[1]);
  }
  for (Index d = 0; d < dim; ++d) elements[d * layer.run + slot] = narrowed[0][d];
  __builtin_memcpy(elements + (layer.run + slot) * dim, narrowed[1], dim * sizeof(T));
}

void write_cache(const AttentionLayer& layer, const Tokens& tokens) {
  float key[kMaxHeadDim];
  for (Index head = 0; head < layer.kv_heads; ++head) {
    for (Index t = 0; t < tokens.count; ++t) {
      const Index row = tokens.row + t, position = tokens.position + t;
      const float* value = find_head(layer, row, layer.heads + layer.kv_heads + head);
      Half* run = find_run(layer, tokens.pages, head, position);
      rotate(layer, find_head(layer, row, layer.heads + head), position, 1, key);
      if (layer.int8) {
        write_slot<std::int8_t>(layer, key, value, run, position % layer.run);
      } else {
        write_slot<Half>(layer, key, value, run, position % layer.run);
      }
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
template <class T>
void gather_group(const AttentionLayer& layer, const Queries& queries, Index start, Index end,
                  Half* group) {
  const Index dim = layer.head_dim;
  __builtin_memset(group, 0, kKeyGroup * layer.slot_size * sizeof(Half));
  for (Index slot = 0; slot < min(kKeyGroup, end - start); slot += layer.run) {
    const Half* run = find_run(layer, queries.tokens.pages, queries.kv_head, start + slot);
    const T* from = reinterpret_cast<const T*>(run);
    T* to = reinterpret_cast<T*>(group);
    for (Index i = 0; i < layer.run; ++i) {
      for (Index d = 0; d < dim; ++d) to[d * kKeyGroup + slot + i] = from[d * layer.run + i];
      for (Index d = dim; layer.int8 && d < dim + 2; ++d) {
        group[d * kKeyGroup + slot + i] = run[d * layer.run + i];  // the scales
      }
    }
    __builtin_memcpy(to + (kKeyGroup + slot) * dim, from + layer.run * dim,
                     layer.run * dim * sizeof(T));
  }
}

// May write up to a vector past the group's end. `next` is a group to prefetch.
void widen_int8_group(const Half* group, const Half* next, Index dim, float* widened) {
  const auto* levels = reinterpret_cast<const std::int8_t*>(group);
  const Half* scales = group + kKeyGroup * dim;
  for (Index slot = 0; slot < kKeyGroup; slot += kLanes) {
    const Vec scale = load_bfloat16(scales + slot);
    for (Index at = slot; at < kKeyGroup * dim; at += kKeyGroup) {
      if (at % (kCacheLine / 2) == 0) prefetch(next, 2 * at);
      store(widened + at, load(levels + at) * scale);
    }
  }
  prefetch(next, 2 * kKeyGroup * dim);
  for (Index slot = kKeyGroup; slot < 2 * kKeyGroup; ++slot) {
    const float scale = __builtin_bit_cast(float, std::uint32_t{scales[slot]} << 16);
    for (Index at = slot * dim; at < (slot + 1) * dim; at += kLanes) {
      store(widened + at, load(levels + at) * scale);
    }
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
    } else if (layer.int8) {
      gather_group<std::int8_t>(layer, queries, start, end, gathered);
    } else {
      gather_group<Half>(layer, queries, start, end, gathered);
    }
    if (layer.int8) {
      const Index ahead = min(start + kKeyTile, end - 1);
      widen_int8_group(group, find_run(layer, queries.tokens.pages, queries.kv_head, ahead),
                       layer.head_dim, widened + g * size);
    } else {
      for (Index i = 0; i < size; i += kLanes) store(widened + g * size + i, load(group + i));
    }
    tile.groups[g] = widened + g * size;
  }
  return tile;
}

}  // namespace
}  // namespace pagewarden
