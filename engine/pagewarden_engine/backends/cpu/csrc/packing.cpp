#include "packing.h"

#include <algorithm>
#include <cstring>

namespace pagewarden {
namespace {

using Buffer = View<const std::uint8_t>;

Index size_of(NumberType type) {
  if (type == NumberType::float32) return 4;
  return type == NumberType::bfloat16 || type == NumberType::float16 ? 2 : 1;
}

class Packer {
 public:
  Packer(Device& device, const Weights& weights, const Weights* up, PackedMatrix& matrix)
      : device_(device), weights_(weights), up_(up), matrix_(matrix) {}

  template <class T>
  void floats() {
    const Index panel_stride = matrix_.padded_inputs / kStreams * width_ * sizeof(T);
    std::uint8_t* packed = allocate_streams(kStreams, matrix_.panels * panel_stride);
    const bool in_pairs = matrix_.type == NumberType::bfloat16;
    const Index inputs = matrix_.inputs, stride = matrix_.stream_stride, width = width_;
    for_each_output([=](const Weights& source, Index output, Index panel, Index column) {
      const std::uint8_t* from = source.values.row(output);
      for (Index i = 0; i < inputs; i += kStreamInputs) {
        std::uint8_t* to = packed + i / kStreamInputs % kStreams * stride + panel * panel_stride +
                           i / kInputStep * kStreamInputs * width * sizeof(T);
        for (Index j = 0; j < kStreamInputs && i + j < inputs; ++j) {
          const Index place = in_pairs ? 2 * column + j : j * width + column;
          std::memcpy(to + place * sizeof(T), from + (i + j) * sizeof(T), sizeof(T));
        }
      }
    });
  }

