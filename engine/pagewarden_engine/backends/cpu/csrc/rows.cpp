#include "rows.h"

#include <algorithm>

namespace pagewarden {
namespace {

constexpr Index kNormRowsPerTask = 8;
constexpr Index kFloatsPerTask = 8192;

// Calls f(row, column, count) over all of an array. A task is several short rows, or part of one.
template <class F>
void in_stretches(Device& device, View<float> array, const F& f) {
  const Index size = array.rows * array.columns;
  device.threads.run(divide_up(size, kFloatsPerTask), [&](Index task, int) {
    const Index end = std::min(size, (task + 1) * kFloatsPerTask);
    for (Index at = task * kFloatsPerTask, count; at < end; at += count) {
      count = std::min(end - at, array.columns - at % array.columns);
      f(at / array.columns, at % array.columns, count);
    }
  });
}

}  // namespace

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

void add(Device& device, View<float> rows, View<const float> update, float scale) {
  require(update.has_shape(rows.rows, rows.columns), "the update must have the rows' shape");
  in_stretches(device, rows, [&](Index row, Index column, Index count) {
    device.kernels.add(rows.row(row) + column, scale, update.row(row) + column, 1, count);
  });
}

void gate(Device& device, View<const float> gates, Activation activation, View<float> values) {
  const bool one_gate = gates.columns == 1;
  require(gates.rows == values.rows && (one_gate || gates.columns == values.columns),
          "there must be a gate for each value, or for each row");
  require(activation != Activation::none, "gates need an activation");
  in_stretches(device, values, [&](Index row, Index column, Index count) {
    device.kernels.gate(gates.row(row) + (one_gate ? 0 : column), one_gate, activation,
                        values.row(row) + column, count);
  });
}

void soft_cap(Device& device, float cap, View<float> rows) {
  require(cap > 0, "the cap must be positive");
  in_stretches(device, rows, [&](Index row, Index column, Index count) {
    device.kernels.soft_cap(cap, rows.row(row) + column, count);
  });
}

void copy_columns(Device& device, View<const float> rows, Index first, View<float> out) {
  require(out.rows == rows.rows && first >= 0 && first <= rows.columns - out.columns,
          "the columns must lie within the rows");
  in_stretches(device, out, [&](Index row, Index column, Index count) {
    std::copy_n(rows.row(row) + first + column, count, out.row(row) + column);
  });
}

}  // namespace pagewarden
