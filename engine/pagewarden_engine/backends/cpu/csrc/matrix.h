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

// With `gelu`, a gated matrix applies GELU's tanh form in place of SiLU.
void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              bool gelu);

// Row i of `out` becomes the scaled weights of output ids[i], so a head serves as an embedding.
void embed(Device& device, const PackedMatrix& matrix, float scale, View<const std::int32_t> ids,
           View<float> out);

}  // namespace pagewarden
