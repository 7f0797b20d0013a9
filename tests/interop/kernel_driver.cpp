// Runs the kernels without Python. The arguments name an instruction set, an operation and its
// sizes. Arrays arrive on stdin, end to end, and the result leaves on stdout.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "attention.h"
#include "delta_rule.h"
#include "low_rank.h"
#include "matrix.h"
#include "packing.h"
#include "rows.h"

using namespace pagewarden;

namespace {

Arena arrays;

template <class T>
View<T> allocate(Index rows, Index columns) {
  return {static_cast<T*>(arrays.allocate(rows * columns * sizeof(T))), rows, columns};
}

template <class T>
View<const T> read(Index rows, Index columns) {
  const View<T> array = allocate<T>(rows, columns);
  require(Index(std::fread(array.data, sizeof(T), rows * columns, stdin)) == rows * columns,
          "the input is too short");
  return {array.data, rows, columns};
}

void write(View<float> array) {
  std::fwrite(array.data, sizeof(float), array.rows * array.columns, stdout);
}

// Takes the width in bytes of each buffer, which is 0 for one that is absent.
template <class F>
Weights read_weights(Index outputs, const F& next) {
  const auto buffer = [&] {
    const Index width = next();
    return width ? read<std::uint8_t>(outputs, width) : View<const std::uint8_t>{};
  };
  return {buffer(), buffer(), buffer(), buffer(), buffer()};
}

}  // namespace

int main(int, char** arguments) {
#ifdef WITH_EMULATED_AMX
  const InstructionSet set{*++arguments, &avx512_kernels, &avx512_amx_products};
#else
  const InstructionSet set = find_instruction_set(*++arguments);
#endif
  const std::string operation = *++arguments;
  const auto next = [&] { return Index(std::atoll(*++arguments)); };
  const Index threads = next(), rows = next(), chunk = next();
  Device device(threads, set, false);

  const auto in_chunks = [&](View<const float> x, Index width, const auto& compute) {
    for (Index first = 0; first < rows; first += chunk) {
      const View<float> out = allocate<float>(std::min(chunk, rows - first), width);
      compute(first, View<const float>{x.row(first), out.rows, x.columns}, out);
      write(out);
    }
  };

  if (operation == "linear" || operation == "silu" || operation == "gelu") {
    const Index outputs = next(), inputs = next();
    Layout layout{NumberType(next()),
                  {NumberType(next()), int(next()), int(next()), next() > 0, {}, next(), next()},
                  {}};
    if (layout.coding.has_table)
      std::copy_n(read<std::uint8_t>(1, 16).data, 16, layout.coding.table);
    if (next()) layout.order = read<std::int32_t>(1, inputs);
    const Weights weights = read_weights(outputs, next);
    PackedMatrix matrix;
    Activation activation = Activation::none;
    if (operation != "linear") {
      const Weights up = read_weights(outputs, next);
      matrix = create_matrix(device, layout, weights, outputs, true, {});
      fill(device, matrix, up, 0, true);
      activation = operation == "gelu" ? Activation::gelu : Activation::silu;
    } else {
      matrix = create_matrix(device, layout, weights, outputs, false, read<float>(1, outputs));
    }
    fill(device, matrix, weights, 0, false);
    in_chunks(read<float>(rows, inputs), outputs,
              [&](Index, auto x, auto out) { multiply(device, matrix, x, out, 0, activation); });
  } else if (operation == "norm") {
    const Index width = next();
    const auto weight = read<float>(1, width);
    in_chunks(read<float>(rows, width), width, [&](Index, auto x, auto out) {
      add_norm(device, allocate<float>(x.rows, width), x, weight, 1e-5f, out);
    });
  } else if (operation == "factor") {
    const Index outputs = next(), inputs = next();
    const auto strips = read<std::uint8_t>(divide_up(outputs, kTileWidth), inputs * kTileWidth * 4);
    const Factor factor = create_factor(device, NumberType::float32, strips, outputs);
    in_chunks(read<float>(rows, inputs), outputs, [&](Index, auto x, auto out) {
      std::vector<const float*> from;
      std::vector<float*> to;
      for (Index row = 0; row < x.rows; ++row) {
        from.push_back(x.row(row));
        to.push_back(out.row(row));
      }
      device.kernels.add_product(factor, from.data(), to.data(), x.rows);
    });
  } else if (operation == "delta_rule") {
    const DeltaRule rule{next(), next(), next(), next(), next()};
    const Index heads = rule.value_heads, values = heads * rule.value_dim;
    const Index channels = 2 * rule.key_heads * rule.key_dim + values;
    const Pool pool({1, 1 << 20, false, 0, {}, 1, rule.key_dim * kTileWidth * 4, {{0, 0}}}, 1);
    const auto convolution = read<float>(rule.taps, channels);
    const auto rates = read<float>(1, heads), step_biases = read<float>(1, heads);
    const DeltaSpec spec{
        0, rule, convolution, rates, step_biases, read<float>(1, rule.value_dim), 1e-5f};
    in_chunks(read<float>(rows, channels + values + 2 * heads), values,
              [&](Index first, auto x, auto out) {
                const std::int32_t start = first, length = x.rows, states[2] = {};
                const Step step(pool,
                                {{&start, 1, 1}, {&length, 1, 1}, {}, {}, {states, 2, 1}, {}});
                recur(device, step, spec, x, out);
              });
  } else {
    const Index heads = next(), kv_heads = next(), dim = next(), page_size = next();
    const Index window = next(), int8 = next();
    const Index bytes = page_size * kv_heads * dim * 4;
    const Pool pool({page_size, bytes, int8 != 0, 1, {{0, {0, 0, kv_heads, dim}}}, 0, bytes, {}},
                    divide_up(rows, page_size));
    const auto pages = read<std::int32_t>(1, pool.pages);
    const auto cos = read<float>(rows, dim / 2), sin = read<float>(rows, dim / 2);
    const AttentionSpec spec{0, heads, kv_heads, dim, window, 0.25f, 0, true, cos, sin, {}, {}};
    in_chunks(read<float>(rows, (heads + 2 * kv_heads) * dim), heads * dim,
              [&](Index first, auto qkv, auto out) {
                const std::int32_t start = first, length = qkv.rows;
                const Step step(pool, {{&start, 1, 1}, {&length, 1, 1}, pages, {}, {}, {}});
                attend(device, step, spec, qkv, out);
              });
  }
}
