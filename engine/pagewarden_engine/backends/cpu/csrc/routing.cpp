#include "routing.h"

#include <algorithm>
#include <cmath>

namespace pagewarden {

void route(Device& device, View<const float> logits, bool renormalized, View<std::int32_t> picks,
           View<float> shares) {
  const Index experts = logits.columns, count = picks.columns;
  require(count > 0 && count <= experts, "a row must pick at least one expert, and at most all");
  require(picks.rows == logits.rows && shares.has_shape(picks.rows, count),
          "picks and shares must both be [rows, experts a row]");
  device.threads.run(logits.rows, [&](Index row, int) {
    const float* scores = logits.row(row);
    std::int32_t* picked = picks.row(row);
    // An insertion sort, which keeps every id in range even if the logits are NaN.
    for (Index expert = 0; expert < experts; ++expert) {
      Index place = std::min(expert, count);
      for (; place > 0 && scores[expert] > scores[picked[place - 1]]; --place) {
        if (place < count) picked[place] = picked[place - 1];
      }
      if (place < count) picked[place] = expert;
    }
    const auto weight = [&](Index expert) { return std::exp(scores[expert] - scores[picked[0]]); };
    float sum = 0;
    for (Index i = 0; i < (renormalized ? count : experts); ++i) {
      sum += weight(renormalized ? picked[i] : i);
    }
    for (Index i = 0; i < count; ++i) shares.row(row)[i] = weight(picked[i]) / sum;
  });
}

}  // namespace pagewarden
