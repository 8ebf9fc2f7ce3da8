// A flight recorder for PyTorch before it opened its own to other back ends. Python adds these entries to PyTorch's
// dumps.

#pragma once

#include <ATen/ATen.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "summary.h"

namespace tutti {

// Recorder keeps the latest calls of all groups in a ring. It has no room until Python gives it some.
class Recorder {
 public:
  using Id = int64_t;
  static constexpr Id kNotRecorded = -1;

  struct Group {
    std::string name, description;
    std::vector<uint64_t> globalRanks;
    int rank;
  };

  static Recorder& get() {
    static auto* const instance = new Recorder;
    return *instance;
  }

  // setCapacity comes before the first call.
  void setCapacity(size_t capacity) {
    capacity_ = capacity;
    isPyTorchs_ = false;
  }

  // isPyTorchs reports whether PyTorch records the calls itself.
  bool isPyTorchs() const { return isPyTorchs_; }

  Id record(const std::shared_ptr<const Group>& group, const Summary& summary) {
    if (capacity_ == 0) {
      return kNotRecorded;
    }
    const std::lock_guard lock(mutex_);
    Entry& entry = ring_.size() < capacity_ ? ring_.emplace_back() : ring_[next_ % capacity_];
    if (entry.group != group) {
      entry.group = group;
    }
    entry.id = next_;
    entry.summary = summary;
    entry.inputs.assign(std::exchange(entry.summary.inputs, {}));
    entry.outputs.assign(std::exchange(entry.summary.outputs, {}));
    entry.created = now();
    entry.completed = 0;
    entry.retired = false;
    return next_++;
  }

  void retire(Id id, bool succeeded) {
    if (id == kNotRecorded) {
      return;
    }
    const std::lock_guard lock(mutex_);
    Entry& entry = ring_[id % capacity_];
    if (entry.id == id) {
      entry.retired = true;
      entry.completed = succeeded ? now() : 0;
    }
  }

  // dump returns the entries from the oldest on, with PyTorch's keys. Each also has its group's ranks.
  pybind11::list dump() {
    std::unique_lock lock(mutex_);
    std::vector<Entry> entries = ring_;
    lock.unlock();
    std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return a.id < b.id; });
    pybind11::list dumped;
    for (const Entry& entry : entries) {
      dumped.append(describe(entry));
    }
    return dumped;
  }

 private:
  struct Shapes {
    void assign(at::TensorList tensors) {
      dtypes.clear();
      sizes.clear();
      for (const at::Tensor& tensor : tensors) {
        dtypes.push_back(tensor.scalar_type());
        sizes.emplace_back(tensor.sizes());
      }
    }

    void describe(pybind11::dict& into, const std::string& role) const {
      pybind11::list dumpedSizes, dumpedDtypes;
      for (size_t i = 0; i < sizes.size(); ++i) {
        dumpedSizes.append(std::vector(sizes[i].begin(), sizes[i].end()));
        dumpedDtypes.append(c10::toString(dtypes[i]));
      }
      into[pybind11::str(role + "_sizes")] = dumpedSizes;
      into[pybind11::str(role + "_dtypes")] = dumpedDtypes;
    }

    c10::SmallVector<at::ScalarType, 1> dtypes;
    c10::SmallVector<at::DimVector, 1> sizes;
  };

  struct Entry {
    Id id = 0;
    std::shared_ptr<const Group> group;
    Summary summary;
    Shapes inputs, outputs;
    int64_t created = 0, completed = 0;
    bool retired = false;
  };

  static int64_t now() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

  static std::string nameOf(const Entry& entry) {
    const Summary& summary = entry.summary;
    if (summary.peer == Summary::kNoPeer) {
      return summary.title;
    }
    return c10::str(summary.title, " ", entry.group->rank, summary.type == c10d::OpType::SEND ? "->" : "<-",
                    summary.peer);
  }

  static pybind11::dict describe(const Entry& entry) {
    pybind11::dict dumped;
    dumped["process_group"] = std::pair(entry.group->name, entry.group->description);
    dumped["ranks"] = entry.group->globalRanks;
    dumped["profiling_name"] = nameOf(entry);
    dumped["is_p2p"] = entry.summary.isMessage();
    dumped["collective_seq_id"] = entry.summary.collectives;
    dumped["p2p_seq_id"] = entry.summary.messages;
    dumped["op_id"] = entry.summary.collectives + entry.summary.messages;
    dumped["timeout_ms"] = entry.summary.timeout.count();
    dumped["state"] = entry.completed != 0 ? "completed" : "scheduled";
    dumped["retired"] = entry.retired;
    dumped["time_created_ns"] = entry.created;
    dumped["time_discovered_completed_ns"] = entry.completed != 0 ? std::optional(entry.completed) : std::nullopt;
    entry.inputs.describe(dumped, "input");
    entry.outputs.describe(dumped, "output");
    return dumped;
  }

  size_t capacity_ = 0;
  bool isPyTorchs_ = true;
  std::mutex mutex_;
  std::vector<Entry> ring_;
  Id next_ = 0;
};

}  // namespace tutti
