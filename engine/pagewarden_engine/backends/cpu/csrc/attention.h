#pragma once

#include "step.h"

namespace pagewarden {

// model/backend.py describes these. A cap of 0 is none, and the last two arrays may be absent.
struct AttentionSpec {
  Index layer, heads, kv_heads, head_dim, window;
  float scale, score_cap;
  bool stores;
  View<const float> cos, sin, query_scales, sinks;

  Index row_heads() const { return stores ? heads + 2 * kv_heads : heads; }
};

// Writes the step's keys and values to the pool, then attends over the pool.
void attend(Device& device, const Step& step, const AttentionSpec& spec, View<const float> qkv,
            View<float> out);

}  // namespace pagewarden
