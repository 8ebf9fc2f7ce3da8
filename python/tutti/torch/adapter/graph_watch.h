// Notices the failures of communicators that CUDA graphs use.

#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "device_communicator.h"

namespace tutti {

// A replay has no task and no request, so nothing would report that it has failed. GraphWatch therefore polls each
// communicator for as long as it has graphs. It never calls CUDA.
class GraphWatch {
 public:
  using CommPtr = std::shared_ptr<DeviceCommunicator>;

  static GraphWatch& get() {
    static auto* const instance = new GraphWatch;
    return *instance;
  }

  // watch is for a communicator that has noted a graph.
  void watch(const CommPtr& comm) {
    const std::lock_guard lock(mutex_);
    if (watched_.insert(comm).second) {
      Threads::get().run([this, comm] { poll(comm); });
    }
  }

  std::vector<CommPtr> watched() {
    const std::lock_guard lock(mutex_);
    return {watched_.begin(), watched_.end()};
  }

 private:
  void poll(const CommPtr& comm) {
    do {
      comm->checkGraphs();
      std::this_thread::sleep_for(kSlice);
    } while (keepWatching(comm));
    comm->noteGraphsGone();
  }

  bool keepWatching(const CommPtr& comm) {
    const std::lock_guard lock(mutex_);
    if (comm->hasGraphs()) {
      return true;
    }
    watched_.erase(comm);
    return false;
  }

  std::mutex mutex_;
  std::set<CommPtr> watched_;
};

}  // namespace tutti
