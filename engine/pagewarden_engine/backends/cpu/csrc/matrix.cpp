#include "matrix.h"

#include <algorithm>

namespace pagewarden {
namespace {

// A band of rows stays in L2 while the panels pass by.
constexpr Index kBandBytes = 384 << 10;
constexpr Index kFewestBandRows = 48, kMostBandRows = 144;

// Calls f(source, output, panel, half, lane) to say where each output of `weights` and `up` goes.
template <class F>
void for_each_output(Device& device, const Weights& weights, const Weights* up, Index panels,
                     const F& f) {
  const Index lanes = device.kernels.lanes;
  device.threads.run(panels, [&](Index panel, int) {
    for (Index half = 0; half < 2; ++half) {
      const Index first = (up ? panel : 2 * panel + half) * lanes;
      for (Index lane = 0; lane < std::min(lanes, weights.outputs - first); ++lane) {
        f(up && half == 1 ? *up : weights, first + lane, panel, half, lane);
      }
    }
  });
}

// Copies one output's weights to its place in a panel.
template <class T>
void deal_to_streams(const PackedMatrix& matrix, const T* from, Index width, T* to) {
  for (Index i = 0; i < matrix.inputs; ++i) {
    const Index stream = i / kStreamInputs % kStreams;
    const Index place = i / kInputStep * kStreamInputs + i % kStreamInputs;
    to[stream * matrix.stream_stride + place * width] = from[i];
  }
}

template <class T>
void pack_weights(Device& device, const Weights& weights, const Weights* up, PackedMatrix& matrix) {
  const Index lanes = device.kernels.lanes, width = 2 * lanes;
  const Index panel_stride = matrix.padded_inputs / kStreams * width;
  // Streams start evenly spread over 4 KiB, or they would compete for the same sets of L1.
  matrix.stream_stride =
      round_up(matrix.panels * panel_stride, 4096 / sizeof(T)) + 4096 / kStreams / sizeof(T);
  T* packed = static_cast<T*>(device.weights.allocate(kStreams * matrix.stream_stride * sizeof(T)));
  matrix.weights = packed;

  const bool interleaved = matrix.type == WeightType::bfloat16;
  for_each_output(device, weights, up, matrix.panels,
                  [&](const Weights& source, Index output, Index panel, Index half, Index lane) {
                    const Index column = interleaved ? 2 * lane + half : half * lanes + lane;
                    deal_to_streams(matrix,
                                    static_cast<const T*>(source.data) + output * matrix.inputs,
                                    width, packed + panel * panel_stride + column);
                  });
}

void pack_scales(Device& device, const Weights& weights, const Weights* up, PackedMatrix& matrix) {
  const Index width = 2 * device.kernels.lanes, groups = weights.scales.columns;
  auto* packed = static_cast<std::uint16_t*>(
      device.weights.allocate(matrix.panels * groups * width * sizeof(std::uint16_t)));
  matrix.scales = packed;
  for_each_output(device, weights, up, matrix.panels,
                  [&](const Weights& source, Index output, Index panel, Index half, Index lane) {
                    for (Index group = 0; group < groups; ++group) {
                      packed[(panel * groups + group) * width + 2 * lane + half] =
                          source.scales.row(output)[group];
                    }
                  });
}

bool has_right_scales(const Weights& weights) {
  if (weights.type != WeightType::int8) return !weights.scales.data;
  return weights.scales.has_shape(weights.outputs, divide_up(weights.inputs, kScaleGroup));
}

}  // namespace

PackedMatrix pack(Device& device, const Weights& weights, const Weights* up,
                  View<const float> bias) {
  require(weights.outputs > 0 && weights.inputs > 0, "a matrix must not be empty");
  require(!up || (up->type == weights.type && up->outputs == weights.outputs &&
                  up->inputs == weights.inputs),
          "gate and up must have the same shape and type");
  require(has_right_scales(weights) && (!up || has_right_scales(*up)),
          "int8 weights, and no others, need a scale for each 32 inputs of an output");
  require(!bias.data || !up, "a gated matrix takes no bias");
  require(!bias.data || bias.columns == weights.outputs, "the bias must have one value an output");

  const Index lanes = device.kernels.lanes;
  PackedMatrix matrix{.type = weights.type,
                      .gated = up != nullptr,
                      .inputs = weights.inputs,
                      .padded_inputs = round_up(weights.inputs, kInputStep),
                      .outputs = weights.outputs,
                      .panels = divide_up(weights.outputs, up ? lanes : 2 * lanes),
                      .stream_stride = 0,
                      .weights = nullptr,
                      .scales = nullptr,
                      .bias = nullptr};
  if (weights.type == WeightType::float32) {
    pack_weights<float>(device, weights, up, matrix);
  } else if (weights.type == WeightType::int8) {
    pack_weights<std::int8_t>(device, weights, up, matrix);
    pack_scales(device, weights, up, matrix);
  } else {
    pack_weights<std::uint16_t>(device, weights, up, matrix);
  }
  if (bias.data) {
    auto* padded =
        static_cast<float*>(device.weights.allocate(matrix.panels * 2 * lanes * sizeof(float)));
    std::copy_n(bias.data, bias.columns, padded);
    matrix.bias = padded;
  }
  return matrix;
}

void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              bool gelu) {
  require(x.columns == matrix.inputs, "the rows must be as wide as the matrix's inputs");
  require(out.has_shape(x.rows, matrix.outputs), "the output must be [rows, outputs]");
  if (x.rows == 0) return;
  const Kernels& kernels = device.kernels;
  const Index threads = device.threads.size();

  const Index fitting_rows = kBandBytes / (matrix.padded_inputs * sizeof(float));
  const Index bands = divide_up(x.rows, std::clamp(fitting_rows, kFewestBandRows, kMostBandRows));
  const Index band_rows = std::min(x.rows, round_up(divide_up(x.rows, bands), kernels.tile_rows));

  // Each thread packs a band for itself on reaching it, which needs no barrier.
  const Index packed_size = band_rows * matrix.padded_inputs;
  const Index thread_size = packed_size + band_rows * 2 * kMaxLanes;
  float* scratch = device.scratch.reserve<float>(threads * thread_size);
  std::vector<Index> packed_band(threads, -1);

  device.threads.run(divide_up(x.rows, band_rows) * matrix.panels, [&](Index task, int thread) {
    const Index band = task / matrix.panels;
    const Index first_row = band * band_rows, rows = std::min(band_rows, x.rows - first_row);
    float* packed = scratch + thread * thread_size;
    if (packed_band[thread] != band) {
      kernels.pack_rows(matrix, x.row(first_row), rows, packed);
      packed_band[thread] = band;
    }
    kernels.multiply(matrix, {.packed_rows = packed,
                              .rows = rows,
                              .panel = task % matrix.panels,
                              .gelu = gelu,
                              .out = out.row(first_row),
                              .sums = packed + packed_size});
  });
}

void embed(Device& device, const PackedMatrix& matrix, float scale, View<const std::int32_t> ids,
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
    for (Index i = 0; i < out.columns; ++i) out.row(row)[i] *= scale;
  });
}

}  // namespace pagewarden
