#include "mixture.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "matrix.h"

namespace pagewarden {
namespace {

constexpr Index kMostMixedRows = 1024;  // at once, since scratch is never given back

// One of a row's experts.
struct Pick {
  Index expert;
  float share;
  Index slot;  // its row among all the experts' rows
};

// Leaves the picks in order of id.
void route(const Mixture& mixture, const float* logits, std::span<Pick> picks) {
  const Index experts = mixture.experts.size(), count = picks.size();
  // An insertion sort, which keeps every id in range even if the logits are NaN.
  for (Index expert = 0; expert < experts; ++expert) {
    Index place = std::min(expert, count);
    for (; place > 0 && logits[expert] > logits[picks[place - 1].expert]; --place) {
      if (place < count) picks[place] = picks[place - 1];
    }
    if (place < count) picks[place].expert = expert;
  }
  const float peak = logits[picks[0].expert];
  float sum = 0;
  for (Index i = 0; i < (mixture.renormalized ? count : experts); ++i) {
    sum += std::exp(logits[mixture.renormalized ? picks[i].expert : i] - peak);
  }
  for (Pick& pick : picks) {
    pick.share = std::exp(logits[pick.expert] - peak) / sum;
    if (!mixture.scales.empty()) pick.share *= mixture.scales[pick.expert];
  }
  std::ranges::sort(picks, {}, &Pick::expert);
}

// Gives out the slots, expert after expert. Returns each expert's first, and then their number.
std::vector<Index> give_slots(std::span<Pick> picks, Index experts) {
  std::vector<Index> firsts(experts + 1);
  for (Pick& pick : picks) pick.slot = firsts[pick.expert + 1]++;
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  for (Pick& pick : picks) pick.slot += firsts[pick.expert];
  return firsts;
}

// Each stage of all the experts is one job for the threads.
void run_experts(Device& device, const Mixture& mixture, const std::vector<Index>& firsts,
                 const std::vector<const float*>& inputs, View<float> hidden, View<float> outputs) {
  std::vector<const float*> hidden_rows(hidden.rows);
  for (Index slot = 0; slot < hidden.rows; ++slot) hidden_rows[slot] = hidden.row(slot);
  std::vector<Multiplication> ups, gates, downs;
  for (std::size_t id = 0; id < mixture.experts.size(); ++id) {
    const Index first = firsts[id], rows = firsts[id + 1] - first;
    if (rows == 0) continue;
    const auto product = [&](const PackedMatrix& matrix, const auto& x, View<float> out,
                             Activation activation) {
      return Multiplication{&matrix, &x[first], rows, out.row(first), out.columns, activation};
    };
    const Expert& expert = mixture.experts[id];
    if (expert.up) ups.push_back(product(*expert.up, inputs, hidden, Activation::none));
    gates.push_back(product(expert.gate, inputs, hidden, mixture.activation));
    downs.push_back(product(expert.down, hidden_rows, outputs, Activation::none));
  }
  for (const auto* stage : {&ups, &gates, &downs}) multiply_all(device, *stage);
}

void mix_some(Device& device, const Mixture& mixture, View<const float> x, View<const float> routed,
              View<float> out) {
  const Index experts = mixture.experts.size(), each = mixture.per_token, slots = x.rows * each;
  const Index width = mixture.experts[0].gate.outputs;
  float* memory =
      device.intermediates.reserve<float>(slots * (out.columns + width) + x.rows * experts);
  const View<float> outputs{memory, slots, out.columns}, hidden{outputs.row(slots), slots, width};
  const View<float> logits{hidden.row(slots), x.rows, experts};

  multiply(device, mixture.router, routed, logits, 0, Activation::none);
  std::vector<Pick> picks(slots);
  const auto picks_of = [&](Index row) { return std::span(picks).subspan(row * each, each); };
  device.threads.run(x.rows,
                     [&](Index row, int) { route(mixture, logits.row(row), picks_of(row)); });

  const std::vector<Index> firsts = give_slots(picks, experts);
  std::vector<const float*> inputs(slots);
  for (Index i = 0; i < slots; ++i) inputs[picks[i].slot] = x.row(i / each);
  run_experts(device, mixture, firsts, inputs, hidden, outputs);

  device.threads.run(x.rows, [&](Index row, int) {
    std::fill_n(out.row(row), out.columns, 0);
    for (const Pick& pick : picks_of(row)) {
      device.kernels.add(out.row(row), 1, outputs.row(pick.slot), pick.share, out.columns);
    }
  });
}

}  // namespace

void check_mixture(const Mixture& mixture) {
  const Index experts = mixture.experts.size(), inputs = mixture.router.inputs;
  require(mixture.router.outputs == experts &&
              (mixture.scales.empty() || std::ssize(mixture.scales) == experts),
          "the router must have an output for each expert, and any scales too");
  require(mixture.per_token > 0 && mixture.per_token <= experts,
          "a row must pick at least one expert, and at most all");
  require(mixture.activation != Activation::none, "experts need an activation");
  const Index width = mixture.experts[0].gate.outputs;
  const auto is = [](const PackedMatrix& matrix, Index outputs, Index inputs, bool gated) {
    return matrix.outputs == outputs && matrix.inputs == inputs && matrix.gated == gated;
  };
  for (const auto& [gate, up, down] : mixture.experts) {
    require(is(gate, width, inputs, !up) && (!up || is(*up, width, inputs, false)) &&
                is(down, inputs, width, false),
            "the experts must have one shape, with the router's inputs");
  }
}

void mix(Device& device, const Mixture& mixture, View<const float> x, View<const float> routed,
         View<float> out) {
  const Index width = mixture.router.inputs;
  require(x.columns == width && routed.has_shape(x.rows, width) && out.has_shape(x.rows, width),
          "the rows, the routed rows and the output must all be [rows, the router's inputs]");
  for (Index first = 0; first < x.rows; first += kMostMixedRows) {
    const Index rows = std::min(kMostMixedRows, x.rows - first);
    mix_some(device, mixture, {x.row(first), rows, width}, {routed.row(first), rows, width},
             {out.row(first), rows, width});
  }
}

}  // namespace pagewarden
