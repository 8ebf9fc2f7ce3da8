// Keeps the host memory of a tensor allocated while an operation uses it.

#pragma once

#include <pthread.h>

#include <c10/core/Storage.h>

#include <mutex>
#include <unordered_map>

namespace tutti {

// A reference to a storage does not keep its memory, since resize_(0) frees that, as FSDP often has it do.
// So a Lease replaces the storage's deleter with one that waits for the last lease to end. The deleter's
// argument stays as it is, because PyTorch's allocator of pinned memory relies on it.
class Lease {
 public:
  explicit Lease(c10::Storage storage) : storage_(std::move(storage)) {
    // A storage in shared memory has no allocator. It cannot be resized, and PyTorch knows it by its deleter.
    if (!storage_.resizable() || storage_.allocator() == nullptr) {
      return;
    }
    c10::DataPtr& pointer = storage_.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    context_ = pointer.get_context();
    if (context_ == nullptr) {
      return;
    }
    Table& table = Table::get();
    const std::lock_guard lock(table.mutex);
    Block& block = table.blocks[context_];
    const c10::DeleterFnPtr deleter = pointer.get_deleter();
    if (deleter != release && pointer.compare_exchange_deleter(deleter, release)) {
      block.deleter = deleter;
      ++block.owners;
    }
    ++block.owners;
  }

  Lease(Lease&& other) noexcept
      : storage_(std::move(other.storage_)), context_(std::exchange(other.context_, nullptr)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  Lease& operator=(Lease&&) = delete;

  ~Lease() {
    if (context_ != nullptr) {
      release(context_);
    }
  }

 private:
  struct Block {
    c10::DeleterFnPtr deleter = nullptr;
    int owners = 0;  // These are the leases, and the storage until it lets go.
  };

  // Tensors are freed until the process ends, and in forked children. So the table is never destroyed,
  // and no fork finds it locked.
  struct Table {
    static Table& get() {
      static Table* const instance = [] {
        const auto unlock = [] { get().mutex.unlock(); };
        pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
        return new Table;
      }();
      return *instance;
    }

    std::mutex mutex;
    std::unordered_map<void*, Block> blocks;
  };

  static void release(void* context) {
    Table& table = Table::get();
    std::unique_lock lock(table.mutex);
    Block& block = table.blocks[context];
    if (--block.owners > 0) {
      return;
    }
    const c10::DeleterFnPtr deleter = block.deleter;
    table.blocks.erase(context);
    lock.unlock();
    deleter(context);
  }

  c10::Storage storage_;
  void* context_ = nullptr;
};

}  // namespace tutti
