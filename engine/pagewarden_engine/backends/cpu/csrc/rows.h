// Operations that treat each row by itself, with no matrix.
#pragma once

#include "device.h"

namespace pagewarden {

void add_norm(Device& device, View<float> residual, View<const float> update,
              View<const float> weight, float eps, View<float> out);

// Replaces each leading head of a row with its RMS norm. The gains are [heads, head_dim].
void norm_heads(Device& device, View<const float> gains, float eps, View<float> rows);

// rows = (rows + update) * scale
void add(Device& device, View<float> rows, View<const float> update, float scale);

// Replaces the values with their gated ones. One column of gates serves a whole row.
void gate(Device& device, View<const float> gates, Activation activation, View<float> values);

// rows = cap * tanh(rows / cap)
void soft_cap(Device& device, float cap, View<float> rows);

// Copies as many columns as `out` has, from `first` on.
void copy_columns(Device& device, View<const float> rows, Index first, View<float> out);

}  // namespace pagewarden
