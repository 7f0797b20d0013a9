// The functions that treat each row by itself.
#include "handles.h"  // first, as Python.h must be

#include "../rows.h"

namespace pagewarden {
namespace {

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
                 y = output.view()](const Step*) { add_norm(device, sum, x, gain, eps, y); });
}

PyObject* py_norm_heads(PyObject* arguments) {
  PyObject *handle, *gains, *qkv;
  float eps;
  parse(arguments, "OOfO", &handle, &gains, &eps, &qkv);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input weights(gains, "gains");
  const Output rows(qkv, "qkv");
  return launch(device, arguments, nullptr,
                [&device, eps, gain = weights.view(), x = rows.view()](const Step*) {
                  norm_heads(device, gain, eps, x);
                });
}

PyObject* py_add(PyObject* arguments) {
  PyObject *handle, *rows, *update;
  float scale;
  parse(arguments, "OOOf", &handle, &rows, &update, &scale);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Output output(rows, "rows");
  const Input input(update, "update");
  return launch(device, arguments, nullptr,
                [&device, scale, x = input.view(), y = output.view()](const Step*) {
                  add(device, y, x, scale);
                });
}

PyObject* py_gate(PyObject* arguments) {
  PyObject *handle, *gates, *values;
  const char* name;
  parse(arguments, "OOOs", &handle, &gates, &values, &name);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Activation activation = activation_named(name);
  const Input input(gates, "gates");
  const Output output(values, "values");
  return launch(device, arguments, nullptr,
                [&device, activation, x = input.view(), y = output.view()](const Step*) {
                  gate(device, x, activation, y);
                });
}

PyObject* py_soft_cap(PyObject* arguments) {
  PyObject *handle, *rows;
  float cap;
  parse(arguments, "OfO", &handle, &cap, &rows);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Output output(rows, "rows");
  return launch(device, arguments, nullptr,
                [&device, cap, y = output.view()](const Step*) { soft_cap(device, cap, y); });
}

PyObject* py_copy_columns(PyObject* arguments) {
  PyObject *handle, *rows, *out;
  Py_ssize_t first;
  parse(arguments, "OOnO", &handle, &rows, &first, &out);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input input(rows, "rows");
  const Output output(out, "out");
  return launch(device, arguments, nullptr,
                [&device, first, x = input.view(), y = output.view()](const Step*) {
                  copy_columns(device, x, first, y);
                });
}

}  // namespace

PyMethodDef rows_functions[] = {
    {"add_norm", guarded<py_add_norm>, METH_VARARGS, nullptr},
    {"norm_heads", guarded<py_norm_heads>, METH_VARARGS, nullptr},
    {"add", guarded<py_add>, METH_VARARGS, nullptr},
    {"gate", guarded<py_gate>, METH_VARARGS, nullptr},
    {"soft_cap", guarded<py_soft_cap>, METH_VARARGS, nullptr},
    {"copy_columns", guarded<py_copy_columns>, METH_VARARGS, nullptr},
    {},
};

}  // namespace pagewarden
