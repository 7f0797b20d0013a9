#pragma once

#include "device.h"

namespace pagewarden {

// Writes to `out` from `column` on. With an activation, a matrix that has no up gates what is
// there.
void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              Index column, Activation activation);

// Row i of `out` becomes the scaled weights of output ids[i], so a head serves as an embedding.
void embed(Device& device, const PackedMatrix& matrix, float scale, View<const std::int32_t> ids,
           View<float> out);

}  // namespace pagewarden
