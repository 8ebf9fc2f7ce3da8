// What a thread that waits in C++ owes to Python.

#pragma once

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <optional>

namespace tutti {

// A wait lasts at most this long before Python's signal handlers get their turn.
constexpr std::chrono::milliseconds kSlice{50};

inline bool isMainThread() { return syscall(SYS_gettid) == getpid(); }

// This is set when the interpreter is about to end, and leaves its daemon threads behind.
inline std::atomic<bool> interpreterIsEnding = false;

// stayIfAbandoned keeps a daemon thread from asking for the GIL again, which would abort the process.
inline void stayIfAbandoned() {
  while (interpreterIsEnding && !isMainThread()) {
    pause();
  }
}

// WithoutGil is for a wait that Python may enter with the GIL, which the work that it waits for may need.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
      released_.emplace();
    }
  }

 private:
  std::optional<pybind11::gil_scoped_release> released_;
};

// runSignalHandlers throws what a handler raises. Python runs handlers only on the main thread.
inline void runSignalHandlers() {
  if (!isMainThread() || Py_IsInitialized() == 0) {
    return;
  }
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw pybind11::error_already_set();
  }
}

}  // namespace tutti
