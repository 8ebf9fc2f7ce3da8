// The calling thread's current CUDA stream.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "cuda_driver.h"

namespace tutti {

inline c10::Stream currentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// refuseInCapture is for something that makes the host read a tensor.
inline void refuseInCapture(const at::Tensor& tensor, const char* what) {
  if (tensor.is_cuda() && captureOf(currentStream(tensor.device())) != kNoCapture) {
    refuse("a CUDA graph cannot capture ", what, ", which the host must read");
  }
}

}  // namespace tutti
