#pragma once

#include "device.h"

namespace pagewarden {

// The rows of a step's logits that are wanted. An id whose ceiling is -inf is never chosen.
struct LogitRows {
  View<const float> logits;
  View<const std::int32_t> rows;
  View<const float> ceilings;
};

// Settings are DrawSettings, and checks are RowChecks, one for each row.
void draw(Device& device, const LogitRows& from, View<const double> settings,
          View<std::int32_t> tokens, View<float> checks);

// For each row: its Normalizers, and its likeliest ids in order, padded with -1.
void summarize(Device& device, const LogitRows& from, View<float> normalizers,
               View<std::int32_t> likeliest);

}  // namespace pagewarden
