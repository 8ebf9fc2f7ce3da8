// The rule that keeps the wrong data of a failed CUDA operation from the program.

#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "communicator.h"
#include "cuda_driver.h"
#include "watchdog.h"

namespace tutti {

// DeviceCommunicator decides what becomes of the streams that the library holds after a failure.
//
// A task is *followed* once a stream of the program's has been ordered behind it. The streams go on only if the program
// is sure to know of the failure before it uses a result: a call has raised it or every wait blocks the host, and all
// followed tasks have succeeded. Otherwise the hold stays until the program ends the group, and the watchdog sees to
// that.
//
// The program may replay a graph at any time, and tells nobody. So a graph counts as a followed task that has not
// succeeded, for as long as it exists.
class DeviceCommunicator {
 public:
  DeviceCommunicator(std::shared_ptr<Communicator> comm, bool waitsBlockHost)
      : comm(std::move(comm)), programKnows_(waitsBlockHost) {}

  // This is what the communicator knows of one task.
  struct Standing {
    bool isFollowed = false;
    bool hasSucceeded = false;
  };

  // follow reports false if the task's result can no longer be relied on.
  bool follow(Standing& task) {
    const std::lock_guard lock(mutex_);
    if (task.hasSucceeded) {
      return true;
    }
    if (failure_) {
      return false;
    }
    followed_ += std::exchange(task.isFollowed, true) ? 0 : 1;
    Watchdog::get().programKnows = false;
    return true;
  }

  bool isFollowed(const Standing& task) {
    const std::lock_guard lock(mutex_);
    return task.isFollowed;
  }

  // noteGraph comes before operations are queued on a stream that is in a capture.
  void noteGraph(c10::Stream stream, Capture capture) {
    std::unique_lock lock(mutex_);
    if (capture == lastCapture_) {
      return;
    }
    std::shared_ptr<void> token = graphs_.lock();
    if (!token) {
      token = std::make_shared<char>();
      graphs_ = token;
    }
    lock.unlock();
    keepWithGraph(stream, std::move(token));
    lock.lock();
    lastCapture_ = capture;
    Watchdog::get().programKnows = false;
  }

  // hasGraphs reports whether a replay could still use the communicator.
  bool hasGraphs() {
    const std::lock_guard lock(mutex_);
    return !graphs_.expired() && !comm->hasEnded();
  }

  // checkGraphs notes a failure that holds the streams of replays.
  void checkGraphs() {
    try {
      comm->throwIfFailed();
    } catch (const Error& error) {
      if (hasGraphs()) {
        noteFailure(error, true);
      }
    }
  }

  // failGraphs holds the streams of all replays from now on, so that none gives data to a peer or takes any.
  void failGraphs(const Error& cause) {
    if (hasGraphs()) {
      noteFailure(cause, true);
      comm->fail();
    }
  }

  void noteGraphsGone() {
    if (!comm->hasEnded()) {
      releaseIfSafe(std::unique_lock(mutex_));
    }
  }

  // hasUnfinishedFollowed reports whether ending the communicator would let a stream go on with a wrong result.
  bool hasUnfinishedFollowed() {
    const std::lock_guard lock(mutex_);
    return followed_ > 0 && !comm->hasEnded();
  }

  void noteSuccess(Standing& task) {
    std::unique_lock lock(mutex_);
    task.hasSucceeded = true;
    followed_ -= task.isFollowed ? 1 : 0;
    releaseIfSafe(std::move(lock));
  }

  // noteFailure is for a task whose stream is held. One that the program has given up on spoils no result.
  void noteFailure(const Error& error, bool spoilsResult) {
    std::unique_lock lock(mutex_);
    const Error failure = failure_.value_or(error);
    failure_ = failure;
    hasSpoiled_ = hasSpoiled_ || spoilsResult;
    if (!releaseIfSafe(std::move(lock))) {
      Watchdog::get().watch(comm, failure);
    }
  }

  // noteUnqueued is for a task that never got onto its stream. A bad argument has no effect.
  void noteUnqueued(Standing& task, const Error& error) {
    std::unique_lock lock(mutex_);
    followed_ -= std::exchange(task.isFollowed, false) ? 1 : 0;
    const bool hasEffect = error.result != ncclInvalidArgument;
    if (hasEffect) {
      failure_ = failure_.value_or(error);
      hasSpoiled_ = true;
    }
    releaseIfSafe(std::move(lock));
    if (hasEffect) {
      failGraphs(error);  // Otherwise the peers could match a replay with the call that this rank has left out.
    }
  }

  // noteRaised says that a call is about to raise the failure, if there is one.
  void noteRaised() {
    std::unique_lock lock(mutex_);
    programKnows_ = programKnows_ || failure_.has_value();
    releaseIfSafe(std::move(lock));
  }

  std::optional<Error> failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void throwIfFailed() {
    if (const std::optional<Error> error = failure()) {
      throw Error(*error);
    }
  }

  // unknownFailure returns a failure that has spoiled a result, unless the program knows of it.
  std::optional<Error> unknownFailure() {
    const std::lock_guard lock(mutex_);
    return hasSpoiled_ && !programKnows_ ? failure_ : std::nullopt;
  }

  const std::shared_ptr<Communicator> comm;

 private:
  // Revoking also tells the other ranks of a failure that the library has not seen, such as a lack of memory.
  bool releaseIfSafe(std::unique_lock<std::mutex> lock) {
    if (!failure_ || !programKnows_ || followed_ > 0 || !graphs_.expired()) {
      return false;
    }
    const Error failure = *failure_;
    lock.unlock();
    comm->revoke(failure);
    return true;
  }

  std::mutex mutex_;
  int followed_ = 0;  // This counts the followed tasks that have not succeeded.
  std::weak_ptr<void> graphs_;  // Each graph has a reference to this token.
  Capture lastCapture_ = kNoCapture;
  std::optional<Error> failure_;
  bool hasSpoiled_ = false;
  bool programKnows_;
};

}  // namespace tutti
