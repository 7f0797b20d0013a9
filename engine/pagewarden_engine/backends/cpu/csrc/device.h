#pragma once

#include <mutex>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"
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

// What the processor and the operating system can run, best first.
std::vector<const Kernels*> supported_kernels();

// What a back end's operations share. They run one at a time, holding `mutex`.
struct Device {
  Device(Index thread_count, std::string_view instruction_set);

  const Kernels& kernels;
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
