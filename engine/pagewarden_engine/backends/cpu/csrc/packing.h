#pragma once

#include "device.h"

namespace pagewarden {

// A checkpoint's matrix as bytes, with a row for each output. Only the values are always there.
struct Weights {
  View<const std::uint8_t> values, scales, steps, min_scales, min_steps;
};

// What a gate and its up share.
struct Layout {
  NumberType type;
  Coding coding;  // `largest` is worked out
  View<const std::int32_t> order;
};

// Copies weights into the device's arena. With `up`, the weights are its gate.
PackedMatrix pack(Device& device, const Layout& layout, const Weights& weights, const Weights* up,
                  View<const float> bias);

// Rounds each block of inputs to a scale times one of 16 increasing levels, or with none to int8.
void round_weights(Device& device, View<const float> weights, View<const float> levels,
                   View<std::uint8_t> codes, View<float> scales);

}  // namespace pagewarden
