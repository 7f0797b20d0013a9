#pragma once

#include "step.h"

namespace pagewarden {

// Copies a factor to the device's arena. Each row of bytes is a strip.
Factor create_factor(Device& device, NumberType type, View<const std::uint8_t> strips,
                     Index outputs);

// It adds up(down(x)) to a product's outputs, from `column` on.
struct Update {
  Index column;
  Factor down, up;

  Index end() const { return column + up.outputs; }
};

// What all the adapters add to one product.
struct Updates {
  void add(Index adapter, const Update& update);

  std::map<Index, std::vector<Update>> by_adapter;
  Index inputs = 0, outputs = 0, highest_rank = 0;
};

// Adds each row's adapter's updates to its row of the product.
void adapt(Device& device, const Updates& updates, const AdaptedRows& rows, View<const float> x,
           View<float> product);

}  // namespace pagewarden
