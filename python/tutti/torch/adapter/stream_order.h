// The order among a group's collectives on CUDA tensors.

#pragma once

#include <c10/core/Event.h>
#include <c10/core/Storage.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

namespace tutti {

// StreamOrder lets a collective see the results of those before it, whatever streams they are on. It orders two streams
// only if their collectives share memory, so FSDP's all-gathers and reduce-scatters do not hold each other up.
// It is safe for concurrent use.
class StreamOrder {
 public:
  using Event = std::shared_ptr<c10::Event>;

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
    for (const Event& event :
         eventsOf([&](const Queued& each) { return each.stream != stream && each.footprint.overlaps(footprint); })) {
      event->block(stream);
    }
  }

  void add(c10::Stream stream, Footprint footprint, Event done) {
    const std::lock_guard lock(mutex_);
    queued_.push_back({stream, std::move(footprint), std::move(done)});
  }

  std::vector<Event> unfinished() {
    return eventsOf([](const Queued& /*each*/) { return true; });
  }

 private:
  struct Queued {
    c10::Stream stream;
    Footprint footprint;
    Event done;
  };

  template <typename Test>
  std::vector<Event> eventsOf(Test&& isChosen) {
    const std::lock_guard lock(mutex_);
    while (!queued_.empty() && queued_.front().done->query()) {
      queued_.pop_front();
    }
    std::vector<Event> events;
    for (const Queued& each : queued_) {
      if (isChosen(each)) {
        events.push_back(each.done);
      }
    }
    return events;
  }

  std::mutex mutex_;
  std::deque<Queued> queued_;
};

}  // namespace tutti
