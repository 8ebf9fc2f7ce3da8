// Two questions for CUDA's driver. PyTorch answers them only through CUDA's headers, which the adapter does without.
// Neither initialises the driver.

#pragma once

#include <dlfcn.h>

#include <c10/core/Stream.h>

#include <optional>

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

inline bool isCapturing(c10::Stream stream) {
  static auto* const query = findInDriver<int(void*, int*)>("cuStreamIsCapturing");
  int status = 0;
  return query != nullptr && query(stream.native_handle(), &status) == 0 && status != 0;
}

}  // namespace tutti
