#include "delta_rule.h"

#include <algorithm>

namespace pagewarden {
namespace {

constexpr Index kMaxRuleSize = 1 << 16;  // so that no product of sizes overflows

// What a state no longer uses decays through the subnormal numbers, on which many processors are
// far slower. While this lives, its thread takes them for zero.
class WithoutSubnormals {
 public:
  WithoutSubnormals() { set(saved_ | kFlags); }
  ~WithoutSubnormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlags = 1 << 15 | 1 << 6;  // for results, and for operands
  static std::uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(std::uint64_t flags) { __builtin_ia32_ldmxcsr(flags); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlags = 1 << 24;
  static std::uint64_t get() {
    std::uint64_t flags;
    __asm__ volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void set(std::uint64_t flags) { __asm__ volatile("msr fpcr, %0" : : "r"(flags)); }
#else
  static constexpr std::uint64_t kFlags = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t) {}
#endif
  const std::uint64_t saved_ = get();
};

DeltaLayer checked_layer(const Step& step, const DeltaSpec& spec, View<const float> rows,
                         View<float> out) {
  const Pool& pool = step.pool;
  const DeltaRule& rule = spec.rule;
  for (const Index size : {rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim}) {
    require(size > 0 && size <= kMaxRuleSize, "every size of a delta rule must be from 1 to 65536");
  }
  require(rule.value_heads % rule.key_heads == 0, "value_heads must be a multiple of key_heads");
  require(rule.taps >= 2 && rule.taps <= std::min(kMaxTaps, rule.key_dim + 1),
          "the convolution must have from 2 to 16 taps, and at most key_dim + 1");
  const Index values = rule.value_heads * rule.value_dim;
  const Index channels = 2 * rule.key_heads * rule.key_dim + values;
  require(spec.convolution.has_shape(rule.taps, channels) &&
              spec.rates.columns == rule.value_heads &&
              spec.step_biases.columns == rule.value_heads && spec.gain.columns == rule.value_dim,
          "the convolution, rates, step biases and gain must have the rule's sizes");
  require(rows.has_shape(step.tokens, channels + values + 2 * rule.value_heads),
          "each token must have a row of q, k, v, z, b and a");
  require(out.has_shape(step.tokens, values),
          "the output must be [tokens, value_heads * value_dim]");

  const auto first_tile = pool.first_tiles.find(spec.layer);
  require(first_tile != pool.first_tiles.end(), "the pool has no state for the layer");
  const Index tiles = rule.value_heads * divide_up(rule.value_dim, kTileWidth) +
                      divide_up(divide_up(channels, kTileWidth), rule.key_dim / (rule.taps - 1));
  const Index tile_stride = pool.tile_bytes / sizeof(float);
  const Index tiles_per_page = pool.page_bytes / pool.tile_bytes;
  require(rule.key_dim * kTileWidth <= tile_stride && first_tile->second >= 0 &&
              first_tile->second <= pool.state_pages * tiles_per_page - tiles,
          "the layer's tiles must fit in the pool's states");
  require(step.tokens == 0 || !step.chains.empty(), "the step names no states");
  return {.rule = rule,
          .channels = channels,
          .convolution = spec.convolution.data,
          .rates = spec.rates.data,
          .step_biases = spec.step_biases.data,
          .gain = spec.gain.data,
          .eps = spec.eps,
          .rows = rows.data,
          .row_width = rows.columns,
          .out = out.data,
          .pool = reinterpret_cast<float*>(pool.memory.data()),
          .page_stride = pool.page_bytes / Index{sizeof(float)},
          .tile_stride = tile_stride,
          .tiles_per_page = tiles_per_page,
          .first_tile = first_tile->second};
}

}  // namespace

// A key head and its value heads share nothing with the others, from convolution to norm. So a task
// takes them through a chain of spans, and the threads meet only once.
void recur(Device& device, const Step& step, const DeltaSpec& spec, View<const float> rows,
           View<float> out) {
  const DeltaLayer layer = checked_layer(step, spec, rows, out);
  const DeltaRule& rule = spec.rule;
  const Index chains = step.chains.size();
  const Index own = kStateTokens * (2 * rule.key_dim + round_up(rule.value_dim, kTileWidth));
  float* scratch = device.scratch.reserve<float>(device.threads.size() * own);
  // Heads come first, so that the threads' ranges share a long span evenly.
  device.threads.run(rule.key_heads * chains, [&](Index task, int thread) {
    const WithoutSubnormals guard;
    for (const Transition& span : step.chains[task % chains]) {
      for (Index done = 0; done < span.count; done += kStateTokens) {
        const Transition piece{done ? span.after : span.before, span.after, span.row + done,
                               std::min(kStateTokens, span.count - done)};
        device.kernels.recur(layer, piece, task / chains, scratch + thread * own);
      }
    }
  });
}

}  // namespace pagewarden
