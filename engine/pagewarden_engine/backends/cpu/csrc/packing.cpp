#include "packing.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace pagewarden {
namespace {

using Buffer = View<const std::uint8_t>;

constexpr Index kOutputsPerTask = 16;

// Where one output goes.
struct Place {
  Index panel, column, width;  // of a panel
};

Place place_of(const PackedMatrix& matrix, Index lanes, Index output, bool is_up) {
  const Index in_panel = matrix.gated ? lanes : 2 * lanes;
  return {output / in_panel, output % in_panel + is_up * lanes, 2 * lanes};
}

// The arena's memory is writable, and only its readers see it as const.
template <class T>
std::uint8_t* writable(const T* packed) {
  return reinterpret_cast<std::uint8_t*>(const_cast<T*>(packed));
}

// Copies InputsInLane inputs at a time, which are of type T.
template <class T, int InputsInLane>
void copy_floats(const PackedMatrix matrix, const std::uint8_t* from, Place place) {
  constexpr Index kLaneBytes = InputsInLane * sizeof(T);
  const Index input_bytes = place.width * sizeof(T);
  std::uint8_t* to = writable(matrix.weights) + place.column * kLaneBytes +
                     place.panel * (matrix.padded_inputs / kStreams) * input_bytes;
  const auto copy_step = [&](const std::uint8_t* step) {
    for (Index i = 0; i < kInputStep; i += InputsInLane) {
      std::memcpy(to + i / kStreamInputs * matrix.stream_stride + i % kStreamInputs * input_bytes,
                  step + i * sizeof(T), kLaneBytes);
    }
    to += kStreamInputs * input_bytes;
  };
  Index done = 0;
  for (; done + kInputStep <= matrix.inputs; done += kInputStep) copy_step(from + done * sizeof(T));
  if (done < matrix.inputs) {
    std::uint8_t last[kInputStep * sizeof(T)] = {};
    std::memcpy(last, from + done * sizeof(T), (matrix.inputs - done) * sizeof(T));
    copy_step(last);
  }
}

// Into the layout that kernels/codes.h describes.
template <int Bits>
void copy_codes(const PackedMatrix matrix, const std::uint8_t* from, Place place) {
  constexpr int kLow = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHigh = Bits - kLow;
  const Index blocks = matrix.padded_inputs / kBlock, pair_bytes = place.width * 4;
  for (Index block = 0; block < blocks; ++block, from += kBlock) {
    std::uint32_t words[kBlock / 4] = {}, planes[Bits] = {};
    if (const Index left = matrix.inputs - block * kBlock; left < kBlock) {
      std::memcpy(words, from, left);
    } else {
      std::memcpy(words, from, kBlock);
    }
    for (int j = 0; j < kBlock / 4; ++j) {
      planes[j % kLow] |= (words[j] & 0x01010101u * ((1 << kLow) - 1)) << j / kLow * kLow;
      if constexpr (kHigh > 0) {
        planes[kLow + j % kHigh] |= (words[j] >> kLow & 0x01010101u * ((1 << kHigh) - 1))
                                    << j / kHigh * kHigh;
      }
    }
    std::uint8_t* to = writable(matrix.weights) +
                       (place.panel * blocks + block) * Bits * pair_bytes + place.column * 4;
    for (int i = 0; i < Bits; ++i) std::memcpy(to + i * pair_bytes, planes + i, 4);
  }
}

auto copier_of_values(const PackedMatrix& matrix) {
  if (matrix.type == NumberType::bfloat16) return copy_floats<Half, 2>;
  if (matrix.type == NumberType::float16) return copy_floats<Half, 1>;
  if (matrix.type == NumberType::float32) return copy_floats<float, 1>;
  if (matrix.type == NumberType::float8) return copy_floats<char, 1>;
  constexpr decltype(&copy_codes<2>) kByBits[] = {copy_codes<2>, copy_codes<3>, copy_codes<4>,
                                                  copy_codes<5>, copy_codes<6>, nullptr,
                                                  copy_codes<8>};
  return kByBits[matrix.coding.bits - 2];
}

// One kind of scale or step.
struct Factors {
  Buffer given;
  const void* packed;
  Index reach, size;  // the inputs that share one, and its bytes

