// The functions that read logits.
#include "handles.h"  // first, as Python.h must be

#include "../sampling.h"

namespace pagewarden {
namespace {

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

}  // namespace

PyMethodDef sampling_functions[] = {
    {"draw", guarded<py_draw>, METH_VARARGS, nullptr},
    {"summarize", guarded<py_summarize>, METH_VARARGS, nullptr},
    {},
};

}  // namespace pagewarden
