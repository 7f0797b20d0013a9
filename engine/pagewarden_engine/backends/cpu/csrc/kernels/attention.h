// Paged flash attention. Keys are cut into tiles at fixed positions. A query row's Partial for a
// tile depends only on the row and the keys that it sees, and partials are folded in the order of
// their tiles. So neither the chunk, the batch nor the thread changes a row's bits.
#pragma once

#include "activations.h"
#include "cache.h"

namespace pagewarden {
namespace {

constexpr int kAttentionRows = kAccumulators / kAttentionVectors;
constexpr Index kScoreKeys = kAttentionVectors * kLanes;
constexpr Index kMostRowsUnwidened = 2 * kAttentionRows;
static_assert(kKeyTile % kScoreKeys == 0);

// Tiles of Half lie in the pool and so need prefetching; tiles of float are a fresh copy.
template <class T>
constexpr bool kInPool = sizeof(T) == sizeof(Half);

// Scores kScoreKeys keys from `first`, each as one chain over the head's dimensions.
template <int Rows, class T>
__attribute__((noinline)) void score(const KeyTile<T>& tile, Index first, Index dim,
                                     QueryRow* rows) {
  const T* keys[kAttentionVectors];
  UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
    const Index key = first + v * kLanes;
    keys[v] = tile.groups[key / kKeyGroup] + key % kKeyGroup;
  }
  Vec sums[Rows][kAttentionVectors] = {};
  for (Index d = 0; d < dim; ++d) {
    Vec key[kAttentionVectors];
    UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
      key[v] = load(keys[v] + d * kKeyGroup);
      if (kInPool<T> && v * kLanes % kKeyGroup == 0) {
        prefetch(keys[v], (dim + d) * kKeyGroup * sizeof(T));  // the group's values
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Vec query = broadcast(rows[r].query[d]);
      UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
        sums[r][v] = multiply_add(query, key[v], sums[r][v]);
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
      store(rows[r].scores + first + v * kLanes, sums[r][v]);
    }
  }
}

__attribute__((noinline)) void cap_scores(float cap, QueryRow* rows, Index count) {
  for (QueryRow* row = rows; row < rows + count; ++row) {
    for (Index i = row->hidden / kLanes * kLanes; i < row->visible; i += kLanes) {
      store(row->scores + i, capped(load(row->scores + i), cap));
    }
  }
}

// Turns scores into weights. Scores of keys out of sight may be anything, and are overwritten.
inline void exponentiate(QueryRow& row) {
  const Index begin = row.hidden / kLanes * kLanes, end = divide_up(row.visible, kLanes) * kLanes;
  for (Index i = begin; i < row.hidden; ++i) row.scores[i] = -__builtin_inff();
  for (Index i = row.visible; i < end; ++i) row.scores[i] = -__builtin_inff();
  Vec most = load(row.scores + begin);
  for (Index i = begin + kLanes; i < end; i += kLanes) most = max(most, load(row.scores + i));
  row.tile.max = max_of_lanes(most);
  most = broadcast(row.tile.max);
  Vec sum{};
  for (Index i = begin; i < end; i += kLanes) {
    const Vec weights = power_of_two(load(row.scores + i) - most);
    store(row.scores + i, weights);
    sum += weights;
  }
  row.tile.sum = sum_of_lanes(sum);
}

// Weighs Vectors vectors of the values from dimension `first`, each lane as one chain over the
// keys. Lanes past the head's last dimension hold whatever follows it, and are never output.
// A window starts within few tiles, and the others are faster without its checks.
template <int Rows, int Vectors, bool WindowStarts, class T>
__attribute__((noinline)) void weigh(const KeyTile<T>& tile, const KeyTile<T>& next, Index first,
                                     Index dim, QueryRow* rows) {
  Vec sums[Rows][Vectors] = {};
  const auto add = [&](const T* values, Index key, bool all_rows) __attribute__((always_inline)) {
    Vec value[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v)
      value[v] = load(values + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      // Skipped rather than weighed by zero, which would let a later token's NaN through.
      if (!all_rows && ((WindowStarts && key < rows[r].hidden) || key >= rows[r].visible)) continue;
      const Vec weight = broadcast(rows[r].scores[key]);
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add(weight, value[v], sums[r][v]);
      }
    }
  };
  const auto add_unshared = [&](Index begin, Index end) __attribute__((always_inline)) {
    for (Index key = begin; key < end; ++key) {
      add(tile.groups[key / kKeyGroup] + (kKeyGroup + key % kKeyGroup) * dim + first, key, false);
    }
  };
  // Every row sees the keys from `common` up to `shared`.
  const Index common = WindowStarts ? rows[Rows - 1].hidden : 0;
  const Index shared = WindowStarts ? max(common, rows[0].visible) : rows[0].visible;
  if (WindowStarts) add_unshared(rows[0].hidden, common);
  for (Index g = common / kKeyGroup; g * kKeyGroup < shared; ++g) {
    const T* values = tile.groups[g] + kKeyGroup * dim;
    const Index begin = WindowStarts ? max(common, g * kKeyGroup) : g * kKeyGroup;
    const Index end = min(shared, (g + 1) * kKeyGroup);
    for (Index key = begin, at = first + (begin - g * kKeyGroup) * dim; key < end;
         ++key, at += dim) {
      UNROLLED for (Index line = 0; line < Vectors * kLanes * Index(sizeof(T));
                      line += kCacheLine) {
        if (kInPool<T>) prefetch(next.groups[g], at * sizeof(T) + line);  // the next tile's keys
      }
      add(values + at, key, true);
    }
  }
  add_unshared(shared, rows[Rows - 1].visible);
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      store(rows[r].tile.values + first + v * kLanes, sums[r][v]);
    }
  }
}

