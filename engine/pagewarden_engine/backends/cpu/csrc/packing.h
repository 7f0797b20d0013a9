#pragma once

#include "device.h"

namespace pagewarden {

// Some of a checkpoint's matrix as bytes, a row for each output. Only the values are always there.
struct Weights {
  View<const std::uint8_t> values, scales, steps, min_scales, min_steps;
};

struct Layout {
  NumberType type;
  Coding coding;
  View<const std::int32_t> order;
};

inline Index size_of(NumberType type) {
  if (type == NumberType::float32) return 4;
  return type == NumberType::bfloat16 || type == NumberType::float16 ? 2 : 1;
}

// Makes room in the device's arena for outputs that are like those of `sample`. They start as
// zeros. A gated matrix's bias is the gate's, and then the up's.
PackedMatrix create_matrix(Device& device, const Layout& layout, const Weights& sample,
                           Index outputs, bool gated, View<const float> bias);

// Copies weights in, as the outputs from `first` on. In a gated matrix they are the gate or the up.
void fill(Device& device, const PackedMatrix& matrix, const Weights& weights, Index first,
          bool is_up);

// Rounds each block of inputs to a scale times one of 16 increasing levels, or with none to int8.
void round_weights(Device& device, View<const float> weights, View<const float> levels,
                   View<std::uint8_t> codes, View<float> scales);

}  // namespace pagewarden