  Index count(const PackedMatrix& matrix) const { return divide_up(matrix.padded_inputs, reach); }

  template <Index Size>
  void copy_as(const PackedMatrix& matrix, Index row, Place place) const {
    const std::uint8_t* from = given.row(row);
    std::uint8_t* to =
        writable(packed) + (place.panel * count(matrix) * place.width + place.column) * Size;
    for (Index at = 0, end = given.columns; at < end; at += Size) {
      std::memcpy(to + at * place.width, from + at, Size);
    }
  }

  void copy(const PackedMatrix& matrix, Index row, Place place) const {
    if (!given.data) return;
    if (size == 1) return copy_as<1>(matrix, row, place);
    size == 2 ? copy_as<2>(matrix, row, place) : copy_as<4>(matrix, row, place);
  }
};

std::array<Factors, 4> factors_of(const PackedMatrix& matrix, const Weights& weights) {
  const Coding& coding = matrix.coding;
  const Index size = size_of(coding.scale_type);
  const void* min_scales = matrix.min_scales == matrix.scales ? nullptr : matrix.min_scales;
  return {{{weights.scales, matrix.scales, coding.group, size},
           {weights.min_scales, min_scales, coding.group, size},
           {weights.steps, matrix.steps, coding.block, 1},
           {weights.min_steps, matrix.min_steps, coding.block, 1}}};
}

void allocate_factors(Device& device, const Weights& sample, PackedMatrix& matrix) {
  const Coding& coding = matrix.coding;
  require(coding.bits >= 2 && coding.bits <= 8 && coding.bits != 7 &&
              (!coding.has_table || coding.bits == 4) && coding.zero >= 0 && coding.zero < 256,
          "codes have 2 to 6 or 8 bits, or 4 with a table, and a zero below 256");
  require((coding.block == kBlock || coding.block == kBlock / 2) && coding.group > 0 &&
              coding.group % coding.block == 0,
          "a block is 16 or 32 inputs, and a group is whole blocks");
  require(size_of(coding.scale_type) > 1, "scales must be bfloat16, float16 or float32");

  const auto allocate = [&](const Factors& factors) -> void* {
    const Index count = matrix.panels * factors.count(matrix) * 2 * device.kernels.lanes;
    return factors.given.data ? device.weights.allocate(count * factors.size) : nullptr;
  };
  const auto [scales, min_scales, steps, min_steps] = factors_of(matrix, sample);
  matrix.scales = static_cast<std::uint8_t*>(allocate(scales));
  matrix.min_scales = static_cast<std::uint8_t*>(allocate(min_scales));
  matrix.steps = static_cast<std::int8_t*>(allocate(steps));
  matrix.min_steps = static_cast<std::int8_t*>(allocate(min_steps));
  if (matrix.min_steps && !matrix.min_scales) matrix.min_scales = matrix.scales;
  require(matrix.scales, "quantized weights need scales");
  require(matrix.type == NumberType::codes || !(matrix.steps || matrix.min_scales),
          "float8 weights take only scales");
}

void allocate_values(Device& device, PackedMatrix& matrix) {
  const Index width = 2 * device.kernels.lanes, inputs = matrix.panels * matrix.padded_inputs;
  Index bytes = inputs * width * matrix.coding.bits / 8;
  if (matrix.type != NumberType::codes) {
    // Streams start evenly spread over 4 KiB, or they would compete for the same sets of L1.
    matrix.stream_stride =
        round_up(inputs / kStreams * width * size_of(matrix.type), 4096) + 4096 / kStreams;
    bytes = kStreams * matrix.stream_stride;
  }
  matrix.weights = static_cast<std::uint8_t*>(device.weights.allocate(bytes));
}

const float* copy_bias(Device& device, const PackedMatrix& matrix, View<const float> bias) {
  const Index lanes = device.kernels.lanes;
  auto* copy =
      static_cast<float*>(device.weights.allocate(matrix.panels * 2 * lanes * sizeof(float)));
  for (Index i = 0; i < bias.columns; ++i) {
    const Place place = place_of(matrix, lanes, i % matrix.outputs, i >= matrix.outputs);
    copy[place.panel * place.width + place.column] = bias.data[i];
  }
  return copy;
}

}  // namespace