  // Into the layout that kernels/codes.h describes.
  template <int Bits>
  void codes() {
    constexpr int kLow = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHigh = Bits - kLow;
    const Index blocks = matrix_.padded_inputs / kBlock, pair_bytes = width_ * 4;
    std::uint8_t* packed = allocate_streams(
        kCodeStreams, divide_up(matrix_.panels * blocks, kCodeStreams) * Bits * pair_bytes);
    const Index inputs = matrix_.inputs, stride = matrix_.stream_stride;
    for_each_output([=](const Weights& source, Index output, Index panel, Index column) {
      for (Index block = 0; block < blocks; ++block) {
        std::uint32_t words[kBlock / 4] = {}, planes[Bits] = {};
        const std::uint8_t* from = source.values.row(output) + block * kBlock;
        if (const Index left = inputs - block * kBlock; left < kBlock) {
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
        const std::uint64_t index = panel * blocks + block;
        std::uint8_t* to = packed + index % kCodeStreams * stride +
                           index / kCodeStreams * Bits * pair_bytes + column * 4;
        for (int i = 0; i < Bits; ++i) std::memcpy(to + i * pair_bytes, planes + i, 4);
      }
    });
  }

  // As [panels, one for each `reach` inputs, 2 * lanes], or null if the weights have none.
  template <class T>
  const std::uint8_t* factors(Buffer Weights::* member, Index reach) {
    const Index given = divide_up(matrix_.inputs, reach), width = width_;
    const Index count =
        matrix_.type == NumberType::codes ? divide_up(matrix_.padded_inputs, reach) : given;
    require(!up_ || !(up_->*member).data == !(weights_.*member).data,
            "gate and up must have the same factors");
    if (!(weights_.*member).data) return nullptr;
    for (const Weights* source : {&weights_, up_ ? up_ : &weights_}) {
      require((source->*member).has_shape(matrix_.outputs, given * sizeof(T)),
              "an output needs a scale for each group of inputs, and any steps for each block");
    }
    auto* packed = static_cast<std::uint8_t*>(
        device_.weights.allocate(matrix_.panels * count * width * sizeof(T)));
    for_each_output([=](const Weights& source, Index output, Index panel, Index column) {
      for (Index i = 0; i < given; ++i) {
        std::memcpy(packed + ((panel * count + i) * width + column) * sizeof(T),
                    (source.*member).row(output) + i * sizeof(T), sizeof(T));
      }
    });
    return packed;
  }

 private:
  // Streams start evenly spread over 4 KiB, or they would compete for the same sets of L1.
  std::uint8_t* allocate_streams(Index streams, Index bytes) {
    matrix_.stream_stride = round_up(bytes, 4096) + 4096 / streams;
    void* packed = device_.weights.allocate(streams * matrix_.stream_stride);
    matrix_.weights = static_cast<std::uint8_t*>(packed);
    return static_cast<std::uint8_t*>(packed);
  }

  // Calls f(source, output, panel, column) to say where each output of the weights and up goes.
  template <class F>
  void for_each_output(const F& f) {
    const Index lanes = width_ / 2;
    device_.threads.run(matrix_.panels, [&](Index panel, int) {
      for (Index half = 0; half < 2; ++half) {
        const Index first = (up_ ? panel : 2 * panel + half) * lanes;
        for (Index lane = 0; lane < std::min(lanes, matrix_.outputs - first); ++lane) {
          f(up_ && half == 1 ? *up_ : weights_, first + lane, panel, half * lanes + lane);
        }
      }
    });
  }

  Device& device_;
  const Weights& weights_;
  const Weights* up_;
  PackedMatrix& matrix_;
  const Index width_ = 2 * device_.kernels.lanes;
};

void pack_values(Packer& packer, const PackedMatrix& matrix) {
  if (matrix.type != NumberType::codes) {
    if (size_of(matrix.type) == 4) return packer.floats<std::uint32_t>();
    return size_of(matrix.type) == 2 ? packer.floats<std::uint16_t>() : packer.floats<char>();
  }
  // clang-format off
  switch (matrix.coding.bits) {
    case 2: return packer.codes<2>();
    case 3: return packer.codes<3>();
    case 4: return packer.codes<4>();
    case 5: return packer.codes<5>();
    case 6: return packer.codes<6>();
    default: return packer.codes<8>();
  }
  // clang-format on
}

void pack_factors(Packer& packer, PackedMatrix& matrix) {
  Coding& coding = matrix.coding;
  const bool has_codes = matrix.type == NumberType::codes;
  require(coding.bits >= 2 && coding.bits <= 8 && coding.bits != 7 &&
              (!coding.has_table || coding.bits == 4) && coding.zero >= 0 && coding.zero < 256,
          "codes have 2 to 6 or 8 bits, or 4 with a table, and a zero below 256");
  require((coding.block == kBlock || coding.block == kBlock / 2) && coding.group > 0 &&
              coding.group % coding.block == 0,
          "a block is 16 or 32 inputs, and a group is whole blocks");
  require(size_of(coding.scale_type) > 1, "scales must be bfloat16, float16 or float32");
  coding.largest = coding.has_table ? *std::max_element(coding.table, coding.table + 16)
                                    : (1 << coding.bits) - 1;

  const auto scales = [&](Buffer Weights::* member) {
    return size_of(coding.scale_type) == 4 ? packer.factors<float>(member, coding.group)
                                           : packer.factors<Half>(member, coding.group);
  };
  const auto steps = [&](Buffer Weights::* member) {
    return reinterpret_cast<const std::int8_t*>(packer.factors<char>(member, coding.block));
  };
  matrix.scales = scales(&Weights::scales);
  matrix.steps = steps(&Weights::steps);
  matrix.min_scales = scales(&Weights::min_scales);
  matrix.min_steps = steps(&Weights::min_steps);
  if (matrix.min_steps && !matrix.min_scales) matrix.min_scales = matrix.scales;
  require(matrix.scales, "quantized weights need scales");
  require(has_codes || !(matrix.steps || matrix.min_scales), "float8 weights take only scales");
}

template <class T>
const T* copy_padded(Device& device, View<const T> from, Index count) {
  if (!from.data) return nullptr;
  T* copy = static_cast<T*>(device.weights.allocate(count * sizeof(T)));
  std::copy_n(from.data, from.columns, copy);
  return copy;
}

}  // namespace

PackedMatrix pack(Device& device, const Layout& layout, const Weights& weights, const Weights* up,
                  View<const float> bias) {
  const Buffer values = weights.values;
  const Index lanes = device.kernels.lanes, inputs = values.columns / size_of(layout.type);
  const bool has_codes = layout.type == NumberType::codes;
  require(values.rows > 0 && inputs > 0, "a matrix must not be empty");
  require(!up || up->values.has_shape(values.rows, values.columns),
          "gate and up must have the same shape");
  require(!bias.data || !up, "a gated matrix takes no bias");
  require(!bias.data || bias.columns == values.rows, "the bias must have one value an output");
  require(!layout.order.data || (has_codes && layout.order.columns == inputs),
          "only codes have an order, which names each input");

  PackedMatrix matrix{};
  matrix.type = layout.type;
  matrix.gated = up != nullptr;
  matrix.inputs = inputs;
  matrix.padded_inputs = round_up(inputs, has_codes ? kBlock : kInputStep);
  matrix.outputs = values.rows;
  matrix.panels = divide_up(values.rows, up ? lanes : 2 * lanes);
  matrix.coding = layout.coding;
  matrix.bias = copy_padded(device, bias, matrix.panels * 2 * lanes);
  matrix.order = copy_padded(device, layout.order, inputs);
  for (Index i = 0; matrix.order && i < inputs; ++i) {
    require(matrix.order[i] >= 0 && matrix.order[i] < inputs, "the order names an absent input");
  }
  Packer packer(device, weights, up, matrix);
  if (size_of(layout.type) == 1) pack_factors(packer, matrix);
  pack_values(packer, matrix);
  return matrix;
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
