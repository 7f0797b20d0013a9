// Arithmetic along one row.
#pragma once

#include "activations.h"

namespace pagewarden {
namespace {

void add_norm(float* residual, const float* update, const float* weight, float eps, Index width,
              float* out) {
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    Vec x = load_first(residual + i, width - i);
    if (update) {
      x += load_first(update + i, width - i);
      store_first(residual + i, x, width - i);
    }
    squares = multiply_add(x, x, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + eps);
  for (Index i = 0; i < width; i += kLanes) {
    const Index left = width - i;
    store_first(out + i, load_first(residual + i, left) * scale * load_first(weight + i, left),
                left);
  }
}

// values = (values + update * update_scale) * scale
void add(float* values, float scale, const float* update, float update_scale, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    const Vec sum = load_first(values + i, left) + load_first(update + i, left) * update_scale;
    store_first(values + i, sum * scale, left);
  }
}

void gate(const float* gates, bool one_gate, Activation activation, float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    const Vec each = one_gate ? broadcast(*gates) : load_first(gates + i, left);
    store_first(values + i, activate(activation, each, load_first(values + i, left)), left);
  }
}

void soft_cap(float cap, float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    store_first(values + i, capped(load_first(values + i, count - i), cap), count - i);
  }
}

}  // namespace
}  // namespace pagewarden
