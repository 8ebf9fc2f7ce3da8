// The order in which a group's collectives on CPU tensors run.

#pragma once

#include <pthread.h>

#include <algorithm>
#include <ctime>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "library.h"

namespace tutti {

class HostTask;

// Collectives run in the order of their calls, but the callbacks of a future may make calls too, as PowerSGD's do.
// Those race with the program's later calls, and each rank would see a different winner. So a collective's callbacks
// get a *scope*: what they call goes before all else that waits, and nothing else runs until they have returned. That
// is the order which they would have if they ran as soon as they were attached, as they do with NCCL.
//
// Order is not safe for concurrent use.
class Order {
 public:
  struct Scope {
    std::deque<std::shared_ptr<HostTask>> waiting;
    bool isOpen = true;
    std::optional<clockid_t> clock;  // This counts the CPU time of the callbacks' thread, once that has begun.
  };

  void append(std::shared_ptr<HostTask> task) { scopeOfThisThread().waiting.push_back(std::move(task)); }

  // next returns null if no task may run now.
  const HostTask* next() {
    const Scope& scope = innermost();
    return scope.waiting.empty() ? nullptr : scope.waiting.front().get();
  }

  std::shared_ptr<HostTask> takeNext() {
    Scope& scope = innermost();
    std::shared_ptr<HostTask> task = std::move(scope.waiting.front());
    scope.waiting.pop_front();
    return task;
  }

  // wouldBeNext reports whether a task that this thread appended could run at once.
  bool wouldBeNext() { return next() == nullptr && &innermost() == &scopeOfThisThread(); }

  bool isEmpty() const {
    return std::ranges::all_of(scopes_, [](const auto& scope) { return scope->waiting.empty(); });
  }

  std::shared_ptr<Scope> openScope() { return scopes_.emplace_back(std::make_shared<Scope>()); }

  // blockingScope returns the scope for whose callbacks all tasks wait, or null.
  std::shared_ptr<Scope> blockingScope() { return next() == nullptr && !isEmpty() ? scopes_.back() : nullptr; }

  // These two are called by the thread that runs the callbacks.
  static void enter(Scope& scope) {
    clockid_t clock{};
    pthread_getcpuclockid(pthread_self(), &clock);
    scope.clock = clock;
    current = &scope;
  }

  static void leave(Scope& scope) {
    scope.isOpen = false;
    current = nullptr;
  }

  // cpuTimeOf is for a scope that is open.
  static Clock::duration cpuTimeOf(const Scope& scope) {
    timespec time{};
    if (scope.clock) {
      clock_gettime(*scope.clock, &time);
    }
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

 private:
  Scope& innermost() {
    while (!scopes_.back()->isOpen && scopes_.back()->waiting.empty()) {
      scopes_.pop_back();
    }
    return *scopes_.back();
  }

  // A callback of another group's is a caller like any other.
  Scope& scopeOfThisThread() {
    const auto own = std::ranges::find_if(scopes_, [](const auto& scope) { return scope.get() == current; });
    return own == scopes_.end() ? *scopes_.front() : **own;
  }

  static inline thread_local const Scope* current = nullptr;

  // The first is the program's, and stays open.
  std::vector<std::shared_ptr<Scope>> scopes_{std::make_shared<Scope>()};
};

}  // namespace tutti
