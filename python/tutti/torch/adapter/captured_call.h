// A call that a CUDA graph has captured.

#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "current_stream.h"
#include "event.h"

namespace tutti {

// CapturedCall orders the rest of a graph behind a call. That is possible only while the capture is *open*. Afterwards
// the call runs in each replay, and the program waits for the replay's stream.
//
// An asynchronous call is a branch of the graph, and a wait *joins* it. Until then the call keeps its storages, so that
// no other node gets their memory. Telling the allocator of the branch's stream would do that too, but the allocator
// would then reuse that memory nowhere in the graph.
//
// It is safe for concurrent use.
class CapturedCall {
 public:
  // The call was made on the stream caller, and has been queued on stream up to the event done.
  CapturedCall(Capture capture, c10::Stream caller, c10::Stream stream, EventPtr done,
               std::vector<c10::Storage> storages)
      : capture_(capture), caller_(caller), stream_(stream), done_(std::move(done)), isJoined_(stream == caller) {
    if (!isJoined_) {
      storages_ = std::move(storages);
    }
  }

  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;

  ~CapturedCall() {
    if (!storages_.empty() && isOpen()) {
      leaveMemoryToAllocator();
    }
  }

  bool isOpen() const { return captureOf(stream_) == capture_; }

  // occupiesStream reports whether more work on the call's stream would wait for it sooner than the program does.
  bool occupiesStream() {
    const std::lock_guard lock(mutex_);
    return !isJoined_ && isOpen();
  }

  // join makes a stream wait for the call. It does nothing once the capture has ended.
  void join(c10::Stream waiter) {
    if (!isOpen()) {
      return;
    }
    if (waiter != stream_) {
      done_->block(waiter);
    }
    std::vector<c10::Storage> unneeded;  // Freeing a storage may need the GIL, so that happens outside the lock.
    const std::lock_guard lock(mutex_);
    isJoined_ = true;
    if (waiter == caller_) {
      unneeded.swap(storages_);
    }
  }

  // streamForFuture returns the stream on which a future of the call is completed.
  c10::Stream streamForFuture() const { return isOpen() ? stream_ : currentStream(stream_.device()); }

 private:
  void leaveMemoryToAllocator() const {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    for (const c10::Storage& storage : storages_) {
      cuda.recordDataPtrOnStream(storage.data_ptr(), stream_);
    }
  }

  const Capture capture_;
  const c10::Stream caller_, stream_;
  const EventPtr done_;

  std::mutex mutex_;
  bool isJoined_;
  std::vector<c10::Storage> storages_;
};

}  // namespace tutti
