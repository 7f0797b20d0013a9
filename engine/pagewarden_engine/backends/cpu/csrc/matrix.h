#pragma once

#include <span>

#include "device.h"

namespace pagewarden {

// Writes to `out` from `column` on. With an activation, a matrix that has no up gates what is
// there.
void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              Index column, Activation activation);

// A matrix times one or more rows, which may lie anywhere.
struct Multiplication {
  const PackedMatrix* matrix;
  const float* const* x;
  Index rows;
  float* out;
  Index out_stride;
  Activation activation;
};

// Shares them all between the threads at once. It checks nothing.
void multiply_all(Device& device, std::span<const Multiplication> all);

// Row i of `out` becomes the scaled weights of output ids[i], so a head serves as an embedding.
void embed(Device& device, const PackedMatrix& matrix, float scale, View<const std::int32_t> ids,
           View<float> out);

}  // namespace pagewarden
