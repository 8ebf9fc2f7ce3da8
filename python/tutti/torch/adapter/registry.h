// The groups of this process, for what concerns them all: its exit, and a signal.

#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "group.h"

namespace tutti {

// Registry keeps no group alive.
class Registry {
 public:
  static Registry& get() {
    static auto* const instance = new Registry;
    return *instance;
  }

  void add(const std::shared_ptr<Group>& group) {
    const std::lock_guard lock(mutex_);
    std::erase_if(groups_, [](const auto& each) { return each.expired(); });
    groups_.push_back(group);
  }

  // groups returns them from the newest to the oldest.
  std::vector<std::shared_ptr<Group>> groups() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Group>> alive;
    for (auto each = groups_.rbegin(); each != groups_.rend(); ++each) {
      if (auto group = each->lock()) {
        alive.push_back(std::move(group));
      }
    }
    return alive;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Group>> groups_;
};

}  // namespace tutti
