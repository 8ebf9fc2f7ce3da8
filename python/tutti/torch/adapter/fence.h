// The CUDA work for which a barrier waits, or the end of a group that has graphs.

#pragma once

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "device_communicator.h"
#include "event.h"

namespace tutti {

class Fence {
 public:
  using Events = std::vector<EventPtr>;

  // The communicator is that of the group's collectives, or null if there has been none.
  Fence(Events events, std::shared_ptr<DeviceCommunicator> comm) : events_(std::move(events)), comm_(std::move(comm)) {}

  // await polls, since a stream that a failure holds would never end a wait for its event.
  void await(Communicator& host, milliseconds limit) const {
    const Clock::time_point began = Clock::now();
    while (!std::ranges::all_of(events_, [](const auto& event) { return event->query(); })) {
      runSignalHandlers();
      host.throwIfFailed();
      if (const std::optional<Error> hold = Watchdog::get().hold()) {
        throw Error(*hold);
      }
      const Clock::duration waited = Clock::now() - began;
      if (waited > limit) {
        throw Error(ncclTimeout, timedOut("tutti: the process group has waited in vain for this rank's CUDA stream"));
      }
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, milliseconds(1)));
    }
    if (comm_) {
      comm_->throwIfFailed();
    }
  }

 private:
  Events events_;
  std::shared_ptr<DeviceCommunicator> comm_;
};

}  // namespace tutti
