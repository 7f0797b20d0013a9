#include "pool.h"

namespace pagewarden {
namespace {

Index checked_bytes(const PageLayout& layout, Index pages) {
  require(pages > 0 && layout.page_size > 0 && layout.page_bytes > 0 && layout.tile_bytes > 0 &&
              layout.tables >= 0 && layout.state_pages >= 0,
          "every size of the pool must be positive");
  require(layout.page_bytes < (Index{1} << 56) / pages, "the pool is too large to address");
  require(layout.page_bytes % sizeof(float) == 0 && layout.tile_bytes % sizeof(float) == 0,
          "pages and tiles must be whole floats");
  for (const auto& [layer, place] : layout.keys) {
    require(place.kv_heads > 0 && place.head_dim > 0, "every size of the pool must be positive");
    require(place.head_dim % 2 == 0 && place.head_dim <= kMaxHeadDim,
            "head_dim must be even and at most 512");
    require(place.table >= 0 && place.table < layout.tables && place.offset >= 0 &&
                place.offset % sizeof(Half) == 0,
            "a layer's keys must start in a page of one of the tables");
    const Index room = (layout.page_bytes - place.offset) / layout.page_size / place.kv_heads;
    require(layout.slot_size(place.head_dim) * Index{sizeof(Half)} <= room,
            "a layer's keys must fit in a page");
  }
  // The last value is read as part of a whole vector.
  return pages * layout.page_bytes + kMaxLanes * sizeof(Half);
}

}  // namespace

Pool::Pool(const PageLayout& layout, Index pages)
    : PageLayout(layout), pages(pages), memory(checked_bytes(layout, pages)) {}

}  // namespace pagewarden
