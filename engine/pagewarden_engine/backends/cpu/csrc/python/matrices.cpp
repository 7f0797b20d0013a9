// The functions that pack weights, and multiply by them.
#include "handles.h"  // first, as Python.h must be

#include "../low_rank.h"
#include "../matrix.h"
#include "../mixture.h"
#include "../packing.h"

namespace pagewarden {
namespace {

struct MatrixHandle {
  static constexpr char kName[] = "pagewarden matrix";
  std::shared_ptr<Device> device;
  PackedMatrix matrix;
};

struct MixtureHandle {
  static constexpr char kName[] = "pagewarden mixture";
  std::shared_ptr<Device> device;
  Mixture mixture;
};

struct UpdatesHandle {
  static constexpr char kName[] = "pagewarden update list";
  std::shared_ptr<Device> device;
  Updates updates;
};

NumberType number_type(std::string_view name) {
  if (name == "bfloat16") return NumberType::bfloat16;
  if (name == "float16") return NumberType::float16;
  if (name == "float32") return NumberType::float32;
  if (name == "float8_e4m3fn") return NumberType::float8;
  require(name == "uint8", "weights must be bfloat16, float16 or float32, or be quantized");
  return NumberType::codes;
}

// A Weight's tuple of buffers.
struct WeightArrays {
  explicit WeightArrays(PyObject* tuple)
      : values(item(tuple, 0), "values"),
        scales(Bytes::optional(item(tuple, 1), "scales")),
        steps(Bytes::optional(item(tuple, 2), "steps")),
        min_scales(Bytes::optional(item(tuple, 3), "min_scales")),
        min_steps(Bytes::optional(item(tuple, 4), "min_steps")) {}

  static PyObject* item(PyObject* tuple, Py_ssize_t index) {
    if (PyObject* found = PyTuple_GetItem(tuple, index)) return found;
    throw PythonError{};
  }

