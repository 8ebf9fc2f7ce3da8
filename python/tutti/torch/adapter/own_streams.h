// The streams on which a group queues its asynchronous calls.

#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "device_task.h"

namespace tutti {

// OwnStreams is not safe for concurrent use.
class OwnStreams {
 public:
  c10::Stream forCollectives(at::Device gpu) {
    if (!forCollectives_) {
      forCollectives_ = newStream(gpu);
    }
    return *forCollectives_;
  }

  // A message must not wait behind one that may be matched later. So a stream is used again only once its last
  // message has ended, or the program has waited for it anyway.
  c10::Stream forMessage(const std::shared_ptr<DeviceTask>& task) {
    auto chosen = std::find_if(forMessages_.begin(), forMessages_.end(), [](const MessageStream& each) {
      const std::shared_ptr<DeviceTask> last = each.lastTask.lock();
      return !last || !last->occupiesStream();
    });
    if (chosen == forMessages_.end() && forMessages_.size() == kMostMessageStreams) {
      chosen = forMessages_.begin();
    }
    const c10::Stream stream = chosen == forMessages_.end() ? newStream(task->device()) : chosen->stream;
    if (chosen != forMessages_.end()) {
      forMessages_.erase(chosen);
    }
    forMessages_.push_back({stream, task});
    return stream;
  }

 private:
  // PyTorch's pool has this many streams of each priority.
  static constexpr size_t kMostMessageStreams = 32;

  struct MessageStream {
    c10::Stream stream;
    std::weak_ptr<DeviceTask> lastTask;
  };

  // Streams of high priority are not those that PyTorch gives to the callbacks of futures, which must not wait behind a
  // message.
  static c10::Stream newStream(at::Device gpu) {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(gpu, true);
  }

  std::optional<c10::Stream> forCollectives_;
  std::vector<MessageStream> forMessages_;  // The one that has been unused for longest is first.
};

}  // namespace tutti
