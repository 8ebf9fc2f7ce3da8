// Ends a process in which a failure holds a CUDA stream, unless the program deals with that itself.

#pragma once

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "communicator.h"

namespace tutti {

// A program whose stream is held blocks as soon as it needs a result, in a call of CUDA's that can raise nothing.
// Letting the stream go on would give it a wrong result, so the only way out that is left is to end the process.
class Watchdog {
 public:
  static Watchdog& get() {
    static auto* const instance = new Watchdog;
    return *instance;
  }

  // watch is for a communicator that holds a stream. The hold lasts until the communicator has ended.
  void watch(const std::shared_ptr<Communicator>& comm, const Error& cause) {
    const std::lock_guard lock(mutex_);
    if (holds_.emplace(comm, cause).second) {
      Threads::get().run([this, comm, cause] { guard(comm, cause); });
    }
  }

  // hold returns the cause of some hold in this process.
  std::optional<Error> hold() {
    const std::lock_guard lock(mutex_);
    for (const auto& [comm, cause] : holds_) {
      if (!comm->hasEnded()) {
        return cause;
      }
    }
    return std::nullopt;
  }

  // This says whether a failure has been raised in the program since it last ordered a stream behind some work.
  std::atomic<bool> programKnows = false;

 private:
  // A program that gets the error from another call has this long to abort or destroy its groups.
  static constexpr std::chrono::seconds kGrace{10};

  static bool mayExit() { return c10d::getCvarString({"TORCH_NCCL_ASYNC_ERROR_HANDLING"}, "") != "0"; }

  void guard(const std::shared_ptr<Communicator>& comm, const Error& cause) {
    const Clock::time_point deadline = mayExit() ? Clock::now() + kGrace : Clock::time_point::max();
    while (!comm->hasEnded()) {
      if (Clock::now() > deadline) {
        std::fprintf(stderr,
                     "%s\ntutti: ending the process, since that failure holds a CUDA stream and the process group has "
                     "not been aborted. To catch such errors from wait, set TORCH_NCCL_BLOCKING_WAIT=1.\n",
                     cause.what());
        std::_Exit(EXIT_FAILURE);
      }
      std::this_thread::sleep_for(kSlice);
    }
    const std::lock_guard lock(mutex_);
    holds_.erase(comm);
  }

  std::mutex mutex_;
  std::map<std::shared_ptr<Communicator>, Error> holds_;
};

}  // namespace tutti
