#pragma once

#include <map>

#include "device.h"

namespace pagewarden {

// Where a layer's keys and values are: [kv_heads, page_size * slot_size] in each page of a table.
struct KeysPlace {
  Index table, offset;  // in bytes
  Index kv_heads, head_dim;
};

// What a page may hold, as protocol/cache_layout.py has worked it out.
struct PageLayout {
  Index page_size, page_bytes;
  bool int8;  // or else keys and values are float16
  Index tables;
  std::map<Index, KeysPlace> keys;  // by layer
  Index state_pages, tile_bytes;
  std::map<Index, Index> first_tiles;  // by layer

  // Of one token and KV head, in Halves.
  Index slot_size(Index head_dim) const { return int8 ? head_dim + 2 : 2 * head_dim; }
};

// One run of pages, so that the memory in use follows the pages in use.
struct Pool : PageLayout {
  Pool(const PageLayout& layout, Index pages);

  const Index pages;
  const Mapping memory;
};

}  // namespace pagewarden
