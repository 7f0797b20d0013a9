// Python objects as C++ values, and C++ exceptions as Python's, on the stable ABI.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "../device.h"

namespace pagewarden {

struct PythonError {};  // Python's own exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

template <class... Outputs>
void parse(PyObject* arguments, const char* format, Outputs*... outputs) {
  if (!PyArg_ParseTuple(arguments, format, outputs...)) throw PythonError{};
}

// Calls f(item) for each item of a list.
template <class F>
void for_each(PyObject* list, const F& f) {
  const Reference items(PyList_AsTuple(list));  // which no other thread can change
  if (!items) throw PythonError{};
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i) f(PyTuple_GetItem(items.get(), i));
}

// A type as the buffer protocol and numpy call it.
struct Element {
  const char *format, *name;
};
template <class T>
constexpr Element kElement = std::is_same_v<T, float>          ? Element{"f", "float32"}
                             : std::is_same_v<T, double>       ? Element{"d", "float64"}
                             : std::is_same_v<T, std::int32_t> ? Element{"i", "int32"}
                                                               : Element{"B", "uint8"};

// The elements of a C-contiguous buffer, kept in place for as long as this lives.
template <class T, int Dimensions>
class Array : public View<T> {
 public:
  Array() = default;  // absent

  Array(PyObject* object, const char* name) {
    const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(object, &buffer_, flags) != 0) throw PythonError{};
    if (buffer_.ndim != Dimensions || !buffer_.format ||
        std::string_view(buffer_.format) != kFormat ||
        reinterpret_cast<std::uintptr_t>(buffer_.buf) % alignof(T) != 0) {
      PyBuffer_Release(&buffer_);
      PyErr_Format(PyExc_TypeError, "%s must be an aligned %d-dimensional array of %s", name,
                   Dimensions, kTypeName);
      throw PythonError{};
    }
    this->data = static_cast<T*>(buffer_.buf);
    this->rows = Dimensions == 2 ? buffer_.shape[0] : 1;
    this->columns = buffer_.shape[Dimensions - 1];
  }

  static Array optional(PyObject* object, const char* name) {
    return object == Py_None ? Array() : Array(object, name);
  }

  View<T> view() const { return *this; }

  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&buffer_); }

 private:
  static constexpr const char* kFormat = kElement<std::remove_const_t<T>>.format;
  static constexpr const char* kTypeName = kElement<std::remove_const_t<T>>.name;
  Py_buffer buffer_{};
};

// A handle is a capsule named T::kName. The capsule checks that name on the way back in.
template <class T>
PyObject* wrap(T* owned) {
  PyObject* capsule = PyCapsule_New(owned, T::kName, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, T::kName));
  });
  if (!capsule) delete owned;
  return capsule;
}

template <class T>
T& unwrap(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, T::kName)) {
    PyErr_Format(PyExc_TypeError, "expected a %s", T::kName);
    throw PythonError{};
  }
  return *static_cast<T*>(PyCapsule_GetPointer(capsule, T::kName));
}

// Calls f without the GIL, and with the device to itself.
template <class F>
auto compute(Device& device, const F& f) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    // While the interpreter exits, taking the GIL ends a daemon thread by unwinding its stack.
    ~Released() noexcept(false) { PyEval_RestoreThread(state); }
  } released;
  const std::lock_guard lock(device.mutex);
  return f();
}

template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* arguments) {
  try {
    return Function(arguments);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "the system refused memory for the CPU kernels");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace pagewarden
