// The order among a group's collectives on CUDA tensors.

#pragma once

#include <c10/core/Storage.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "event.h"

namespace tutti {

// StreamOrder lets a collective see the results of those before it, whatever streams they are on. It orders two streams
// only if their collectives share memory, so FSDP's all-gathers and reduce-scatters do not hold each other up.
//
// A captured collective follows the one before it in the same capture. It can follow nothing outside that capture, and
// nothing outside can follow it.
//
// It is safe for concurrent use.
class StreamOrder {
 public:
  // Footprint is the memory of a collective's storages.
  class Footprint {
   public:
    explicit Footprint(const std::vector<c10::Storage>& storages) {
      for (const c10::Storage& storage : storages) {
        const auto begin = reinterpret_cast<uintptr_t>(storage.data());
        ranges_.push_back({begin, begin + storage.nbytes()});
      }
      std::ranges::sort(ranges_, {}, &Range::begin);
    }

    bool overlaps(const Footprint& other) const {
      for (auto a = ranges_.begin(), b = other.ranges_.begin(); a != ranges_.end() && b != other.ranges_.end();) {
        if (a->end <= b->begin) {
          ++a;
        } else if (b->end <= a->begin) {
          ++b;
        } else {
          return true;
        }
      }
      return false;
    }

   private:
    struct Range {
      uintptr_t begin, end;
    };

    std::vector<Range> ranges_;
  };

  // prepare has a stream wait for the unfinished collectives that use some of this memory.
  void prepare(c10::Stream stream, const Footprint& footprint) {
    for (const EventPtr& event :
         eventsOf([&](const Queued& each) { return each.stream != stream && each.footprint.overlaps(footprint); })) {
      event->block(stream);
    }
  }

  void add(c10::Stream stream, Footprint footprint, EventPtr done) {
    const std::lock_guard lock(mutex_);
    queued_.push_back({stream, std::move(footprint), std::move(done)});
  }

  // These two are prepare and add for a collective in a capture.
  void prepare(c10::Stream stream, Capture capture) {
    const std::lock_guard lock(mutex_);
    std::erase_if(lastCaptured_, [](const auto& each) { return captureOf(each.second.stream) != each.first; });
    const auto last = lastCaptured_.find(capture);
    if (last != lastCaptured_.end() && last->second.stream != stream) {
      last->second.done->block(stream);
    }
  }

  void add(c10::Stream stream, Capture capture, EventPtr done) {
    const std::lock_guard lock(mutex_);
    lastCaptured_.insert_or_assign(capture, Captured{stream, std::move(done)});
  }

  std::vector<EventPtr> unfinished() {
    return eventsOf([](const Queued& /*each*/) { return true; });
  }

 private:
  struct Queued {
    c10::Stream stream;
    Footprint footprint;
    EventPtr done;
  };

  struct Captured {
    c10::Stream stream;
    EventPtr done;
  };

  template <typename Test>
  std::vector<EventPtr> eventsOf(Test&& isChosen) {
    const std::lock_guard lock(mutex_);
    while (!queued_.empty() && queued_.front().done->query()) {
      queued_.pop_front();
    }
    std::vector<EventPtr> events;
    for (const Queued& each : queued_) {
      if (isChosen(each)) {
        events.push_back(each.done);
      }
    }
    return events;
  }

  std::mutex mutex_;
  std::deque<Queued> queued_;
  std::map<Capture, Captured> lastCaptured_;
};

}  // namespace tutti
