#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace pagewarden {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kArenaMapping = 128 << 20;

}  // namespace

Mapping::Mapping(Index bytes) : length_(bytes + kHugePage) {
  base_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(base_) + -reinterpret_cast<std::uintptr_t>(base_) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
}

Mapping::~Mapping() { munmap(base_, length_); }

void* Arena::allocate(Index bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > left_) {
    const Index size = std::max(bytes, kArenaMapping);
    next_ = mappings_.emplace_back(size).data();
    left_ = size;
  }
  void* start = next_;
  next_ += bytes;
  left_ -= bytes;
  return start;
}

}  // namespace pagewarden
