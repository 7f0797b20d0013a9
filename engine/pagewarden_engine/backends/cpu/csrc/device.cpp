#include "device.h"

#include <algorithm>

namespace pagewarden {
namespace {

constexpr Index kMaxThreads = 1024;
constexpr Index kNormRowsPerTask = 8;

int checked_threads(Index count) {
  require(count >= 1 && count <= kMaxThreads, "threads must be from 1 to 1024");
  return static_cast<int>(count);
}

const FloatProducts& products_for_bfloat16(const InstructionSet& set, bool rounded) {
  require(!rounded || set.bfloat16_products, "this instruction set has no bfloat16 products");
  return rounded ? *set.bfloat16_products : set.kernels->products;
}

}  // namespace

Device::Device(Index thread_count, const InstructionSet& set, bool bfloat16_rows)
    : kernels(*set.kernels),
      integer_products(*set.integer_products),
      bfloat16_products(products_for_bfloat16(set, bfloat16_rows)),
      threads(checked_threads(thread_count)) {}

void add_norm(Device& device, View<float> residual, View<const float> update,
              View<const float> weight, float eps, View<float> out) {
  const Index rows = residual.rows, width = weight.columns;
  require(residual.columns == width, "the residual must be as wide as the norm's weight");
  require(!update.data || update.has_shape(rows, width),
          "the update must have the residual's shape");
  require(out.has_shape(rows, width), "the output must have the residual's shape");
  device.threads.run(divide_up(rows, kNormRowsPerTask), [&](Index task, int) {
    const Index end = std::min(rows, (task + 1) * kNormRowsPerTask);
    for (Index row = task * kNormRowsPerTask; row < end; ++row) {
      device.kernels.add_norm(residual.row(row), update.data ? update.row(row) : nullptr,
                              weight.data, eps, width, out.row(row));
    }
  });
}

void norm_heads(Device& device, View<const float> gains, float eps, View<float> rows) {
  require(gains.rows * gains.columns <= rows.columns, "a row must hold every head that has a gain");
  device.threads.run(rows.rows, [&](Index row, int) {
    for (Index head = 0; head < gains.rows; ++head) {
      float* values = rows.row(row) + head * gains.columns;
      device.kernels.add_norm(values, nullptr, gains.row(head), eps, gains.columns, values);
    }
  });
}

}  // namespace pagewarden
