#pragma once

#include "step.h"

namespace pagewarden {

// model/backend.py describes these, but here the convolution is [taps, channels].
struct DeltaSpec {
  Index layer;
  DeltaRule rule;
  View<const float> convolution, rates, step_biases, gain;
  float eps;
};

// Takes each span's state through its tokens.
void recur(Device& device, const Step& step, const DeltaSpec& spec, View<const float> rows,
           View<float> out);

}  // namespace pagewarden
