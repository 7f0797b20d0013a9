// The _kernels extension: its devices, its recordings, and the list of its other functions.
#include "handles.h"  // first, as Python.h must be

#include <utility>

namespace pagewarden {
namespace {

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
  PyObject *handle, *batch;
  parse(arguments, "OO", &handle, &batch);
  const RecordingHandle& recorded = unwrap<RecordingHandle>(handle);
  const Step& step = unwrap<StepHandle>(batch).step;
  compute(*recorded.device, [&] {
    for (const auto& call : recorded.calls) call(&step);
  });
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"instruction_sets", guarded<py_instruction_sets>, METH_NOARGS, nullptr},
    {"create_device", guarded<py_create_device>, METH_VARARGS, nullptr},
    {"record", guarded<py_record>, METH_VARARGS, nullptr},
    {"replay", guarded<py_replay>, METH_VARARGS, nullptr},
    {},
};

int add_functions(PyObject* module) {
  for (auto* each : {matrices_functions, rows_functions, sampling_functions, steps_functions}) {
    if (PyModule_AddFunctions(module, each) != 0) return -1;
  }
  return 0;
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_functions)}, {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods, slots, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace pagewarden

PyMODINIT_FUNC PyInit__kernels() { return PyModuleDef_Init(&pagewarden::definition); }
