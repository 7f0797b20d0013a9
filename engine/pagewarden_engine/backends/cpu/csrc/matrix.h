#pragma once

#include "device.h"

namespace pagewarden {

// A checkpoint's matrix, [outputs, inputs].
struct Weights {
  WeightType type;
  const void* data;
  Index outputs, inputs;
  View<const std::int16_t> scales;  // int8 only: bfloat16 bits, [outputs, scale groups]
};

// Copies weights into the device's arena. With `up`, the matrix computes silu(weights) * up.
PackedMatrix pack(Device& device, const Weights& weights, const Weights* up,
                  View<const float> bias);

void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out);

// Row i of `out` becomes the weights of output ids[i], so that a head serves as an embedding.
void embed(Device& device, const PackedMatrix& matrix, View<const std::int32_t> ids,
           View<float> out);

}  // namespace pagewarden