// Fills each row's `tile`. Rows are in order of position, and each sees at least one key.
template <class T>
void compute_partials(const AttentionLayer& layer, const KeyTile<T>& tile, const KeyTile<T>& next,
                      QueryRow* rows, Index count) {
  const Index dim = layer.head_dim;
  const Index first_key = rows[0].hidden / kScoreKeys * kScoreKeys;
  for (Index key = first_key; key < rows[count - 1].visible; key += kScoreKeys) {
    for (Index r = 0; r < count; r += kAttentionRows) {
      with_constant<kAttentionRows>(count - r, [&]<int Rows>() {
        if (key < rows[r + Rows - 1].visible) score<Rows>(tile, key, dim, rows + r);
      });
    }
  }
  if (layer.score_cap != 0) cap_scores(layer.score_cap * kLog2E, rows, count);
  for (Index r = 0; r < count; ++r) exponentiate(rows[r]);
  for (Index d = 0; d < dim; d += kAttentionVectors * kLanes) {
    for (Index r = 0; r < count; r += kAttentionRows) {
      with_constant<kAttentionRows>(count - r, [&]<int Rows>() {
        with_constant<kAttentionVectors>(divide_up(dim - d, kLanes), [&]<int Vectors>() {
          if (rows[r + Rows - 1].hidden > 0) {
            weigh<Rows, Vectors, true>(tile, next, d, dim, rows + r);
          } else {
            weigh<Rows, Vectors, false>(tile, next, d, dim, rows + r);
          }
        });
      });
    }
  }
}

inline Index group_size(const AttentionLayer& layer) { return layer.heads / layer.kv_heads; }

// The first tile that the query at a position sees.
inline Index first_tile(const AttentionLayer& layer, Index position) {
  return max(0, position + 1 - layer.window) / kKeyTile;
}

// Scores are in powers of two, so the scale includes log2(e).
void load_queries(const AttentionLayer& layer, const Queries& queries, QueryRow* rows) {
  const Index group = group_size(layer);
  for (Index t = 0; t < queries.tokens.count; ++t) {
    const Index position = queries.tokens.position + t;
    const float scale = layer.scale * (layer.query_scales ? layer.query_scales[position] : 1);
    for (Index h = 0; h < group; ++h) {
      rotate(layer, find_head(layer, queries.tokens.row + t, queries.kv_head * group + h), position,
             scale * kLog2E, rows[t * group + h].query);
    }
  }
}

struct RowRange {
  Index begin, end;
};

