#include "matrix.h"

#include <algorithm>

namespace pagewarden {
namespace {

// A band of rows stays in L2 while the panels pass by.
constexpr Index kBandBytes = 384 << 10;
constexpr Index kFewestBandRows = 48, kMostBandRows = 144;
constexpr Index kRowsPerRounding = 4;
constexpr Index kSumsBytes = 2 * kMaxLanes * sizeof(float);  // for one row

// A band's rows times one panel is a task.
struct Bands {
  Index rows, count;
  Bands(Index all_rows, Index row_bytes, Index tile_rows) {
    const Index most = std::clamp(kBandBytes / row_bytes, kFewestBandRows, kMostBandRows);
    rows = std::min(all_rows, round_up(divide_up(all_rows, divide_up(all_rows, most)), tile_rows));
    count = divide_up(all_rows, rows);
  }
};

const FloatProducts& float_products(const Device& device, const PackedMatrix& matrix) {
  return matrix.type == NumberType::bfloat16 ? device.bfloat16_products : device.kernels.products;
}

Index rounded_blocks(const PackedMatrix& matrix) {
  return round_up(matrix.padded_inputs / kBlock, kPieceBlocks);
}

// Of a row, in the form that the matrix's kernel reads.
Index packed_row_bytes(const PackedMatrix& matrix) {
  return matrix.type == NumberType::codes ? rounded_blocks(matrix) * sizeof(RowBlock)
                                          : matrix.padded_inputs * sizeof(float);
}

Bands bands_of(const Device& device, const PackedMatrix& matrix, Index rows) {
  const bool has_codes = matrix.type == NumberType::codes;
  return {rows, packed_row_bytes(matrix),
          has_codes ? device.integer_products.tile_rows : device.kernels.tile_rows};
}

// Some rows of a multiplication, which have the tasks up to `end`.
struct Band : Multiplication {
  Index end;
  bool has(Index task) const { return task < end && task >= end - matrix->panels; }
};

void pack_band(const Device& device, const Band& band, void* packed) {
  const PackedMatrix& matrix = *band.matrix;
  if (matrix.type != NumberType::codes) {
    float_products(device, matrix)
        .pack_rows(matrix, band.x, band.rows, static_cast<float*>(packed));
    return;
  }
  for (Index row = 0; row < band.rows; ++row) {
    RowBlock* blocks = static_cast<RowBlock*>(packed) + row * kPieceBlocks;
    device.integer_products.round_row(matrix, band.x[row], blocks, band.rows * kPieceBlocks);
  }
}

// The threads share one rounding of the rows.
void multiply_codes(Device& device, const Multiplication& whole) {
  const IntegerProducts& products = device.integer_products;
  const PackedMatrix& matrix = *whole.matrix;
  const Bands bands = bands_of(device, matrix, whole.rows);

  // The rounded rows are [pieces, rows, kPieceBlocks].
  const Index sums_bytes = bands.rows * kSumsBytes;
  const Index all_sums_bytes = device.threads.size() * sums_bytes;
  std::byte* scratch =
      device.scratch.reserve<std::byte>(all_sums_bytes + whole.rows * packed_row_bytes(matrix));
  auto* rounded = reinterpret_cast<RowBlock*>(scratch + all_sums_bytes);
  const Index piece_stride = whole.rows * kPieceBlocks;
  device.threads.run(divide_up(whole.rows, kRowsPerRounding), [&](Index task, int) {
    const Index end = std::min(whole.rows, (task + 1) * kRowsPerRounding);
    for (Index row = task * kRowsPerRounding; row < end; ++row) {
      products.round_row(matrix, whole.x[row], rounded + row * kPieceBlocks, piece_stride);
    }
  });

  device.threads.run(bands.count * matrix.panels, [&](Index task, int thread) {
    const Index first = task / matrix.panels * bands.rows;
    products.multiply(matrix, {.packed_rows = rounded + first * kPieceBlocks,
                               .piece_stride = piece_stride,
                               .rows = std::min(bands.rows, whole.rows - first),
                               .panel = task % matrix.panels,
                               .activation = whole.activation,
                               .out = whole.out + first * whole.out_stride,
                               .out_stride = whole.out_stride,
                               .sums = reinterpret_cast<float*>(scratch + thread * sums_bytes)});
  });
}

}  // namespace

// Each thread packs a band for itself on reaching it, which needs no barrier.
void multiply_all(Device& device, std::span<const Multiplication> all) {
  std::vector<Band> bands;
  Index tasks = 0, thread_bytes = 0;
  for (const Multiplication& whole : all) {
    const Index rows = bands_of(device, *whole.matrix, whole.rows).rows;
    for (Index first = 0; first < whole.rows; first += rows) {
      Band& band = bands.emplace_back(Band{whole, tasks += whole.matrix->panels});
      band.x += first;
      band.rows = std::min(rows, whole.rows - first);
      band.out += first * whole.out_stride;
    }
    const Index bytes = rows * (kSumsBytes + packed_row_bytes(*whole.matrix));
    thread_bytes = std::max(thread_bytes, round_up(bytes, kSumsBytes));
  }
  std::byte* scratch = device.scratch.reserve<std::byte>(device.threads.size() * thread_bytes);
  std::vector<const Band*> packed_bands(device.threads.size());

  device.threads.run(tasks, [&](Index task, int thread) {
    const Band*& band = packed_bands[thread];
    std::byte* own = scratch + thread * thread_bytes;
    if (!band || !band->has(task)) {
      band = &*std::ranges::upper_bound(bands, task, {}, &Band::end);
      pack_band(device, *band, own + band->rows * kSumsBytes);
    }
    const PackedMatrix& matrix = *band->matrix;
    const auto kernel = matrix.type == NumberType::codes ? device.integer_products.multiply
                                                         : float_products(device, matrix).multiply;
    kernel(matrix, {.packed_rows = own + band->rows * kSumsBytes,
                    .piece_stride = band->rows * kPieceBlocks,
                    .rows = band->rows,
                    .panel = task - (band->end - matrix.panels),
                    .activation = band->activation,
                    .out = band->out,
                    .out_stride = band->out_stride,
                    .sums = reinterpret_cast<float*>(own)});
  });
}

void multiply(Device& device, const PackedMatrix& matrix, View<const float> x, View<float> out,
              Index column, Activation activation) {
  require(x.columns == matrix.inputs, "the rows must be as wide as the matrix's inputs");
  require(out.rows == x.rows && column >= 0 && column <= out.columns - matrix.outputs,
          "the output must have a row for each row, and room for the matrix's outputs");
  require(!matrix.gated || activation != Activation::none, "a gated matrix needs an activation");
  if (x.rows == 0) return;
  std::vector<const float*> rows(x.rows);
  for (Index row = 0; row < x.rows; ++row) rows[row] = x.row(row);
  const Multiplication whole{&matrix,           rows.data(), x.rows,
                             out.data + column, out.columns, activation};
  if (matrix.type == NumberType::codes) return multiply_codes(device, whole);
  multiply_all(device, {&whole, 1});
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
