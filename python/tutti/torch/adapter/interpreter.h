// What a thread that waits in C++ owes to Python.

#pragma once

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

namespace tutti {

// A wait lasts at most this long before Python's signal handlers get their turn.
constexpr std::chrono::milliseconds kSlice{50};

// runSignalHandlers throws what a handler raises. Python runs handlers only on the main thread.
inline void runSignalHandlers() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) {
    return;
  }
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw pybind11::error_already_set();
  }
}

}  // namespace tutti
