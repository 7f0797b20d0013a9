#include "matrix.h"

#include <algorithm>

namespace pagewarden {
namespace {

// A band of rows stays in L2 while the panels pass by.
constexpr Index kBandBytes = 384 << 10;
constexpr Index kFewestBandRows = 48, kMostBandRows = 144;

template <class T>
void pack_panels(Device& device, const PackedMatrix& matrix, const T* weights, const T* up,
                 T* packed) {
  const Index lanes = device.kernels.lanes, width = 2 * lanes;
  const bool interleaved = matrix.type == WeightType::bfloat16;
  device.threads.run(matrix.panels, [&](Index panel, int) {
    for (Index half = 0; half < 2; ++half) {
      const Index first = up ? panel * lanes : panel * width + half * lanes;
      for (Index lane = 0; lane < std::min(lanes, matrix.outputs - first); ++lane) {
        const T* from = (up && half == 1 ? up : weights) + (first + lane) * matrix.inputs;
        T* to = packed + panel * matrix.padded_inputs * width +
                (interleaved ? 2 * lane + half : half * lanes + lane);
        for (Index i = 0; i < matrix.inputs; ++i) to[i * width] = from[i];
      }
    }
  });
}

template <class T>
const T* pack_as(Device& device, const PackedMatrix& matrix, const Weights& weights,
                 const Weights* up) {
  const Index count = matrix.panels * matrix.padded_inputs * 2 * device.kernels.lanes;
  T* packed = static_cast<T*>(device.weights.allocate(count * sizeof(T)));
  pack_panels(device, matrix, static_cast<const T*>(weights.data),
              up ? static_cast<const T*>(up->data) : nullptr, packed);
  return packed;
}

}  // namespace

PackedMatrix pack(Device& device, const Weights& weights, const Weights* up,
                  View<const float> bias) {
  require(weights.outputs > 0 && weights.inputs > 0, "a matrix must not be empty");
  require(!up || (up->type == weights.type && up->outputs == weights.outputs &&
                  up->inputs == weights.inputs),
          "gate and up must have the same shape and type");
  require(!bias.data || !up, "a gated matrix takes no bias");
  require(!bias.data || bias.columns == weights.outputs, "the bias must have one value an output");

  const Index lanes = device.kernels.lanes;
  PackedMatrix matrix{.type = weights.type,
                      .gated = up != nullptr,
                      .inputs = weights.inputs,
                      .padded_inputs = round_up(weights.inputs, kInputStep),
                      .outputs = weights.outputs,
                      .panels = divide_up(weights.outputs, up ? lanes : 2 * lanes),
                      .weights = nullptr,
                      .bias = nullptr};
  if (weights.type == WeightType::float32) {
    matrix.weights = pack_as<float>(device, matrix, weights, up);
  } else {
    matrix.weights = pack_as<std::uint16_t>(device, matrix, weights, up);
  }
  if (bias.data) {
    auto* padded =
        static_cast<float*>(device.weights.allocate(matrix.panels * 2 * lanes * sizeof(float)));
    std::copy_n(bias.data, bias.columns, padded);
    matrix.bias = padded;
  }
  return matrix;
}

void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out) {
  require(x.columns == matrix.inputs, "the rows must be as wide as the matrix's inputs");
  require(out.has_shape(x.rows, matrix.outputs), "the output must be [rows, outputs]");
  if (x.rows == 0) return;
  const Kernels& kernels = device.kernels;
  const Index threads = device.threads.size();

  // A task is one band of rows times one strip of panels. Strips divide evenly among the threads.
  const Index fitting_rows = kBandBytes / (matrix.padded_inputs * sizeof(float));
  const Index bands = divide_up(x.rows, std::clamp(fitting_rows, kFewestBandRows, kMostBandRows));
  const Index band_rows = std::min(x.rows, round_up(divide_up(x.rows, bands), kernels.tile_rows));
  const Index strip_panels = std::clamp<Index>(kernels.tile_rows / x.rows, 1, kMaxPanels);
  const Index strips =
      std::min(matrix.panels, round_up(divide_up(matrix.panels, strip_panels), threads));

  // Each thread packs a band for itself on reaching it, which needs no barrier.
  const Index packed_size = band_rows * matrix.padded_inputs;
  const Index sums_size = kMaxPanels * band_rows * 2 * kMaxLanes;
  const Index thread_size = packed_size + sums_size + kDepth * 2 * kMaxLanes;
  float* scratch = device.scratch.reserve<float>(threads * thread_size);
  std::vector<Index> packed_band(threads, -1);

  device.threads.run(divide_up(x.rows, band_rows) * strips, [&](Index task, int thread) {
    const Index band = task / strips, strip = task % strips;
    const Index first_row = band * band_rows, rows = std::min(band_rows, x.rows - first_row);
    const Index first_panel = matrix.panels * strip / strips;
    float* packed = scratch + thread * thread_size;
    if (packed_band[thread] != band) {
      kernels.pack_rows(matrix, x.row(first_row), rows, packed);
      packed_band[thread] = band;
    }
    kernels.multiply(matrix, {.packed_rows = packed,
                              .rows = rows,
                              .first_panel = first_panel,
                              .panels = matrix.panels * (strip + 1) / strips - first_panel,
                              .out = out.row(first_row),
                              .sums = packed + packed_size,
                              .widened = packed + packed_size + sums_size});
  });
}

void embed(Device& device, const PackedMatrix& matrix, View<const std::int32_t> ids,
           View<float> out) {
  require(!matrix.gated, "a gated matrix is no embedding");
  require(out.has_shape(ids.columns, matrix.inputs), "the output must be [tokens, inputs]");
  // A copy, because another Python thread could change the ids once they are checked.
  const std::vector<std::int32_t> tokens(ids.data, ids.data + ids.columns);
  for (const Index token : tokens) {
    require(token >= 0 && token < matrix.outputs, "a token id is outside the vocabulary");
  }
  device.threads.run(out.rows, [&](Index row, int) {
    device.kernels.read_output(matrix, tokens[row], out.row(row));
  });
}

}  // namespace pagewarden
