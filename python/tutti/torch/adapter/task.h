// A call in progress.

#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "call.h"
#include "communicator.h"
#include "deferral.h"
#include "profiler.h"
#include "recorder.h"
#include "summary.h"
#include "watchdog.h"

namespace tutti {

class Task;
using Future = c10::ivalue::Future;

// PendingTasks are those of a group that have outlasted their calls and have not ended.
class PendingTasks {
 public:
  void add(std::shared_ptr<Task> task) {
    const std::lock_guard lock(mutex_);
    tasks_.insert(std::move(task));
  }

  void remove(const std::shared_ptr<Task>& task) {
    const std::lock_guard lock(mutex_);
    tasks_.erase(task);
  }

  std::vector<std::shared_ptr<Task>> list() {
    const std::lock_guard lock(mutex_);
    return {tasks_.begin(), tasks_.end()};
  }

 private:
  std::mutex mutex_;
  std::unordered_set<std::shared_ptr<Task>> tasks_;
};

// Task has what is common to calls on CPU tensors and on CUDA tensors. Its results are in place when it ends, whether
// or not anyone waits for it. It holds no tensor, so a host that runs far ahead of its GPU can use their memory again.
class Task : public std::enable_shared_from_this<Task> {
 public:
  Task(const Summary& summary, Call&& call, Recorder::Id record)
      : type(summary.type), timeout(summary.timeout), peer(summary.peer), call_(std::move(call)), record_(record) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  at::Device device() const { return call_.device(); }
  bool hasEnded() const { return hasEnded_; }
  std::exception_ptr error() const { return hasEnded_ ? error_ : nullptr; }

  bool endsWithin(Clock::duration limit) {
    std::unique_lock lock(mutex_);
    return hasEnded_ || ended_.wait_for(lock, limit, [&] { return hasEnded(); });
  }

  // whenEnded calls then at once if the task has ended. If not, it gets a thread of its own, since it may wait for a
  // later task.
  void whenEnded(std::function<void()> then) {
    std::unique_lock lock(mutex_);
    if (hasEnded_) {
      lock.unlock();
      then();
    } else {
      followers_.push_back(std::move(then));
    }
  }

  // wait leaves the task running if the limit passes.
  virtual void wait(milliseconds limit) {
    if (!hasEnded_ && !awaitEnd(limit)) {
      throw Error(ncclTimeout, timedOut(c10::str("tutti: the work has not ended within ", limit.count(), " ms")));
    }
    if (error_) {
      Watchdog::get().programKnows = true;
      std::rethrow_exception(error_);
    }
  }

  virtual bool isComplete() const { return hasEnded_; }

  // streamForFuture returns a stream behind which the results may be used, if the host need not wait for them.
  virtual std::optional<c10::Stream> streamForFuture() { return std::nullopt; }

  // completeWhenEnded is whenEnded for a function that completes a future, and so runs its callbacks.
  virtual void completeWhenEnded(const c10::intrusive_ptr<Future>& /*future*/, std::function<void()> complete) {
    hasFuture_ = true;
    whenEnded(std::move(complete));
  }

  // hasFuture reports whether a thread may wait for the task in PyTorch's C++, where no signal reaches it.
  bool hasFuture() const { return hasFuture_; }

  // cancel fails the task's communicator.
  virtual void cancel() = 0;

  // mustFinish reports whether destroying the group waits for the task. A message may never be matched.
  virtual bool mustFinish() const { return !c10d::isP2POp(type); }

  const c10d::OpType type;
  const milliseconds timeout;
  int peer;  // A receive from any source learns it just before it ends.
  ProfilerEvent profilerEvent;

 protected:
  // outlastCall comes before any other thread can end the task.
  void outlastCall(const std::shared_ptr<PendingTasks>& pending) {
    profilerEvent.endUnlessItCanOutlastItsCall();
    pending_ = pending;
    pending->add(shared_from_this());
  }

  void end(const std::exception_ptr& error) {
    Recorder::get().retire(record_, error == nullptr);
    profilerEvent.end();
    const bool isDeferred = error && defersFailure_ && Deferral::get().defer(asError(error));
    std::unique_lock lock(mutex_);
    error_ = isDeferred ? nullptr : error;
    hasEnded_ = true;
    auto followers = std::move(followers_);
    lock.unlock();
    ended_.notify_all();
    if (pending_) {
      pending_->remove(shared_from_this());
    }
    for (std::function<void()>& follower : followers) {
      Threads::get().run(std::move(follower));
    }
  }

  // awaitEnd reports false if the limit passes. An exception from a signal's handler cancels the task.
  bool awaitEnd(milliseconds limit) {
    const Clock::time_point deadline = limit == kNoTimeout ? Clock::time_point::max() : Clock::now() + limit;
    while (!endsWithin(std::min<Clock::duration>(kSlice, deadline - Clock::now()))) {
      if (Clock::now() >= deadline) {
        return false;
      }
      auto cancelOnSignal = c10::make_scope_exit([&] { cancel(); });
      runSignalHandlers();
      cancelOnSignal.release();
    }
    if (!Threads::isOwn()) {
      stayIfAbandoned();
    }
    return true;
  }

  Call call_;
  std::atomic<bool> hasFuture_ = false;

 private:
  const Recorder::Id record_;
  const bool defersFailure_ = Deferral::get().isOn();
  std::shared_ptr<PendingTasks> pending_;

  std::mutex mutex_;
  std::condition_variable ended_;
  std::atomic<bool> hasEnded_ = false;
  std::exception_ptr error_;  // It is constant once the task has ended.
  std::vector<std::function<void()>> followers_;
};

}  // namespace tutti
