// A position in a CUDA stream.

#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <memory>

#include "cuda_driver.h"

namespace tutti {

// Any thread may use an Event without spoiling a capture. But one that was recorded in a capture is only an edge of
// that graph: it supports nothing but block, and that only until the capture ends.
class Event {
 public:
  explicit Event(c10::Stream stream) : device_(stream.device()) { event_->record(stream); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  // The guard keeps a background thread from making a context on GPU 0.
  ~Event() {
    const c10::DeviceGuard guard(device_);
    event_.reset();
  }

  // block makes a stream wait for the event.
  void block(c10::Stream stream) const { event_->block(stream); }

  bool query() const {
    const RelaxedCaptureMode relaxed;
    return event_->query();
  }

  void synchronize() const {
    const RelaxedCaptureMode relaxed;
    event_->synchronize();
  }

 private:
  const at::Device device_;
  std::unique_ptr<c10::Event> event_ = std::make_unique<c10::Event>(at::kCUDA);
};

using EventPtr = std::shared_ptr<const Event>;

}  // namespace tutti
