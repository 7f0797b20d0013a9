#pragma once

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

  const Kernels& kernels;
  const IntegerProducts& integer_products;
  const FloatProducts& bfloat16_products;  // for weights of that type
  ThreadPool threads;
  Arena weights;
  Scratch scratch;
  std::mutex mutex;
};

void add_norm(Device& device, View<float> residual, View<const float> update,
              View<const float> weight, float eps, View<float> out);

// Replaces each leading head of a row with its RMS norm. The gains are [heads, head_dim].
void norm_heads(Device& device, View<const float> gains, float eps, View<float> rows);

}  // namespace pagewarden
