#pragma once

#include "device.h"

namespace pagewarden {

// For each row of a router's logits: its likeliest experts, and their shares of the softmax. A tie
// goes to the lower id. Renormalized, the shares are of the softmax over the picks alone.
void route(Device& device, View<const float> logits, bool renormalized, View<std::int32_t> picks,
           View<float> shares);

}  // namespace pagewarden
