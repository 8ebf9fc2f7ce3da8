// Keeps failures from being raised within a Trainer's step.

#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "library.h"

namespace tutti {

// FSDP2's state does not survive an exception in the middle of a backward pass. So while a Trainer runs a step, a call
// that fails records its error here and completes, and later calls complete at once. Their results are arbitrary.
// The Trainer reads the error before it votes on the step.
class Deferral {
 public:
  static Deferral& get() {
    static auto* const instance = new Deferral;
    return *instance;
  }

  void begin() {
    const std::lock_guard lock(mutex_);
    first_.reset();
    isOn_ = true;
  }

  void end() { isOn_ = false; }
  bool isOn() const { return isOn_; }

  // defer reports false for an error that another attempt at the step would meet again, which must be raised.
  bool defer(const Error& error) {
    if (error.result == ncclInvalidArgument || error.result == ncclSystemError) {
      return false;
    }
    const std::lock_guard lock(mutex_);
    first_ = first_.value_or(error);
    return true;
  }

  std::optional<Error> failure() {
    const std::lock_guard lock(mutex_);
    return first_;
  }

 private:
  std::atomic<bool> isOn_ = false;
  std::mutex mutex_;
  std::optional<Error> first_;
};

}  // namespace tutti
