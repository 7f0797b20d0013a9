// The _kernels extension. _kernels.pyi describes its functions.
#include "python.h"  // first, as Python.h must be

#include <algorithm>
#include <functional>
#include <utility>

#include "attention.h"
#include "matrix.h"
#include "packing.h"
#include "routing.h"
#include "sampling.h"

namespace pagewarden {
namespace {

using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Floats = Array<const float, 1>;
using Bytes = Array<const std::uint8_t, 2>;
using Integers = Array<const std::int32_t, 1>;

// Each handle keeps alive what it points into.
struct DeviceHandle {
  static constexpr char kName[] = "pagewarden device";
  std::shared_ptr<Device> device;
};

struct MatrixHandle {
  static constexpr char kName[] = "pagewarden matrix";
  std::shared_ptr<Device> device;
  PackedMatrix matrix;
};

struct PoolHandle {
  static constexpr char kName[] = "pagewarden pool";
  std::shared_ptr<Pool> pool;
};

struct SpansHandle {
  static constexpr char kName[] = "pagewarden span list";
  std::shared_ptr<Pool> pool;
  Spans spans;
};

// Calls that can be made again without Python, on the same arrays but over other spans.
struct RecordingHandle {
  static constexpr char kName[] = "pagewarden recording";
  std::shared_ptr<Device> device;
  std::vector<std::function<void(const Spans*)>> calls;
  std::vector<Reference> arguments;  // they own what the calls point into
};

thread_local RecordingHandle* recording = nullptr;

// Runs an operation, and adds it to the recording if one is being made.
template <class F>
PyObject* launch(Device& device, PyObject* arguments, const Spans* step, const F& call) {
  compute(device, [&] { call(step); });
  if (recording) {
    require(recording->device.get() == &device, "a recording must keep to one device");
    recording->arguments.emplace_back(Py_NewRef(arguments));
    recording->calls.emplace_back(call);
  }
  Py_RETURN_NONE;
}

PyObject* py_instruction_sets(PyObject*) {
  const std::vector<InstructionSet> supported = supported_instruction_sets();
  PyObject* names = PyTuple_New(supported.size());
  for (std::size_t i = 0; names && i < supported.size(); ++i) {
    PyObject* name = PyUnicode_FromString(supported[i].name);
    if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* py_create_device(PyObject* arguments) {
  Py_ssize_t threads;
  const char* instruction_set;
  int bfloat16_rows = false;
  parse(arguments, "ns|p", &threads, &instruction_set, &bfloat16_rows);
  return wrap(new DeviceHandle{
      std::make_shared<Device>(threads, find_instruction_set(instruction_set), bfloat16_rows)});
}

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
  const char* given = "";
  parse(arguments, "OOO|ns", &handle, &rows, &out, &column, &given);
  const std::string_view name = given;
  require(name.empty() || name == "silu" || name == "gelu_tanh", "the activation is not known");
  const Activation activation = name.empty()     ? Activation::none
                                : name == "silu" ? Activation::silu
                                                 : Activation::gelu;
  const MatrixHandle& packed = unwrap<MatrixHandle>(handle);
  const Input input(rows, "rows");
  const Output output(out, "out");
  return launch(*packed.device, arguments, nullptr,
                [&packed, column, activation, x = input.view(), y = output.view()](const Spans*) {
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
                [&packed, scale, x = ids.view(), y = output.view()](const Spans*) {
                  embed(*packed.device, packed.matrix, scale, x, y);
                });
}

PyObject* py_add_norm(PyObject* arguments) {
  PyObject *handle, *residual, *update, *weight, *out;
  float eps;
  parse(arguments, "OOfOOO", &handle, &weight, &eps, &residual, &update, &out);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Output sums(residual, "residual"), output(out, "out");
  const auto updates = Input::optional(update, "update");
  const Floats weights(weight, "weight");
  return launch(device, arguments, nullptr,
                [&device, eps, sum = sums.view(), x = updates.view(), gain = weights.view(),
                 y = output.view()](const Spans*) { add_norm(device, sum, x, gain, eps, y); });
}

PyObject* py_norm_heads(PyObject* arguments) {
  PyObject *handle, *gains, *qkv;
  float eps;
  parse(arguments, "OOfO", &handle, &gains, &eps, &qkv);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input weights(gains, "gains");
  const Output rows(qkv, "qkv");
  return launch(device, arguments, nullptr,
                [&device, eps, gain = weights.view(), x = rows.view()](const Spans*) {
                  norm_heads(device, gain, eps, x);
                });
}

PyObject* py_route(PyObject* arguments) {
  PyObject *handle, *logits, *picks, *shares;
  int renormalized;
  parse(arguments, "OOpOO", &handle, &logits, &renormalized, &picks, &shares);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input input(logits, "logits");
  const Array<std::int32_t, 2> ids(picks, "picks");
  const Output output(shares, "shares");
  compute(device, [&] { route(device, input, renormalized, ids, output); });
  Py_RETURN_NONE;
}

PyObject* py_draw(PyObject* arguments) {
  PyObject *handle, *scores, *rows, *ceilings, *settings, *tokens, *checks;
  parse(arguments, "OOOOOOO", &handle, &scores, &rows, &ceilings, &settings, &tokens, &checks);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input input(scores, "scores");
  const Integers wanted(rows, "rows");
  const Floats highest(ceilings, "ceilings");
  const Array<const double, 2> options(settings, "settings");
  const Array<std::int32_t, 1> ids(tokens, "tokens");
  const Output output(checks, "checks");
  compute(device, [&] { draw(device, {input, wanted, highest}, options, ids, output); });
  Py_RETURN_NONE;
}

PyObject* py_summarize(PyObject* arguments) {
  PyObject *handle, *logits, *rows, *ceilings, *normalizers, *likeliest;
  parse(arguments, "OOOOOO", &handle, &logits, &rows, &ceilings, &normalizers, &likeliest);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input input(logits, "logits");
  const Integers wanted(rows, "rows");
  const Floats highest(ceilings, "ceilings");
  const Output output(normalizers, "normalizers");
  const Array<std::int32_t, 2> ids(likeliest, "likeliest");
  compute(device, [&] { summarize(device, {input, wanted, highest}, output, ids); });
  Py_RETURN_NONE;
}

PyObject* py_create_pool(PyObject* arguments) {
  Py_ssize_t layers, pages, page_size, kv_heads, head_dim;
  int int8;
  parse(arguments, "nnnnnp", &layers, &pages, &page_size, &kv_heads, &head_dim, &int8);
  return wrap(
      new PoolHandle{std::make_shared<Pool>(layers, pages, page_size, kv_heads, head_dim, int8)});
}

PyObject* py_check_spans(PyObject* arguments) {
  PyObject *handle, *starts, *lengths, *page_tables;
  parse(arguments, "OOOO", &handle, &starts, &lengths, &page_tables);
  const std::shared_ptr<Pool>& pool = unwrap<PoolHandle>(handle).pool;
  return wrap(
      new SpansHandle{pool, Spans(*pool, Integers(starts, "starts"), Integers(lengths, "lengths"),
                                  Array<const std::int32_t, 2>(page_tables, "page_tables"))});
}

PyObject* py_attend(PyObject* arguments) {
  PyObject *handle, *spans, *cos, *sin, *qkv, *out;
  Py_ssize_t layer, heads, kv_heads, head_dim, window;
  float scale;
  parse(arguments, "OnnnnnfOOOOO", &handle, &layer, &heads, &kv_heads, &head_dim, &window, &scale,
        &cos, &sin, &spans, &qkv, &out);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Spans& step = unwrap<SpansHandle>(spans).spans;
  const Input cosines(cos, "cos"), sines(sin, "sin"), input(qkv, "qkv");
  const Output output(out, "out");
  const AttentionSpec spec{layer, heads, kv_heads, head_dim, window, scale, cosines, sines};
  return launch(device, arguments, &step,
                [&device, spec, x = input.view(), y = output.view()](const Spans* present) {
                  attend(device, *present, spec, x, y);
                });
}

PyObject* py_record(PyObject* arguments) {
  PyObject *device, *function;
  parse(arguments, "OO", &device, &function);
  RecordingHandle made{unwrap<DeviceHandle>(device).device, {}, {}};
  RecordingHandle* const outer = std::exchange(recording, &made);
  const Reference result(PyObject_CallNoArgs(function));
  recording = outer;
  return result ? wrap(new RecordingHandle(std::move(made))) : nullptr;
}

PyObject* py_replay(PyObject* arguments) {
  PyObject *handle, *spans;
  parse(arguments, "OO", &handle, &spans);
  const RecordingHandle& recorded = unwrap<RecordingHandle>(handle);
  const Spans& step = unwrap<SpansHandle>(spans).spans;
  compute(*recorded.device, [&] {
    for (const auto& call : recorded.calls) call(&step);
  });
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"instruction_sets", guarded<py_instruction_sets>, METH_NOARGS, nullptr},
    {"create_device", guarded<py_create_device>, METH_VARARGS, nullptr},
    {"create_matrix", guarded<py_create_matrix>, METH_VARARGS, nullptr},
    {"fill", guarded<py_fill>, METH_VARARGS, nullptr},
    {"round_weights", guarded<py_round_weights>, METH_VARARGS, nullptr},
    {"multiply", guarded<py_multiply>, METH_VARARGS, nullptr},
    {"embed", guarded<py_embed>, METH_VARARGS, nullptr},
    {"add_norm", guarded<py_add_norm>, METH_VARARGS, nullptr},
    {"norm_heads", guarded<py_norm_heads>, METH_VARARGS, nullptr},
    {"route", guarded<py_route>, METH_VARARGS, nullptr},
    {"draw", guarded<py_draw>, METH_VARARGS, nullptr},
    {"summarize", guarded<py_summarize>, METH_VARARGS, nullptr},
    {"create_pool", guarded<py_create_pool>, METH_VARARGS, nullptr},
    {"check_spans", guarded<py_check_spans>, METH_VARARGS, nullptr},
    {"attend", guarded<py_attend>, METH_VARARGS, nullptr},
    {"record", guarded<py_record>, METH_VARARGS, nullptr},
    {"replay", guarded<py_replay>, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace pagewarden

PyMODINIT_FUNC PyInit__kernels() { return PyModuleDef_Init(&pagewarden::definition); }
