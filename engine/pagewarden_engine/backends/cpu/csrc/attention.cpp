#include "attention.h"

#include <algorithm>
#include <numeric>

namespace pagewarden {
namespace {

constexpr Index kTokensPerWrite = 16;
constexpr Index kQueryRowsPerTask = 96;
constexpr Index kMostTokensToSplit = 16;  // a longer piece is one of a prompt's many
constexpr Index kTasksPerThread = 4;      // enough for the threads to finish together
constexpr Index kMostPartials = (64 << 20) / sizeof(Partial);  // scratch is never given back

std::vector<Tokens> cut(const std::vector<Tokens>& spans, Index most) {
  std::vector<Tokens> pieces;
  for (const Tokens& span : spans) {
    for (Index t = 0; t < span.count; t += most) {
      pieces.push_back(
          {span.pages, span.row + t, span.position + t, std::min(most, span.count - t)});
    }
  }
  return pieces;
}

struct Task {
  static constexpr Index kAllTiles = -1;
  Queries queries;
  Index tile = kAllTiles;
  Index first_partial = 0;
};

struct Plan {
  std::vector<Task> tasks, merges;
  Index most_rows = 0, partials = 0;
};

// A few queries that hold much of the step's work, such as one long decode, get a task for each
// key tile. Tasks of one KV head are neighbours, so a thread finds shared pages in its cache.
Plan plan_tasks(const std::vector<Tokens>& spans, Index kv_heads, Index group, Index window,
                Index threads) {
  const std::vector<Tokens> pieces = cut(spans, std::max<Index>(1, kQueryRowsPerTask / group));
  const auto first_key = [&](const Tokens& tokens) {
    return std::max<Index>(0, tokens.position + 1 - window);
  };
  const auto cost = [&](const Tokens& tokens) {
    return tokens.count * (tokens.position + tokens.count - first_key(tokens));
  };
  Index total_cost = 0;
  for (const Tokens& tokens : pieces) total_cost += kv_heads * cost(tokens);

  Plan plan;
  for (Index head = 0; head < kv_heads; ++head) {
    for (const Tokens& tokens : pieces) {
      const Queries queries{tokens, head};
      const Index rows = tokens.count * group;
      const Index first_tile = first_key(tokens) / kKeyTile;
      const Index tiles = divide_up(tokens.position + tokens.count, kKeyTile) - first_tile;
      plan.most_rows = std::max(plan.most_rows, rows);
      if (threads == 1 || tiles == 1 || tokens.count > kMostTokensToSplit ||
          plan.partials + tiles * rows > kMostPartials ||
          cost(tokens) * kTasksPerThread * threads <= total_cost) {
        plan.tasks.push_back({queries});
        continue;
      }
      for (Index tile = 0; tile < tiles; ++tile)
        plan.tasks.push_back({queries, first_tile + tile, plan.partials});
      plan.merges.push_back({queries, Task::kAllTiles, plan.partials});
      plan.partials += tiles * rows;
    }
  }
  return plan;
}

void check(const Step& step, const AttentionSpec& spec, View<const float> qkv, View<float> out) {
  const auto place = step.pool.keys.find(spec.layer);
  require(place != step.pool.keys.end(), "the pool has no keys for the layer");
  require(spec.kv_heads == place->second.kv_heads && spec.head_dim == place->second.head_dim,
          "kv_heads and head_dim must be the pool's");
  require(spec.heads > 0 && spec.heads <= INT32_MAX && spec.heads % spec.kv_heads == 0,
          "heads must be a positive multiple of kv_heads");
  require(spec.window > 0 && spec.window <= INT32_MAX, "the window must be from 1 to 2^31 - 1");
  require(
      spec.cos.columns <= spec.head_dim / 2 && spec.sin.has_shape(spec.cos.rows, spec.cos.columns),
      "cos and sin must both be [positions, pairs], with at most head_dim / 2 pairs");
  require(!spec.query_scales.data || spec.query_scales.columns == spec.cos.rows,
          "there must be a query scale for each position");
  require(!spec.sinks.data || spec.sinks.columns == spec.heads, "each head must have a sink");
  require(step.longest_context <= spec.cos.rows, "a position is past the end of the rotary table");
  require(qkv.has_shape(step.tokens, spec.row_heads() * spec.head_dim),
          "qkv must be [tokens, (heads + 2 * kv_heads) * head_dim], less what is not stored");
  require(out.has_shape(step.tokens, spec.heads * spec.head_dim),
          "the output must be [tokens, heads * head_dim]");
}

}  // namespace

void attend(Device& device, const Step& step, const AttentionSpec& spec, View<const float> qkv,
            View<float> out) {
  check(step, spec, qkv, out);
  const Kernels& kernels = device.kernels;
  const Pool& pool = step.pool;
  const KeysPlace& place = pool.keys.at(spec.layer);
  const std::vector<Tokens>& spans = step.tables[place.table];
  const Index threads = device.threads.size();
  const AttentionLayer layer{.heads = spec.heads,
                             .kv_heads = spec.kv_heads,
                             .head_dim = spec.head_dim,
                             .window = spec.window,
                             .scale = spec.scale,
                             .score_cap = spec.score_cap,
                             .sinks = spec.sinks.data,
                             .pairs = spec.cos.columns,
                             .cos = spec.cos.data,
                             .sin = spec.sin.data,
                             .query_scales = spec.query_scales.data,
                             .row_heads = spec.row_heads(),
                             .qkv = qkv.data,
                             .out = out.data,
                             .pool = reinterpret_cast<Half*>(pool.memory.data() + place.offset),
                             .page_stride = pool.page_bytes / Index{sizeof(Half)},
                             .page_size = pool.page_size,
                             .run = std::gcd(pool.page_size, kKeyGroup),
                             .slot_size = pool.slot_size(spec.head_dim),
                             .int8 = pool.int8};

  if (spec.stores) {
    const std::vector<Tokens> writes = cut(spans, kTokensPerWrite);
    device.threads.run(writes.size(), [&](Index i, int) { kernels.write_cache(layer, writes[i]); });
  }

  const Plan plan =
      plan_tasks(spans, spec.kv_heads, spec.heads / spec.kv_heads, spec.window, threads);
  constexpr Index kWidenedBytes = 2 * kKeyTile * kMaxHeadDim * sizeof(float);
  const Index thread_bytes = kWidenedBytes + plan.most_rows * sizeof(QueryRow);
  std::byte* memory =
      device.scratch.reserve<std::byte>(threads * thread_bytes + plan.partials * sizeof(Partial));
  auto* partials = reinterpret_cast<Partial*>(memory + threads * thread_bytes);

  device.threads.run(plan.tasks.size(), [&](Index i, int thread) {
    const Task& task = plan.tasks[i];
    std::byte* own = memory + thread * thread_bytes;
    const AttentionScratch scratch{reinterpret_cast<float*>(own),
                                   reinterpret_cast<QueryRow*>(own + kWidenedBytes)};
    if (task.tile == Task::kAllTiles) {
      kernels.attend(layer, task.queries, scratch);
    } else {
      kernels.attend_tile(layer, task.queries, task.tile, scratch, partials + task.first_partial);
    }
  });
  device.threads.run(plan.merges.size(), [&](Index i, int) {
    kernels.merge_tiles(layer, plan.merges[i].queries, partials + plan.merges[i].first_partial);
  });
}

}  // namespace pagewarden
