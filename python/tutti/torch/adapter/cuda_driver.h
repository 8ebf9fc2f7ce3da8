// The calls that the adapter makes to CUDA's driver. PyTorch offers them only through CUDA's headers, which the adapter
// does without. None of them initialises the driver.

#pragma once

#include <dlfcn.h>

#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>

#include "library.h"

namespace tutti {

// findInDriver returns null on a machine that has no driver.
template <typename Function>
Function* findInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

// gpuOfThisThread returns nothing until the thread has used CUDA.
inline std::optional<c10::Device> gpuOfThisThread() {
  static auto* const getDevice = findInDriver<int(int*)>("cuCtxGetDevice");
  int index = 0;
  if (getDevice == nullptr || getDevice(&index) != 0) {
    return std::nullopt;
  }
  return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

// Capture identifies one capture of a graph, and is never used for another.
using Capture = uint64_t;
constexpr Capture kNoCapture = 0;
constexpr Capture kInvalidCapture = UINT64_MAX;  // An error has invalidated the capture, which has yet to be ended.

// captureOf returns the capture that a stream is in, and can also give the graph that is being made.
inline Capture captureOf(c10::Stream stream, void** graph = nullptr) {
  static auto* const query =
      findInDriver<int(void*, int*, uint64_t*, void**, void*, size_t*)>("cuStreamGetCaptureInfo_v2");
  constexpr int kActive = 1;
  int status = 0;
  uint64_t id = 0;
  if (query == nullptr || query(stream.native_handle(), &status, &id, graph, nullptr, nullptr) != 0 || status == 0) {
    return kNoCapture;
  }
  return status == kActive ? id + 1 : kInvalidCapture;
}

// keepWithGraph gives a reference to the graph that a stream is being captured into. A thread of the driver's drops it
// once that graph and its executable forms have been destroyed, and their last replay has ended.
inline void keepWithGraph(c10::Stream stream, std::shared_ptr<void> kept) {
  using Reference = std::shared_ptr<void>;
  static auto* const create =
      findInDriver<int(void**, void*, void (*)(void*), unsigned, unsigned)>("cuUserObjectCreate");
  static auto* const retain = findInDriver<int(void*, void*, unsigned, unsigned)>("cuGraphRetainUserObject");
  static auto* const release = findInDriver<int(void*, unsigned)>("cuUserObjectRelease");
  constexpr unsigned kNoDestructorSync = 1;
  const auto check = [](int result) {
    if (result != 0) {
      throw Error(ncclUnhandledCudaError, c10::str("tutti: cannot attach to a CUDA graph: CUDA error ", result));
    }
  };
  void* graph = nullptr;
  captureOf(stream, &graph);
  auto reference = std::make_unique<Reference>(std::move(kept));
  const auto drop = [](void* argument) { delete static_cast<Reference*>(argument); };
  void* object = nullptr;
  check(create(&object, reference.get(), drop, 1, kNoDestructorSync));
  std::ignore = reference.release();  // The user object owns it now.
  const int result = retain(graph, object, 1, 0);
  release(object, 1);
  check(result);
}

// By default, a thread that queries an event, waits for one or frees memory invalidates the captures of all threads.
// It does not while it has a RelaxedCaptureMode.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { exchange(); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { exchange(); }

 private:
  static constexpr int kRelaxed = 2;

  void exchange() {
    static auto* const function = findInDriver<int(int*)>("cuThreadExchangeStreamCaptureMode");
    if (function != nullptr) {
      function(&mode_);
    }
  }

  int mode_ = kRelaxed;
};

}  // namespace tutti
