// The functions that are built on the logistic one.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

// x * sigmoid(slope * u)
inline Vec times_sigmoid(Vec x, Vec u, float slope = 1) {
  return x / (1.0f + power_of_two(u * (-slope * kLog2E)));
}

// checkpoint/design.py defines each.
inline Vec activate(Activation activation, Vec gate, Vec value) {
  switch (activation) {
    case Activation::gelu:
      // x (1 + tanh(u)) / 2 is x sigmoid(2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
      return times_sigmoid(gate, gate + 0.044715f * gate * gate * gate, 1.59576912f) * value;
    case Activation::sigmoid:
      return times_sigmoid(value, gate);
    case Activation::clamped_silu:
      gate = min(broadcast(7), gate);
      value = min(broadcast(7), max(broadcast(-7), value));
      return times_sigmoid(gate, gate, 1.702f) * (value + 1.0f);
    default:
      return times_sigmoid(gate, gate) * value;
  }
}

// cap * tanh(x / cap)
inline Vec capped(Vec x, float cap) { return times_sigmoid(broadcast(2 * cap), x, 2 / cap) - cap; }

}  // namespace
}  // namespace pagewarden
