#include "low_rank.h"

#include <algorithm>

#include "packing.h"

namespace pagewarden {
namespace {

constexpr Index kRowsPerUpdate = 24;

// One update, of some rows that have its adapter.
struct UpdateTask {
  const Update* update;
  const Index* rows;
  Index count;
};

}  // namespace

Factor create_factor(Device& device, NumberType type, View<const std::uint8_t> strips,
                     Index outputs) {
  const Index input_bytes = kTileWidth * size_of(type);
  require(size_of(type) > 1, "a factor must be bfloat16, float16 or float32");
  require(outputs > 0 && outputs <= INT32_MAX && strips.rows == divide_up(outputs, kTileWidth) &&
              strips.columns > 0 && strips.columns % input_bytes == 0,
          "a factor must be whole strips, and not be empty");
  return {type, strips.columns / input_bytes, outputs, device.keep(strips)};
}

void Updates::add(Index adapter, const Update& update) {
  require(adapter > 0 && update.column >= 0 && update.column <= INT32_MAX,
          "adapters are counted from 1, and columns from 0");
  require(update.down.outputs == update.up.inputs, "an update's factors must have one rank");
  require(inputs == 0 || inputs == update.down.inputs, "the updates must have the same inputs");
  for (const Update& other : by_adapter[adapter]) {
    require(other.end() <= update.column || update.end() <= other.column,
            "an adapter's updates must not overlap");
  }
  by_adapter[adapter].push_back(update);
  inputs = update.down.inputs;
  outputs = std::max(outputs, update.end());
  highest_rank = std::max(highest_rank, update.down.outputs);
}

void adapt(Device& device, const Updates& updates, const AdaptedRows& rows, View<const float> x,
           View<float> product) {
  require(x.has_shape(rows.count, updates.inputs),
          "the rows must be the step's, and as wide as the updates' inputs");
  require(product.rows == x.rows && product.columns >= updates.outputs,
          "the product must have a row for each row, and room for the updates");
  std::vector<UpdateTask> tasks;
  for (const auto& [adapter, members] : rows.by_adapter) {
    const auto own = updates.by_adapter.find(adapter);
    if (own == updates.by_adapter.end()) continue;
    for (Index first = 0, count = members.size(); first < count; first += kRowsPerUpdate) {
      for (const Update& update : own->second) {
        tasks.push_back({&update, &members[first], std::min(kRowsPerUpdate, count - first)});
      }
    }
  }

  const Index stride = round_up(updates.highest_rank, kTileWidth);
  float* scratch = device.scratch.reserve<float>(device.threads.size() * kRowsPerUpdate * stride);
  device.threads.run(tasks.size(), [&](Index task, int thread) {
    const auto [update, members, count] = tasks[task];
    const float* inputs[kRowsPerUpdate];
    float *narrow[kRowsPerUpdate], *outputs[kRowsPerUpdate];
    for (Index i = 0; i < count; ++i) {
      inputs[i] = x.row(members[i]);
      narrow[i] = scratch + (thread * kRowsPerUpdate + i) * stride;
      outputs[i] = product.row(members[i]) + update->column;
      std::fill_n(narrow[i], update->down.outputs, 0);
    }
    device.kernels.add_product(update->down, inputs, narrow, count);
    device.kernels.add_product(update->up, narrow, outputs, count);
  });
}

}  // namespace pagewarden
