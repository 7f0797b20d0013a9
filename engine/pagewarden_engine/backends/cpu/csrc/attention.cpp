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

Index pool_bytes(const Pool& pool) {
  Index bytes = sizeof(Half);
  require(pool.head_dim > 0, "every size of the pool must be positive");
  for (const Index size :
       {pool.layers, pool.pages, pool.page_size, pool.kv_heads, pool.slot_size}) {
    require(size > 0, "every size of the pool must be positive");
    require(!__builtin_mul_overflow(bytes, size, &bytes) && bytes < Index{1} << 56,
            "the pool is too large to address");
  }
  require(pool.head_dim % 2 == 0 && pool.head_dim <= kMaxHeadDim,
          "head_dim must be even and at most 256");
  return bytes + kMaxLanes * sizeof(Half);  // the last value is read as part of a whole vector
}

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

// Whether a span carries on from `before`, over the same pages.
bool continues(const Tokens& before, const Tokens& span, Index page_size) {
  return before.position + before.count == span.position &&
         std::equal(span.pages, span.pages + divide_up(span.position, page_size), before.pages);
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
Plan plan_tasks(const Spans& step, Index kv_heads, Index group, Index window, Index threads) {
  const std::vector<Tokens> pieces = cut(step.spans, std::max<Index>(1, kQueryRowsPerTask / group));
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

void check(const Spans& step, const AttentionSpec& spec, View<const float> qkv, View<float> out) {
  const Pool& pool = step.pool;
  require(spec.layer >= 0 && spec.layer < pool.layers, "the layer is outside the pool");
  require(spec.kv_heads == pool.kv_heads && spec.head_dim == pool.head_dim,
          "kv_heads and head_dim must be the pool's");
  require(spec.heads > 0 && spec.heads <= INT32_MAX && spec.heads % spec.kv_heads == 0,
          "heads must be a positive multiple of kv_heads");
  require(spec.window > 0 && spec.window <= INT32_MAX, "the window must be from 1 to 2^31 - 1");
  require(
      spec.cos.columns == spec.head_dim / 2 && spec.sin.has_shape(spec.cos.rows, spec.cos.columns),
      "cos and sin must both be [positions, head_dim / 2]");
  require(step.longest_context <= spec.cos.rows, "a position is past the end of the rotary table");
  require(qkv.has_shape(step.tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim),
          "qkv must be [tokens, (heads + 2 * kv_heads) * head_dim]");
  require(out.has_shape(step.tokens, spec.heads * spec.head_dim),
          "the output must be [tokens, heads * head_dim]");
}

}  // namespace

Pool::Pool(Index layers, Index pages, Index page_size, Index kv_heads, Index head_dim, bool int8)
    : layers(layers),
      pages(pages),
      page_size(page_size),
      kv_heads(kv_heads),
      head_dim(head_dim),
      int8(int8),
      slot_size(int8 ? head_dim + 2 : 2 * head_dim),
      memory(pool_bytes(*this)) {}

Spans::Spans(const Pool& pool, View<const std::int32_t> starts, View<const std::int32_t> lengths,
             View<const std::int32_t> page_tables)
    : pool(pool), pages(page_tables.data, page_tables.row(page_tables.rows)) {
  require(lengths.columns == starts.columns && page_tables.rows == starts.columns,
          "starts, lengths and page_tables must each have one entry a span");
  for (const Index page : pages) {
    require(page >= 0 && page < pool.pages, "a page id is outside the pool");
  }
  for (Index i = 0; i < starts.columns; ++i) {
    const Index start = starts.data[i], length = lengths.data[i];
    require(start >= 0 && length >= 1, "a span must start at 0 or later and hold a token");
    require(divide_up(start + length, pool.page_size) <= page_tables.columns,
            "a span runs past the end of its page table");
    Tokens span{pages.data() + i * page_tables.columns, tokens, start, length};
    // Drafted tokens arrive as a span each. Joined, they share one read of the keys.
    if (!spans.empty() && continues(spans.back(), span, pool.page_size)) {
      const Tokens& before = spans.back();
      span = {span.pages, before.row, before.position, before.count + length};
      spans.pop_back();
    }
    spans.push_back(span);
    tokens += length;
    longest_context = std::max(longest_context, start + length);
  }
}

void attend(Device& device, const Spans& step, const AttentionSpec& spec, View<const float> qkv,
            View<float> out) {
  check(step, spec, qkv, out);
  const Kernels& kernels = device.kernels;
  const Pool& pool = step.pool;
  const Index threads = device.threads.size();
  const Index layer_stride = pool.kv_heads * pool.page_size * pool.slot_size;
  const AttentionLayer layer{
      .heads = spec.heads,
      .kv_heads = spec.kv_heads,
      .head_dim = spec.head_dim,
      .window = spec.window,
      .scale = spec.scale,
      .cos = spec.cos.data,
      .sin = spec.sin.data,
      .qkv = qkv.data,
      .out = out.data,
      .pool = reinterpret_cast<Half*>(pool.memory.data()) + spec.layer * layer_stride,
      .page_stride = pool.layers * layer_stride,
      .page_size = pool.page_size,
      .run = std::gcd(pool.page_size, kKeyGroup),
      .slot_size = pool.slot_size,
      .int8 = pool.int8};

  const std::vector<Tokens> writes = cut(step.spans, kTokensPerWrite);
  device.threads.run(writes.size(), [&](Index i, int) { kernels.write_cache(layer, writes[i]); });

  const Plan plan =
      plan_tasks(step, spec.kv_heads, spec.heads / spec.kv_heads, spec.window, threads);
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
