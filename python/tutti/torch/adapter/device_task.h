// A call on CUDA tensors.

#pragma once

#include <c10/core/DeviceGuard.h>

#include <memory>

#include "captured_call.h"
#include "current_stream.h"
#include "device_communicator.h"
#include "event.h"
#include "task.h"

namespace tutti {

// DeviceTask is waited for by a stream, and leaves the host free. A wait that has a timeout blocks the host instead,
// and so does every wait under TORCH_NCCL_BLOCKING_WAIT.
//
// A task that a graph captures ends as soon as it has been queued, and its CapturedCall does the waiting.
class DeviceTask : public Task {
 public:
  DeviceTask(bool blocksHost, const Summary& summary, Call&& call, Recorder::Id record)
      : Task(summary, std::move(call), record), blocksHost_(blocksHost) {
    call_.forEachStorage([&](const c10::Storage& storage) { storages_.push_back(storage); });
  }

  void wait(milliseconds limit) override {
    checkQueued();
    const c10::Stream current = currentStream(device());
    if (captured_) {
      if (limit != kNoTimeout) {
        refuseInOpenCapture("a wait with a timeout");
      }
      captured_->join(current);
      return;
    }
    // A graph cannot wait for work outside it, so the host waits before the graph exists.
    if (!done_ && hasEnded() && !error()) {  // It was never queued, and its failure has been deferred.
      return;
    }
    if (limit == kNoTimeout && captureOf(current) == kNoCapture && follow()) {
      if (current != stream_) {
        done_->block(current);
      }
      return;
    }
    auto onError = c10::make_scope_exit([&] {
      if (error()) {
        comm_->noteRaised();
      }
    });
    Task::wait(limit);
    done_->synchronize();  // The library's part has ended, but a copy into the outputs may still be running.
  }

  // The stream gets past a task that has failed only once the communicator has ended.
  bool isComplete() const override {
    if (captured_) {
      refuseInOpenCapture("is_completed");
      return true;
    }
    if (!done_) {
      return hasEnded();
    }
    return error() || (done_->query() && (hasEnded() || !comm_->comm->hasEnded()));
  }

  // A message's future waits on the host, since the message may never be matched.
  std::optional<c10::Stream> streamForFuture() override {
    checkQueued();
    if (captured_) {
      if (c10d::isP2POp(type)) {
        refuseInOpenCapture("the future of a message");
      }
      return captured_->streamForFuture();
    }
    return !c10d::isP2POp(type) && follow() ? stream_ : std::nullopt;
  }

  // If waits block the host, so does this. A collective's callbacks then run as they are attached, in one order on all
  // ranks.
  void completeWhenEnded(const c10::intrusive_ptr<Future>& future, std::function<void()> complete) override {
    if (blocksHost_ && !c10d::isP2POp(type)) {
      hasFuture_ = true;
      const WithoutGil withoutGil;
      awaitEnd(kNoTimeout);
    }
    Task::completeWhenEnded(future, std::move(complete));
  }

  void cancel() override {
    if (request_ != nullptr) {
      LIBRARY(tuttiRequestCancel)(request_);  // An error would only say that it has ended.
    }
  }

  bool mustFinish() const override { return Task::mustFinish() || isFollowed(); }

  // occupiesStream reports whether more work on the task's stream would wait for it sooner than the program does.
  bool occupiesStream() const { return captured_ ? captured_->occupiesStream() : !hasEnded() && !isFollowed(); }

 private:
  friend class DeviceQueue;

  bool isFollowed() const { return comm_ && comm_->isFollowed(standing_); }
  bool follow() { return !blocksHost_ && done_ && !error() && comm_->follow(standing_); }

  void checkQueued() const {
    if (!comm_) {
      refuse("a message of a batch can be waited for only after the batch has ended");
    }
  }

  void refuseInOpenCapture(const char* what) const {
    if (captured_->isOpen()) {
      refuse("a CUDA graph cannot capture ", what, ", which needs the host to see the work end: call wait()");
    }
  }

  // The allocator looks after its own memory only. Any other, as from DLPack, is kept until the stream is past the
  // task.
  void keepForeignMemory() {
    std::erase_if(storages_, [](const c10::Storage& storage) { return storage.resizable(); });
    if (storages_.empty()) {
      return;
    }
    // It waits for the task first, since CUDA would spin for as long as a peer is late.
    whenEnded([gpu = device(), kept = storages_, done = done_] {
      Threads::get().run([gpu, kept = kept, done]() mutable {  // This may be the caller's thread, and the stream held.
        try {
          const c10::DeviceGuard guard(gpu);
          const RelaxedCaptureMode relaxed;  // The memory's owner may free it.
          done->synchronize();
          kept.clear();
        } catch (const c10::Error& error) {
          LOG(WARNING) << error.what();
        }
      });
    });
  }

  const bool blocksHost_;
  std::vector<c10::Storage> storages_;  // They are kept only until the task has been queued.

  // These are set when the task is queued.
  std::shared_ptr<DeviceCommunicator> comm_;
  DeviceCommunicator::Standing standing_;
  std::optional<c10::Stream> stream_;
  EventPtr done_;
  std::unique_ptr<CapturedCall> captured_;
  tuttiRequest_t request_ = nullptr;
};

}  // namespace tutti
