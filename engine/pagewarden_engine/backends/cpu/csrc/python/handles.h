// What the extension's functions share. _kernels.pyi describes those.
#pragma once

#include "objects.h"  // first, as Python.h must be

#include <functional>

#include "../step.h"

namespace pagewarden {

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

struct StepHandle {
  static constexpr char kName[] = "pagewarden step";
  std::shared_ptr<Pool> pool;
  Step step;
};

// Calls that can be made again without Python, on the same arrays but for another step.
struct RecordingHandle {
  static constexpr char kName[] = "pagewarden recording";
  std::shared_ptr<Device> device;
  std::vector<std::function<void(const Step*)>> calls;
  std::vector<Reference> arguments;  // they own what the calls point into
};

inline thread_local RecordingHandle* recording = nullptr;

// Runs an operation, and adds it to the recording if one is being made.
template <class F>
PyObject* launch(Device& device, PyObject* arguments, const Step* step, const F& call) {
  compute(device, [&] { call(step); });
  if (recording) {
    require(recording->device.get() == &device, "a recording must keep to one device");
    recording->arguments.emplace_back(Py_NewRef(arguments));
    recording->calls.emplace_back(call);
  }
  Py_RETURN_NONE;
}

inline Activation activation_named(std::string_view name) {
  if (name == "silu") return Activation::silu;
  if (name == "gelu_tanh") return Activation::gelu;
  if (name == "sigmoid") return Activation::sigmoid;
  if (name == "clamped_silu") return Activation::clamped_silu;
  require(name.empty(), "the activation is not known");
  return Activation::none;
}

extern PyMethodDef matrices_functions[], rows_functions[], sampling_functions[], steps_functions[];

}  // namespace pagewarden
