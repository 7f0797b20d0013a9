// Draws one token from one row of scores. Every sum runs in a fixed order over that row alone.
#pragma once

#include "vector.h"

namespace pagewarden {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kNegligible = -60;  // as in sampling/chooser.py
constexpr int kChains = 4;          // independent sums, which hide an addition's latency
static_assert(kDrawTile % (kChains * kLanes) == 0);

// Sums f(vector) over whole tiles.
template <class F>
inline float sum_over(const float* values, Index count, const F& f) {
  Vec sums[kChains] = {};
  for (Index i = 0; i < count; i += kChains * kLanes) {
    UNROLLED for (int c = 0; c < kChains; ++c)
      sums[c] += f(load(values + i + c * kLanes));
  }
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Copies the scores, within any ceilings, and pads them to whole tiles with -inf.
RowChecks copy_scores(const float* scores, const float* ceilings, Index count, float* copy) {
  Vec sum{}, most = broadcast(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) {
    Vec x = load_first(scores + i, count - i);
    sum += x;
    store(copy + i, ceilings ? min(x, load_first(ceilings + i, count - i)) : x);
  }
  const Index padded = divide_up(count, kDrawTile) * kDrawTile;
  for (Index i = count; i < padded; ++i) copy[i] = -kInfinity;
  for (Index i = 0; i < padded; i += 2 * kLanes) {
    most = max(most, max(load(copy + i), load(copy + i + kLanes)));
  }
  return {sum_of_lanes(sum), max_of_lanes(most)};
}

// Turns scores into weights, of which the largest is 1.
void to_weights(float* values, Index count, float peak, float temperature) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = (load(values + i) - peak) / temperature;
    store(values + i, x > kNegligible ? power_of_two(x * kLog2E) : Vec{});
  }
}

// The highest weight such that those from it upwards measure at least `target`. It bisects the
// bits of a float, which costs less than any sort.
template <class F>
float find_cutoff(float lowest, float target, const F& measure_from) {
  auto low = __builtin_bit_cast(std::int32_t, lowest), high = __builtin_bit_cast(std::int32_t, 1.f);
  while (low < high) {
    const std::int32_t middle = high - (high - low) / 2;
    if (measure_from(__builtin_bit_cast(float, middle)) >= target) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return __builtin_bit_cast(float, low);
}

// Copies the runs of weights that hold one of at least `lowest`. Few do, once a model is sure.
Index gather_leaders(const float* weights, Index count, float lowest, float* leaders) {
  Index kept = 0;
  for (Index i = 0; i < count; i += kLanes) {
    const Vec run = load(weights + i);
    store(leaders + kept, run);
    kept += max_of_lanes(run) >= lowest ? kLanes : 0;
  }
  for (; kept % (kChains * kLanes); kept += kLanes) store(leaders + kept, Vec{});
  return kept;
}

// Zeroes the weights that top_k, top_p and min_p exclude.
void truncate(float* weights, Index count, const DrawSettings& settings, float* scratch) {
  const float* leaders = weights;
  Index size = count;
  const auto mass_from = [&](float lowest) {
    return sum_over(leaders, size, [=](Vec w) { return w >= lowest ? w : Vec{}; });
  };
  const auto count_from = [&](float lowest) {
    return sum_over(leaders, size, [=](Vec w) { return w >= lowest ? broadcast(1) : Vec{}; });
  };
  // Coarse steps first, so that the fine ones pass over fewer weights.
  const auto search = [&](float target, const auto& measure_from) {
    float lowest = 1.f / 16;
    while (lowest > 0 && measure_from(lowest) < target) lowest = lowest > 1e-9f ? lowest / 16 : 0;
    size = gather_leaders(leaders, size, lowest, scratch);
    leaders = scratch;
    return find_cutoff(lowest, target, measure_from);
  };

  float cutoff = settings.top_k > 0 ? search(settings.top_k, count_from) : 0;
  if (settings.top_p < 1) {
    const float share = settings.top_p * mass_from(cutoff);
    const float lowest = search(share, mass_from);
    cutoff = lowest > cutoff ? lowest : cutoff;
    const float next = __builtin_bit_cast(float, __builtin_bit_cast(std::int32_t, cutoff) + 1);
    if (cutoff > 0 && count_from(cutoff) - count_from(next) > 1) {
      double mass = mass_from(next);
      for (Index i = 0; i < count; ++i) {
        if (weights[i] != cutoff) continue;
        if (mass >= share && mass > 0) weights[i] = 0;
        mass += cutoff;
      }
    }
  }
  if (settings.min_p > cutoff) cutoff = settings.min_p;
  for (Index i = 0; cutoff > 0 && i < count; i += kLanes) {
    const Vec w = load(weights + i);
    store(weights + i, w >= cutoff ? w : Vec{});
  }
}

// The first index whose cumulative weight exceeds a share of the total. Its weight is not zero.
Index invert_distribution(const float* weights, Index count, double uniform) {
  double total = 0, mass = 0;
  for (Index i = 0; i < count; ++i) total += weights[i];
  Index index = 0;
  while (index < count - 1 && !((mass += weights[index]) > uniform * total)) ++index;
  return index;
}

Index draw(const float* scores, const float* ceilings, Index count, const DrawSettings& settings,
           float* scratch, RowChecks& checks) {
  checks = copy_scores(scores, ceilings, count, scratch);
  if (!__builtin_isfinite(checks.peak)) return 0;
  if (settings.temperature == 0) {
    Index best = 0;
    while (best + kLanes < count && max_of_lanes(load(scratch + best)) != checks.peak)
      best += kLanes;
    while (best + 1 < count && scratch[best] != checks.peak) ++best;
    return best;
  }

  const Index tiles = divide_up(count, kDrawTile), padded = tiles * kDrawTile;
  float *weights = scratch, *spare = scratch + padded;
  to_weights(weights, padded, checks.peak, settings.temperature);
  truncate(weights, padded, settings, spare);
  for (Index tile = 0; tile < tiles; ++tile) {
    spare[tile] = sum_over(weights + tile * kDrawTile, kDrawTile, [](Vec w) { return w; });
  }
  const Index first = invert_distribution(spare, tiles, settings.for_tile) * kDrawTile;
  return min(first + invert_distribution(weights + first, kDrawTile, settings.for_token),
             count - 1);
}

Normalizers normalizers(const float* logits, Index count, float* scratch) {
  const float peak = copy_scores(logits, nullptr, count, scratch).peak;
  const float sum = sum_over(scratch, divide_up(count, kDrawTile) * kDrawTile,
                             [=](Vec x) { return power_of_two((x - peak) * kLog2E); });
  return {peak, __builtin_logf(sum)};
}

}  // namespace
}  // namespace pagewarden