PackedMatrix create_matrix(Device& device, const Layout& layout, const Weights& sample,
                           Index outputs, bool gated, View<const float> bias) {
  const Index lanes = device.kernels.lanes, inputs = sample.values.columns / size_of(layout.type);
  const bool has_codes = layout.type == NumberType::codes;
  require(outputs > 0 && outputs <= INT32_MAX && inputs > 0, "a matrix must not be empty");
  require(!bias.data || bias.columns == outputs * (1 + gated),
          "the bias must have one value an output");
  require(!layout.order.data || (has_codes && layout.order.columns == inputs),
          "only codes have an order, which names each input");

  PackedMatrix matrix{};
  matrix.type = layout.type;
  matrix.gated = gated;
  matrix.inputs = inputs;
  matrix.padded_inputs = round_up(inputs, has_codes ? kBlock : kInputStep);
  matrix.outputs = outputs;
  matrix.panels = divide_up(outputs, gated ? lanes : 2 * lanes);
  matrix.coding = layout.coding;
  matrix.bias = bias.data ? copy_bias(device, matrix, bias) : nullptr;
  matrix.order = device.keep(layout.order);
  for (Index i = 0; matrix.order && i < inputs; ++i) {
    require(matrix.order[i] >= 0 && matrix.order[i] < inputs, "the order names an absent input");
  }
  if (size_of(layout.type) == 1) allocate_factors(device, sample, matrix);
  allocate_values(device, matrix);
  return matrix;
}

void fill(Device& device, const PackedMatrix& matrix, const Weights& weights, Index first,
          bool is_up) {
  const Index rows = weights.values.rows, lanes = device.kernels.lanes;
  require(first >= 0 && first <= matrix.outputs - rows && (matrix.gated || !is_up) &&
              weights.values.columns == matrix.inputs * size_of(matrix.type),
          "the weights must lie within the matrix, and be as wide");
  const std::array<Factors, 4> factors = factors_of(matrix, weights);
  for (const Factors& each : factors) {
    require(each.packed
                ? each.given.has_shape(rows, divide_up(matrix.inputs, each.reach) * each.size)
                : !each.given.data,
            "an output needs a scale for each group of inputs, and any steps for each block");
  }
  const auto copy_values = copier_of_values(matrix);
  device.threads.run(divide_up(rows, kOutputsPerTask), [&](Index task, int) {
    for (Index row = task * kOutputsPerTask; row < std::min(rows, (task + 1) * kOutputsPerTask);
         ++row) {
      const Place place = place_of(matrix, lanes, first + row, is_up);
      copy_values(matrix, weights.values.row(row), place);
      for (const Factors& each : factors) each.copy(matrix, row, place);
    }
  });
}

void round_weights(Device& device, View<const float> weights, View<const float> levels,
                   View<std::uint8_t> codes, View<float> scales) {
  require(!levels.data || levels.columns == 16, "there must be 16 levels");
  require(codes.has_shape(weights.rows, weights.columns) &&
              scales.has_shape(weights.rows, divide_up(weights.columns, kBlock)),
          "each weight needs a code, and each block a scale");
  device.threads.run(weights.rows, [&](Index row, int) {
    device.kernels.round_weights(weights.row(row), weights.columns, levels.data, codes.row(row),
                                 scales.row(row));
  });
}

}  // namespace pagewarden
