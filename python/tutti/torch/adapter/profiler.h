// The end of a call's event in PyTorch's profiler.

#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <functional>
#include <utility>

namespace tutti {

// ProfilerEvent does not end an event whose profiler has stopped, since PyTorch has then freed what that would write
// to.
class ProfilerEvent {
 public:
  // The function keeps the calling thread's profiler alive.
  void begin(std::function<void()> end) {
    if (end) {
      end_ = new std::function<void()>(std::move(end));
      profiler_ = static_cast<Profiler*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
    }
  }

  // Destroying the function would end the event too, so it is leaked if that is too late.
  void end() {
    std::function<void()>* const function = std::exchange(end_, nullptr);
    if (function != nullptr && (profiler_ == nullptr || Inside::isRunning(*profiler_))) {
      (*function)();
      delete function;
    }
  }

  // A profiler of all threads does not belong to the caller's, and nothing would tell whether it has stopped.
  void endUnlessItCanOutlastItsCall() {
    if (profiler_ == nullptr) {
      end();
    }
  }

 private:
  using Profiler = torch::profiler::impl::ProfilerStateBase;

  // A profiler tells only its subclasses whether its callbacks are still installed.
  struct Inside : Profiler {
    static bool isRunning(const Profiler& profiler) { return profiler.*&Inside::handle_ != 0; }
  };

  std::function<void()>* end_ = nullptr;
  const Profiler* profiler_ = nullptr;
};

}  // namespace tutti
