// Allocates CPU tensors in shareable memory, which the other ranks of the host read in place.

#pragma once

#include <unistd.h>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/Logging.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "library.h"

namespace tutti {

// An allocation of the library's takes a file descriptor, and each peer must map it. So a Pool allocates *segments*,
// and cuts *blocks* from them by best fit. It is safe for concurrent use.
//
// A forked child shares the segments with its parent. It must neither reuse a block nor free a segment, so it leaves
// the pool alone, and gets ordinary memory.
class Pool : public c10::Allocator {
 public:
  // This pool is for the program's own tensors and DDP's buckets. It frees a segment along with its last block.
  static Pool& forTensors() {
    static auto* const pool = new Pool(false, [](void* data) { forTensors().free(data); });
    return *pool;
  }

  // This one is for FSDP2, which allocates its buffers again in every step. It keeps unused segments until trim.
  static Pool& forBuffers() {
    static auto* const pool = new Pool(true, [](void* data) { forBuffers().free(data); });
    return *pool;
  }

  at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) {
    return at::detail::empty_generic(shape, this, c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
  }

  // Collectives work on any memory, so ordinary memory serves if there is no other.
  c10::DataPtr allocate(size_t size) override {
    void* const data = size == 0 || size > kLargest || isInherited() ? nullptr : take(size);
    if (data == nullptr) {
      return c10::GetDefaultCPUAllocator()->allocate(size);
    }
    return {data, data, deleter_, at::kCPU};
  }

  void copy_data(void* dst, const void* src, size_t size) const override { default_copy_data(dst, src, size); }

  // trim frees the segments that have been kept for reuse. Those still in use will go with their last blocks.
  void trim() {
    if (!isInherited()) {
      const std::lock_guard lock(mutex_);
      freeUnusedSegments();
      for (auto& [_, segment] : segments_) {
        segment.isKept = false;
      }
    }
  }

 private:
  // This size holds one of DDP's default buckets, and lets 16 GiB of tensors take at most 1024 descriptors.
  // Pages that are never touched cost nothing.
  static constexpr size_t kSegment = size_t{32} << 20;
  static constexpr size_t kAlignment = 64;             // It is PyTorch's own, and a cache line.
  static constexpr size_t kLargest = size_t{1} << 46;  // It keeps sizes from overflowing. No host has that much.

  struct Segment {
    size_t size;
    bool isKept;  // while it is unused
  };

  struct Block {
    char* segment;
    size_t size;
    bool isFree;
  };
  using Blocks = std::map<char*, Block>;

  Pool(bool caches, c10::DeleterFnPtr deleter) : caches_(caches), deleter_(deleter) {}

  // The process is noted before the mutex is first locked, so a child never waits for a thread that it lacks.
  bool isInherited() {
    const pid_t own = getpid();
    pid_t first = 0;
    return !process_.compare_exchange_strong(first, own) && first != own;
  }

  char* take(size_t size) {
    size = (size + kAlignment - 1) / kAlignment * kAlignment;
    const std::lock_guard lock(mutex_);
    if (vacant_.lower_bound({size, nullptr}) == vacant_.end() && !grow(std::max(size, kSegment))) {
      return nullptr;
    }
    char* const data = vacant_.extract(vacant_.lower_bound({size, nullptr})).value().second;
    Block& block = blocks_.at(data);
    if (block.size > size) {
      addVacancy(data + size, block.segment, block.size - size);
    }
    block.size = size;
    block.isFree = false;
    return data;
  }

  // The unused segments have proved too small, so they make way for the new one.
  bool grow(size_t size) {
    freeUnusedSegments();
    void* memory = nullptr;
    if (LIBRARY(tuttiShareableAlloc)(&memory, size) != ncclSuccess) {
      if (!std::exchange(hasWarned_, true)) {
        LOG(WARNING) << "tutti: a tensor gets ordinary memory: " << LIBRARY(tuttiGetLastError)();
      }
      return false;
    }
    char* const segment = static_cast<char*>(memory);
    segments_[segment] = {.size = size, .isKept = caches_};
    addVacancy(segment, segment, size);
    return true;
  }

  void free(void* data) {
    if (isInherited()) {
      return;
    }
    const std::lock_guard lock(mutex_);
    auto first = blocks_.find(static_cast<char*>(data));
    auto end = std::next(first);
    char* const segment = first->second.segment;
    const auto adjoins = [&](Blocks::iterator other) {
      return other->second.isFree && other->second.segment == segment;
    };
    if (first != blocks_.begin() && adjoins(std::prev(first))) {
      --first;
    }
    if (end != blocks_.end() && adjoins(end)) {
      ++end;
    }
    char* const start = first->first;
    size_t size = 0;
    while (first != end) {
      size += first->second.size;
      vacant_.erase({first->second.size, first->first});
      first = blocks_.erase(first);
    }
    addVacancy(start, segment, size);
    if (isUnused(segment) && !segments_.at(segment).isKept) {
      freeSegment(segment);
    }
  }

  void addVacancy(char* start, char* segment, size_t size) {
    blocks_[start] = {.segment = segment, .size = size, .isFree = true};
    vacant_.emplace(size, start);
  }

  bool isUnused(char* segment) const { return vacant_.contains({segments_.at(segment).size, segment}); }

  void freeUnusedSegments() {
    for (auto next = segments_.begin(); next != segments_.end();) {
      char* const segment = (next++)->first;
      if (isUnused(segment)) {
        freeSegment(segment);
      }
    }
  }

  void freeSegment(char* segment) {
    vacant_.erase({segments_.at(segment).size, segment});
    blocks_.erase(segment);
    segments_.erase(segment);
    LIBRARY(tuttiShareableFree)(segment);
  }

  const bool caches_;
  const c10::DeleterFnPtr deleter_;
  std::atomic<pid_t> process_ = 0;  // the first to use the pool

  std::mutex mutex_;  // It guards the rest.
  std::map<char*, Segment> segments_;
  Blocks blocks_;                              // They cover the segments, and no two free ones of a segment adjoin.
  std::set<std::pair<size_t, char*>> vacant_;  // These are the free blocks, by size.
  bool hasWarned_ = false;
};

}  // namespace tutti