  const Bytes values, scales, steps, min_scales, min_steps;
  const Weights views{values, scales, steps, min_scales, min_steps};
};

PyObject* py_create_matrix(PyObject* arguments) {
  PyObject *handle, *order, *sample, *bias;
  const char *type, *scale_type, *table;
  Py_ssize_t table_size, block, group, outputs;
  int bits, zero, gated;
  parse(arguments, "O(ssiiy#nn)OOnpO", &handle, &type, &scale_type, &bits, &zero, &table,
        &table_size, &block, &group, &order, &sample, &outputs, &gated, &bias);
  require(table_size == 0 || table_size == 16, "a table has 16 entries");
  const std::shared_ptr<Device>& device = unwrap<DeviceHandle>(handle).device;
  const auto inputs = Integers::optional(order, "order");
  const auto biases = Floats::optional(bias, "bias");
  Layout layout{number_type(type),
                {number_type(scale_type), bits, zero, table_size > 0, {}, block, group},
                inputs};
  std::copy_n(table, table_size, layout.coding.table);
  const WeightArrays arrays(sample);
  const PackedMatrix matrix = compute(*device, [&] {
    return create_matrix(*device, layout, arrays.views, outputs, gated, biases);
  });
  return wrap(new MatrixHandle{device, matrix});
}

PyObject* py_fill(PyObject* arguments) {
  PyObject *handle, *weights;
  Py_ssize_t first;
  int is_up;
  parse(arguments, "OOnp", &handle, &weights, &first, &is_up);
  const MatrixHandle& packed = unwrap<MatrixHandle>(handle);
  const WeightArrays arrays(weights);
  compute(*packed.device, [&] { fill(*packed.device, packed.matrix, arrays.views, first, is_up); });
  Py_RETURN_NONE;
}

PyObject* py_round_weights(PyObject* arguments) {
  PyObject *handle, *weights, *levels, *codes, *scales;
  parse(arguments, "OOOOO", &handle, &weights, &levels, &codes, &scales);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input input(weights, "weights");
  const auto table = Floats::optional(levels, "levels");
  const Array<std::uint8_t, 2> found(codes, "codes");
  const Output output(scales, "scales");
  compute(device, [&] { round_weights(device, input, table, found, output); });
  Py_RETURN_NONE;
}

PyObject* py_multiply(PyObject* arguments) {
  PyObject *handle, *rows, *out;
  Py_ssize_t column = 0;
  const char* name = "";
  parse(arguments, "OOO|ns", &handle, &rows, &out, &column, &name);
  const Activation activation = activation_named(name);
  const MatrixHandle& packed = unwrap<MatrixHandle>(handle);
  const Input input(rows, "rows");
  const Output output(out, "out");
  return launch(*packed.device, arguments, nullptr,
                [&packed, column, activation, x = input.view(), y = output.view()](const Step*) {
                  multiply(*packed.device, packed.matrix, x, y, column, activation);
                });
}

PyObject* py_embed(PyObject* arguments) {
  PyObject *handle, *tokens, *out;
  float scale;
  parse(arguments, "OfOO", &handle, &scale, &tokens, &out);
  const MatrixHandle& packed = unwrap<MatrixHandle>(handle);
  const Integers ids(tokens, "tokens");
  const Output output(out, "out");
  return launch(*packed.device, arguments, nullptr,
                [&packed, scale, x = ids.view(), y = output.view()](const Step*) {
                  embed(*packed.device, packed.matrix, scale, x, y);
                });
}

PyObject* py_create_mixture(PyObject* arguments) {
  PyObject *router, *scales, *experts;
  Py_ssize_t per_token;
  int renormalized;
  const char* activation;
  parse(arguments, "OOOnps", &router, &scales, &experts, &per_token, &renormalized, &activation);
  const std::shared_ptr<Device>& device = unwrap<MatrixHandle>(router).device;
  const auto matrix = [&](PyObject* handle) {
    require(unwrap<MatrixHandle>(handle).device == device, "a mixture must keep to one device");
    return unwrap<MatrixHandle>(handle).matrix;
  };
  Mixture mixture{
      matrix(router), {}, {}, per_token, renormalized != 0, activation_named(activation)};
  const auto factors = Floats::optional(scales, "scales");
  mixture.scales.assign(factors.data, factors.data + factors.columns);
  for_each(experts, [&](PyObject* expert) {
    PyObject *gate, *up, *down;
    parse(expert, "OOO", &gate, &up, &down);
    mixture.experts.push_back(
        {matrix(gate), up == Py_None ? std::nullopt : std::optional(matrix(up)), matrix(down)});
  });
  check_mixture(mixture);
  return wrap(new MixtureHandle{device, std::move(mixture)});
}

PyObject* py_mix(PyObject* arguments) {
  PyObject *handle, *rows, *routed, *out;
  parse(arguments, "OOOO", &handle, &rows, &routed, &out);
  const MixtureHandle& own = unwrap<MixtureHandle>(handle);
  const Input input(rows, "rows"), to_route(routed, "routed");
  const Output output(out, "out");
  return launch(*own.device, arguments, nullptr,
                [&own, x = input.view(), r = to_route.view(), y = output.view()](const Step*) {
                  mix(*own.device, own.mixture, x, r, y);
                });
}

PyObject* py_create_updates(PyObject* arguments) {
  PyObject *handle, *list;
  parse(arguments, "OO", &handle, &list);
  const std::shared_ptr<Device>& device = unwrap<DeviceHandle>(handle).device;
  const auto factor = [&](PyObject* tuple) {
    const char* type;
    PyObject* strips;
    Py_ssize_t outputs;
    parse(tuple, "sOn", &type, &strips, &outputs);
    const Bytes bytes(strips, "strips");
    return compute(*device,
                   [&] { return create_factor(*device, number_type(type), bytes, outputs); });
  };
  Updates updates;
  for_each(list, [&](PyObject* update) {
    Py_ssize_t adapter, column;
    PyObject *down, *up;
    parse(update, "nnOO", &adapter, &column, &down, &up);
    updates.add(adapter, {column, factor(down), factor(up)});
  });
  return wrap(new UpdatesHandle{device, std::move(updates)});
}

PyObject* py_adapt(PyObject* arguments) {
  PyObject *handle, *batch, *rows, *product;
  int on_wanted;
  parse(arguments, "OpOOO", &handle, &on_wanted, &batch, &rows, &product);
  const UpdatesHandle& own = unwrap<UpdatesHandle>(handle);
  const Input input(rows, "rows");
  const Output output(product, "product");
  return launch(*own.device, arguments, &unwrap<StepHandle>(batch).step,
                [&own, on_wanted, x = input.view(), y = output.view()](const Step* step) {
                  adapt(*own.device, own.updates, on_wanted ? step->wanted_rows : step->all_rows, x,
                        y);
                });
}

}  // namespace

PyMethodDef matrices_functions[] = {
    {"create_matrix", guarded<py_create_matrix>, METH_VARARGS, nullptr},
    {"fill", guarded<py_fill>, METH_VARARGS, nullptr},
    {"round_weights", guarded<py_round_weights>, METH_VARARGS, nullptr},
    {"multiply", guarded<py_multiply>, METH_VARARGS, nullptr},
    {"embed", guarded<py_embed>, METH_VARARGS, nullptr},
    {"create_mixture", guarded<py_create_mixture>, METH_VARARGS, nullptr},
    {"mix", guarded<py_mix>, METH_VARARGS, nullptr},
    {"create_updates", guarded<py_create_updates>, METH_VARARGS, nullptr},
    {"adapt", guarded<py_adapt>, METH_VARARGS, nullptr},
    {},
};

}  // namespace pagewarden
