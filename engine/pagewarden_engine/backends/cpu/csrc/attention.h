#pragma once

#include "device.h"

namespace pagewarden {

// The KV cache, in float16 or int8, as [pages, layers, kv_heads, page_size * slot_size]. Pages come
// first so that the memory in use follows the pages in use.
struct Pool {
  Pool(Index layers, Index pages, Index page_size, Index kv_heads, Index head_dim, bool int8);

  const Index layers, pages, page_size, kv_heads, head_dim;
  const bool int8;
  const Index slot_size;  // of one token and KV head, in Halves
  const Mapping memory;
};

// A step's spans: a private copy, checked against one pool.
struct Spans {
  Spans(const Pool& pool, View<const std::int32_t> starts, View<const std::int32_t> lengths,
        View<const std::int32_t> page_tables);
  Spans(const Spans&) = delete;

  const Pool& pool;
  std::vector<std::int32_t> pages;
  std::vector<Tokens> spans;  // pointing into pages
  Index tokens = 0, longest_context = 0;
};

struct AttentionSpec {
  Index layer, heads, kv_heads, head_dim, window;
  float scale;
  View<const float> cos, sin;
};

// Writes the step's keys and values to the pool, then attends over the pool.
void attend(Device& device, const Spans& step, const AttentionSpec& spec, View<const float> qkv,
            View<float> out);

}  // namespace pagewarden
