// A call on CUDA tensors, and the rule that keeps a failure's wrong data from the program.

#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <mutex>

#include "task.h"

namespace tutti {

inline c10::Stream currentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// DeviceCommunicator decides what becomes of the streams that the library holds after a failure.
//
// A task is *followed* once a stream of the program's has been ordered behind it. While such a task has not succeeded,
// the hold must stay. If there is none, the streams go on at once: the program can then get to the wrong data
// only through a wait, which raises the error.
class DeviceCommunicator {
 public:
  explicit DeviceCommunicator(std::shared_ptr<Communicator> comm) : comm(std::move(comm)) {}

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
    return true;
  }

  // unfollow is for a task that could not be queued, and whose caller gets that error.
  void unfollow(Standing& task) {
    const std::lock_guard lock(mutex_);
    followed_ -= std::exchange(task.isFollowed, false) ? 1 : 0;
  }

  bool isFollowed(const Standing& task) {
    const std::lock_guard lock(mutex_);
    return task.isFollowed;
  }

  void noteEnd(Standing& task, const std::exception_ptr& error) {
    std::unique_lock lock(mutex_);
    task.hasSucceeded = error == nullptr;
    if (task.hasSucceeded) {
      followed_ -= task.isFollowed ? 1 : 0;
    } else if (!failure_) {
      failure_ = asError(error);
    }
    if (!failure_) {
      return;
    }
    const Error failure = *failure_;
    const bool holds = task.isFollowed && !task.hasSucceeded;
    const bool mayRelease = followed_ == 0;
    hasHeld_ = hasHeld_ || holds;
    lock.unlock();
    if (holds) {
      Watchdog::get().watch(comm, failure);
    } else if (mayRelease) {
      comm->revoke(failure);
    }
  }

  std::optional<Error> failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  // heldFailure returns the failure if a stream of the program's has been held for it.
  std::optional<Error> heldFailure() {
    const std::lock_guard lock(mutex_);
    return hasHeld_ ? failure_ : std::nullopt;
  }

  const std::shared_ptr<Communicator> comm;

 private:
  std::mutex mutex_;
  int followed_ = 0;  // This counts the followed tasks that have not succeeded.
  std::optional<Error> failure_;
  bool hasHeld_ = false;
};

// DeviceTask is waited for by a stream, and leaves the host free. A wait that has a timeout blocks the host instead,
// and so does every wait under TORCH_NCCL_BLOCKING_WAIT.
class DeviceTask : public Task {
 public:
  DeviceTask(bool blocksHost, const Summary& summary, Call&& call, Recorder::Id record)
      : Task(summary, std::move(call), record), blocksHost_(blocksHost) {
    call_.forEachStorage([&](const c10::Storage& storage) { storages_.push_back(storage); });
  }

  void wait(milliseconds limit) override {
    if (limit == kNoTimeout && follow()) {
      done_->block(currentStream(device()));
      return;
    }
    checkQueued();
    Task::wait(limit);
    done_->synchronize();  // The library's part has ended, but a copy into the outputs may still be running.
  }

  bool isComplete() const override { return hasEnded() && (error() || done_->query()); }

  std::optional<c10::Stream> follow() override {
    checkQueued();
    return !blocksHost_ && !error() && comm_->follow(standing_) ? stream_ : std::nullopt;
  }

  void cancel() override {
    if (request_ != nullptr) {
      LIBRARY(tuttiRequestCancel)(request_);  // An error would only say that it has ended.
    }
  }

  bool mustFinish() const override { return Task::mustFinish() || isFollowed(); }

 private:
  friend class DeviceQueue;

  bool isFollowed() const { return comm_ && comm_->isFollowed(standing_); }

  void checkQueued() const {
    if (!comm_) {
      refuse("a message of a batch can be waited for only after the batch has ended");
    }
  }

  const bool blocksHost_;
  std::vector<c10::Storage> storages_;  // They are kept only until the task has been queued.

  // These are set when the task is queued.
  std::shared_ptr<DeviceCommunicator> comm_;
  DeviceCommunicator::Standing standing_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<c10::Event> done_;
  tuttiRequest_t request_ = nullptr;
};

}  // namespace tutti
