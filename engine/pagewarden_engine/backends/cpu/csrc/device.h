#pragma once

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "instruction_sets.h"
#include "memory.h"
#include "thread_pool.h"

namespace pagewarden {

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// A contiguous array that somebody else owns. A vector is one row; an absent one has no data.
template <class T>
struct View {
  T* data = nullptr;
  Index rows = 0, columns = 0;

  T* row(Index i) const { return data + i * columns; }
  bool has_shape(Index r, Index c) const { return rows == r && columns == c; }
};

// What a back end's operations share. They run one at a time, holding `mutex`.
struct Device {
  Device(Index thread_count, const InstructionSet& set, bool bfloat16_rows);

  // A copy among the weights, or null for an absent array.
  template <class T>
  const T* keep(View<const T> array) {
    if (!array.data) return nullptr;
    T* copy = static_cast<T*>(weights.allocate(array.rows * array.columns * sizeof(T)));
    std::copy(array.data, array.row(array.rows), copy);
    return copy;
  }

  const Kernels& kernels;
  const IntegerProducts& integer_products;
  const FloatProducts& bfloat16_products;  // for weights of that type
  ThreadPool threads;
  Arena weights;
  Scratch scratch;
  Scratch intermediates;  // for an operation that calls others
  std::mutex mutex;
};

}  // namespace pagewarden