// Computes one tile's partials for the rows that see it, and returns those rows.
RowRange visit_tile(const AttentionLayer& layer, const Queries& queries, Index tile,
                    const AttentionScratch& scratch) {
  const Tokens& tokens = queries.tokens;
  const Index group = group_size(layer);
  const Index start = tile * kKeyTile, end = tokens.position + tokens.count;
  const Index first_token = max(0, start - tokens.position);
  const Index end_token = min(tokens.count, start + kKeyTile + layer.window - 1 - tokens.position);
  for (Index t = first_token; t < end_token; ++t) {
    const Index reach = tokens.position + t + 1 - start;
    for (Index h = 0; h < group; ++h) {
      scratch.rows[t * group + h].hidden = max(0, reach - layer.window);
      scratch.rows[t * group + h].visible = min(kKeyTile, reach);
    }
  }
  QueryRow* rows = scratch.rows + first_token * group;
  const Index count = (end_token - first_token) * group;
  if (!layer.int8 && layer.run == kKeyGroup && count <= kMostRowsUnwidened) {
    compute_partials(layer, find_tile(layer, queries, start, end),
                     find_tile(layer, queries, start + kKeyTile, end), rows, count);
  } else {
    const KeyTile<float> widened = widen_tile(layer, queries, start, end, scratch.widened);
    compute_partials(layer, widened, widened, rows, count);
  }
  return {first_token * group, end_token * group};
}

inline void copy(const Partial& from, Index dim, Partial& to) {
  to.max = from.max;
  to.sum = from.sum;
  for (Index d = 0; d < dim; d += kLanes) store(to.values + d, load(from.values + d));
}

// The online softmax: whichever side has the lower maximum shrinks to the other's scale.
inline void fold(const Partial& tile, Index dim, Partial& total) {
  const float most = tile.max > total.max ? tile.max : total.max;
  const Vec old_scale = power_of_two(broadcast(total.max - most));
  const Vec new_scale = power_of_two(broadcast(tile.max - most));
  total.max = most;
  total.sum = total.sum * old_scale[0] + tile.sum * new_scale[0];
  for (Index d = 0; d < dim; d += kLanes) {
    store(total.values + d,
          multiply_add(load(total.values + d), old_scale, load(tile.values + d) * new_scale));
  }
}

void write_row(const AttentionLayer& layer, const Queries& queries, Index row,
               const Partial& total) {
  const Index group = group_size(layer), dim = layer.head_dim;
  const Index token = queries.tokens.row + row / group;
  const Index head = queries.kv_head * group + row % group;
  float* out = layer.out + (token * layer.heads + head) * dim;
  float sum = total.sum;
  if (layer.sinks) sum += power_of_two(broadcast(layer.sinks[head] * kLog2E - total.max))[0];
  const float scale = 1 / sum;
  for (Index d = 0; d < dim; d += kLanes) {
    store_first(out + d, load(total.values + d) * scale, dim - d);
  }
}

void attend(const AttentionLayer& layer, const Queries& queries, const AttentionScratch& scratch) {
  const Index position = queries.tokens.position, count = queries.tokens.count * group_size(layer);
  const Index tiles = divide_up(position + queries.tokens.count, kKeyTile);
  QueryRow* rows = scratch.rows;
  load_queries(layer, queries, rows);
  Index started = 0;  // the rows before this one have seen a tile
  for (Index tile = first_tile(layer, position); tile < tiles; ++tile) {
    const RowRange seeing = visit_tile(layer, queries, tile, scratch);
    for (Index r = seeing.begin; r < seeing.end; ++r) {
      if (r >= started) {
        copy(rows[r].tile, layer.head_dim, rows[r].total);
      } else {
        fold(rows[r].tile, layer.head_dim, rows[r].total);
      }
    }
    started = seeing.end;
  }
  for (Index r = 0; r < count; ++r) write_row(layer, queries, r, rows[r].total);
}

void attend_tile(const AttentionLayer& layer, const Queries& queries, Index tile,
                 const AttentionScratch& scratch, Partial* partials) {
  const Index count = queries.tokens.count * group_size(layer);
  load_queries(layer, queries, scratch.rows);
  partials += (tile - first_tile(layer, queries.tokens.position)) * count;
  const RowRange seeing = visit_tile(layer, queries, tile, scratch);
  for (Index r = seeing.begin; r < seeing.end; ++r) {
    copy(scratch.rows[r].tile, layer.head_dim, partials[r]);
  }
}

void merge_tiles(const AttentionLayer& layer, const Queries& queries, Partial* partials) {
  const Index group = group_size(layer), count = queries.tokens.count * group;
  const Index skipped = first_tile(layer, queries.tokens.position);
  for (Index r = 0; r < count; ++r) {
    const Index position = queries.tokens.position + r / group, first = first_tile(layer, position);
    Partial& total = partials[(first - skipped) * count + r];
    for (Index tile = first + 1; tile <= position / kKeyTile; ++tile) {
      fold(partials[(tile - skipped) * count + r], layer.head_dim, total);
    }
    write_row(layer, queries, r, total);
  }
}

}  // namespace
}  // namespace pagewarden
