#include "matrix.h"

#include <algorithm>

namespace pagewarden {
namespace {

// A band of rows stays in L2 while the panels pass by.
constexpr Index kBandBytes = 384 << 10;
constexpr Index kFewestBandRows = 48, kMostBandRows = 144;
constexpr Index kRowsPerRounding = 4;

// A band's rows times one panel is a task.
struct Bands {
  Index rows, count;
  Bands(Index all_rows, Index row_bytes, Index tile_rows) {
    const Index most = std::clamp(kBandBytes / row_bytes, kFewestBandRows, kMostBandRows);
    rows = std::min(all_rows, round_up(divide_up(all_rows, divide_up(all_rows, most)), tile_rows));
    count = divide_up(all_rows, rows);
  }

  // The task's part of the whole product.
  Product part(Product whole, Index task, Index panels) const {
    const Index first = task / panels * rows;
    whole.rows = std::min(rows, whole.rows - first);
    whole.panel = task % panels;
    whole.out += first * whole.out_stride;
    return whole;
  }
};

void multiply_floats(Device& device, const PackedMatrix& matrix, View<const float> x,
                     const Product& whole) {
  const FloatProducts& products =
      matrix.type == NumberType::bfloat16 ? device.bfloat16_products : device.kernels.products;
  const Bands bands(x.rows, matrix.padded_inputs * sizeof(float), device.kernels.tile_rows);

  // Each thread packs a band for itself on reaching it, which needs no barrier.
  const Index packed_size = bands.rows * matrix.padded_inputs;
  const Index thread_size = packed_size + bands.rows * 2 * kMaxLanes;
  float* scratch = device.scratch.reserve<float>(device.threads.size() * thread_size);
  std::vector<Index> packed_band(device.threads.size(), -1);

  device.threads.run(bands.count * matrix.panels, [&](Index task, int thread) {
    Product product = bands.part(whole, task, matrix.panels);
    float* packed = scratch + thread * thread_size;
    if (const Index band = task / matrix.panels; packed_band[thread] != band) {
      products.pack_rows(matrix, x.row(band * bands.rows), product.rows, packed);
      packed_band[thread] = band;
    }
    product.packed_rows = packed;
    product.sums = packed + packed_size;
    products.multiply(matrix, product);
  });
}

void multiply_codes(Device& device, const PackedMatrix& matrix, View<const float> x,
                    Product whole) {
  const IntegerProducts& products = device.integer_products;
  const Index blocks = round_up(matrix.padded_inputs / kBlock, kPieceBlocks);
  const Bands bands(x.rows, blocks * sizeof(RowBlock), products.tile_rows);

  // The rounded rows are [pieces, rows, kPieceBlocks].
  const Index sums_bytes = bands.rows * 2 * kMaxLanes * sizeof(float);
  const Index all_sums_bytes = device.threads.size() * sums_bytes;
  std::byte* scratch =
      device.scratch.reserve<std::byte>(all_sums_bytes + x.rows * blocks * sizeof(RowBlock));
  auto* rounded = reinterpret_cast<RowBlock*>(scratch + all_sums_bytes);
  whole.piece_stride = x.rows * kPieceBlocks;
  device.threads.run(divide_up(x.rows, kRowsPerRounding), [&](Index task, int) {
    const Index end = std::min(x.rows, (task + 1) * kRowsPerRounding);
    for (Index row = task * kRowsPerRounding; row < end; ++row) {
      products.round_row(matrix, x.row(row), rounded + row * kPieceBlocks, whole.piece_stride);
    }
  });

  device.threads.run(bands.count * matrix.panels, [&](Index task, int thread) {
    Product product = bands.part(whole, task, matrix.panels);
    product.packed_rows = rounded + task / matrix.panels * bands.rows * kPieceBlocks;
    product.sums = reinterpret_cast<float*>(scratch + thread * sums_bytes);
    products.multiply(matrix, product);
  });
}

}  // namespace

void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              Index column, Activation activation) {
  require(x.columns == matrix.inputs, "the rows must be as wide as the matrix's inputs");
  require(out.rows == x.rows && column >= 0 && column <= out.columns - matrix.outputs,
          "the output must have a row for each row, and room for the matrix's outputs");
  require(!matrix.gated || activation != Activation::none, "a gated matrix needs an activation");
  if (x.rows == 0) return;
  Product whole{};
  whole.rows = x.rows;
  whole.activation = activation;
  whole.out = out.data + column;
  whole.out_stride = out.columns;
  if (matrix.type == NumberType::codes) return multiply_codes(device, matrix, x, whole);
  multiply_floats(device, matrix, x, whole);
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
  const auto read_output = matrix.type == NumberType::codes ? device.integer_products.read_output
                                                            : device.kernels.read_output;
  device.threads.run(out.rows, [&](Index row, int) {
    read_output(matrix, tokens[row], out.row(row));
    for (Index i = 0; i < out.columns; ++i) out.row(row)[i] *= scale;
  });
}

}  // namespace pagewarden
