#pragma once

#include <cstddef>
#include <deque>
#include <memory>

#include "kernels/kernels.h"

namespace pagewarden {

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// Zeroed memory that the system commits when it is first touched, in huge pages where it can.
class Mapping {
 public:
  explicit Mapping(Index bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }

 private:
  void* base_;
  Index length_;
  std::byte* data_;
};

// Lays weights end to end, so that they share huge pages. Nothing is freed before the arena is.
class Arena {
 public:
  void* allocate(Index bytes);  // zeroed, and aligned to a cache line

 private:
  std::deque<Mapping> mappings_;
  std::byte* next_ = nullptr;
  Index left_ = 0;
};

// Working memory that grows to the largest size asked for. Its contents do not outlive a call.
class Scratch {
 public:
  template <class T>
  T* reserve(Index count) {
    const Index lines = divide_up(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  Index capacity_ = 0;
};

}  // namespace pagewarden
