#pragma once

#include <optional>

#include "device.h"

namespace pagewarden {

struct Expert {
  PackedMatrix gate;
  std::optional<PackedMatrix> up;  // unless the gate's matrix holds it
  PackedMatrix down;
};

struct Mixture {
  PackedMatrix router;
  std::vector<float> scales;  // of each expert's share, or none
  std::vector<Expert> experts;
  Index per_token;
  bool renormalized;  // then the shares are of the softmax over a row's picks alone
  Activation activation;
};

void check_mixture(const Mixture& mixture);

// Sets each row of `out` to the sum of its experts' outputs for x, each times its share. The router
// reads `routed`, and a tie goes to the lower id.
void mix(Device& device, const Mixture& mixture, View<const float> x, View<const float> routed,
         View<float> out);

}  // namespace pagewarden
