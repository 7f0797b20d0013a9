// Rounds weights as they load, in blocks that share a bfloat16 scale.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr int kLevels = 16;

// The nearest of the levels, which increase, and its index.
inline Vec nearest(Vec x, const float* levels, Ints& index) {
  Vec level = broadcast(levels[0]);
  index = Ints{};
  UNROLLED for (int i = 1; i < kLevels; ++i) {
    const auto is_past = x > (levels[i - 1] + levels[i]) / 2;
    level = is_past ? broadcast(levels[i]) : level;
    index -= is_past;
  }
  return level;
}

// Tries scales that put the peak near either end of the levels. Each is then fitted to the levels
// that it chose, and the one with the least squared error wins.
float best_scale(const float* block, float peak, const float* levels) {
  float best = peak, best_gain = 0;
  constexpr float kReaches[] = {-132, -124, -115, -107, 107, 115, 124, 132};
  for (const float reach : kReaches) {
    Vec products{}, squares{};
    for (Index i = 0; i < kBlock; i += kLanes) {
      Ints index;
      const Vec x = load(block + i) / peak, level = nearest(x * reach, levels, index);
      products = multiply_add(x, level, products);
      squares = multiply_add(level, level, squares);
    }
    const float product = sum_of_lanes(products), scale = product / sum_of_lanes(squares);
    if (scale * product > best_gain || best_gain == 0) {
      best = scale * peak;
      best_gain = scale * product;
    }
  }
  return best;
}

void round_weights(const float* weights, Index count, const float* levels, std::uint8_t* codes,
                   float* scales) {
  for (Index start = 0; start < count; start += kBlock) {
    const Index size = min(kBlock, count - start);
    float block[kBlock] = {};
    __builtin_memcpy(block, weights + start, size * sizeof(float));
    const float peak = peak_of(block, kBlock);
    // bfloat16 may round a scale down by 1 part in 257, which leaves the peak below 127.5.
    const float scale = round_to_bfloat16(levels ? best_scale(block, peak, levels) : peak / 127);
    *scales++ = scale;

    std::int8_t found[kBlock];
    for (Index i = 0; i < kBlock; i += kLanes) {
      Vec x = load(block + i) / scale;
      if (Ints index; levels) {
        nearest(x, levels, index);
        x = __builtin_convertvector(index, Vec);
      }
      store_levels(found + i, x);
    }
    for (Index i = 0; i < size; ++i) codes[start + i] = found[i] + (levels ? 0 : 128);
  }
}

}  // namespace
}  // namespace pagewarden
