// A communicator of the C library, whose errors are exceptions that name ranks as the whole job does.

#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "interpreter.h"
#include "library.h"
#include "threads.h"

namespace tutti {

// Messages with these two tags carry the IDs of new communicators.
constexpr int kGroupTag = 0x7fffffff;
constexpr int kPairTag = kGroupTag - 1;

// A request that has been cancelled may be waiting for CUDA's driver, and that for a held stream.
constexpr std::chrono::seconds kCancelLimit{3};

// Communicator is safe for concurrent use. A function that begins operations returns null if they have
// succeeded already, and otherwise a request, which must be given to finish or to whenEnded.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(ncclComm_t handle, int rank, std::vector<uint64_t> globalRanks)
      : handle_(handle), rank_(rank), globalRanks_(std::move(globalRanks)) {}

  // unconnected returns the communicator of a replacement that has yet to join its job.
  static std::shared_ptr<Communicator> unconnected(int rank, std::vector<uint64_t> globalRanks) {
    auto made = std::make_shared<Communicator>(nullptr, rank, std::move(globalRanks));
    made->setCause(Error(ncclInvalidUsage, "tutti: a replacement's process groups work once it has made its Trainer"));
    return made;
  }

  std::shared_ptr<Communicator> unconnectedChild(const std::vector<int>& members) const {
    return unconnected(rankAmong(members), globalRanksOf(members));
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(globalRanks_.size()); }
  const std::vector<uint64_t>& globalRanks() const { return globalRanks_; }

  // start works on the operations in this thread, for as long as wait says.
  tuttiRequest_t start(c10::ArrayRef<tuttiOp_t> ops, milliseconds timeout, milliseconds wait) {
    return begin(timeout, [&](tuttiRequest_t* request) {
      return LIBRARY(tuttiStart)(handle_, ops.data(), ops.size(), wait.count(), request);
    });
  }

  tuttiRequest_t enqueue(c10::ArrayRef<tuttiOp_t> ops, milliseconds timeout, void* stream) {
    return begin(timeout, [&](tuttiRequest_t* request) {
      return LIBRARY(tuttiEnqueue)(handle_, ops.data(), ops.size(), static_cast<cudaStream_t>(stream), request);
    });
  }

  tuttiRequest_t receiveFromAny(const tuttiOp_t& op, milliseconds timeout, int* source) {
    return begin(timeout, [&](tuttiRequest_t* request) {
      return LIBRARY(tuttiRecvAny)(op.dst.data, op.dst.count, op.datatype, op.tag, source, handle_, request);
    });
  }

  // run returns when the operations have ended.
  void run(c10::ArrayRef<tuttiOp_t> ops, milliseconds timeout) {
    if (tuttiRequest_t request = start(ops, timeout, kSlice)) {
      check(finish(request, runSignalHandlers));
    }
  }

  // whenEnded has a thread of the library's call then with the request's error, or with null.
  void whenEnded(tuttiRequest_t request, std::function<void(std::exception_ptr)> then) {
    auto task = std::make_unique<std::function<void()>>([self = shared_from_this(), request, then = std::move(then)] {
      const ncclResult_t result = LIBRARY(tuttiRequestWait)(request, 0);
      then(result == ncclSuccess ? nullptr : std::make_exception_ptr(self->errorOf(result)));
    });
    const auto runTask = [](void* argument) {
      std::unique_ptr<std::function<void()>> task(static_cast<std::function<void()>*>(argument));
      (*task)();
      task.reset();
      Threads::get().noteTaskFinished();
    };
    Threads::get().expectTask();
    LIBRARY(tuttiRequestNotify)(request, runTask, task.release());
  }

  // makeChild returns a communicator of some ranks, all of which call it. If it fails, so does this one,
  // which keeps the others from waiting for this rank.
  std::shared_ptr<Communicator> makeChild(const std::vector<int>& members, int tag, int device, milliseconds timeout) {
    try {
      return join(shareId(members, tag, timeout), members, device, timeout);
    } catch (const Error& error) {
      revoke(error);
      throw;
    } catch (...) {
      revoke(interrupted());
      throw;
    }
  }

  void throwIfFailed() {
    ncclResult_t state = ncclSuccess;
    check(LIBRARY(ncclCommGetAsyncError)(handle_, &state));
    check(state);
    throwIfEnded();
  }

  bool hasFailed() const {
    ncclResult_t state = ncclSuccess;
    return ended_ || LIBRARY(ncclCommGetAsyncError)(handle_, &state) != ncclSuccess || state != ncclSuccess;
  }

  // fail fails a communicator for CUDA tensors on every rank, and releases no stream. It does so by cancelling a
  // receive with a tag that no rank sends on such a communicator.
  void fail() {
    static char unused = 0;
    const tuttiSide_t side{.data = &unused, .count = 1};
    const int peer = (rank_ + 1) % size();
    const tuttiOp_t op{.kind = tuttiOpRecv, .datatype = ncclUint8, .rank = peer, .tag = kPairTag, .dst = side};
    tuttiRequest_t request = nullptr;
    if (!hasFailed() && LIBRARY(tuttiStart)(handle_, &op, 1, 0, &request) == ncclInProgress) {
      LIBRARY(tuttiRequestCancel)(request);
      LIBRARY(tuttiRequestWait)(request, milliseconds(kCancelLimit).count());
    }
  }

  // revoke fails the communicator on every rank, and lets the streams go on that a failure holds.
  void revoke(const Error& cause) {
    setCause(cause);
    LIBRARY(ncclCommRevoke)(handle_, NCCL_REVOKE_DEFAULT);
  }

  void abort() {
    setCause(Error(ncclInvalidUsage, "tutti: the process group has been aborted"));
    LIBRARY(ncclCommAbort)(handle_);  // An error would only say that it has ended before.
  }

  // close returns the error of data that could not be delivered, or of a mismatch that no call has reported.
  std::optional<Error> close() {
    if (!setCause(Error(ncclInvalidUsage, "tutti: the process group has been destroyed"))) {
      LIBRARY(ncclCommAbort)(handle_);
      return std::nullopt;
    }
    const ncclResult_t result = LIBRARY(ncclCommDestroy)(handle_);
    return result == ncclSuccess ? std::nullopt : std::optional(lastError(result));
  }

  // hasEnded reports whether this rank has revoked, aborted or closed the communicator.
  bool hasEnded() const { return ended_; }

  static Error interrupted() {
    return {ncclInvalidUsage, "tutti: a signal has canceled the work of the process group"};
  }

 private:
  // The thread's deadline is taken back, since it would apply to PyTorch's NCCL back end under a preload.
  template <typename Begin>
  tuttiRequest_t begin(milliseconds timeout, Begin&& call) {
    throwIfEnded();
    tuttiRequest_t request = nullptr;
    LIBRARY(tuttiSetTimeout)(timeout.count());
    const ncclResult_t result = call(&request);
    LIBRARY(tuttiSetTimeout)(0);
    if (result != ncclInProgress) {
      check(result);
    }
    return request;
  }

  // finish waits for a request, and calls meanwhile after each slice. If that throws, the request is cancelled.
  template <typename Meanwhile>
  static ncclResult_t finish(tuttiRequest_t request, Meanwhile&& meanwhile) {
    auto cancel = c10::make_scope_exit([&] {
      LIBRARY(tuttiRequestCancel)(request);
      LIBRARY(tuttiRequestWait)(request, -1);
    });
    ncclResult_t result = LIBRARY(tuttiRequestWait)(request, kSlice.count());
    while (result == ncclInProgress) {
      meanwhile();
      result = LIBRARY(tuttiRequestWait)(request, kSlice.count());
    }
    cancel.release();
    return result;
  }

  int rankAmong(const std::vector<int>& members) const {
    return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  }

  std::vector<uint64_t> globalRanksOf(const std::vector<int>& members) const {
    std::vector<uint64_t> globalRanks(members.size());
    std::ranges::transform(members, globalRanks.begin(), [&](int member) { return globalRanks_[member]; });
    return globalRanks;
  }

  ncclUniqueId shareId(const std::vector<int>& members, int tag, milliseconds timeout) {
    ncclUniqueId id{};
    const auto message = [&](tuttiOpKind_t kind, int peer) {
      const tuttiSide_t side{.data = &id, .count = sizeof id};
      return tuttiOp_t{.kind = kind, .datatype = ncclUint8, .rank = peer, .tag = tag, .dst = side, .src = side};
    };
    if (rank_ != members.front()) {
      run(message(tuttiOpRecv, members.front()), timeout);
      return id;
    }
    check(LIBRARY(ncclGetUniqueId)(&id));
    std::vector<tuttiOp_t> sends;
    for (const int member : c10::ArrayRef(members).slice(1)) {
      sends.push_back(message(tuttiOpSend, member));
    }
    run(sends, timeout);
    return id;
  }

  std::shared_ptr<Communicator> join(ncclUniqueId id, const std::vector<int>& members, int device,
                                     milliseconds timeout) {
    const int rank = rankAmong(members);
    const auto child = std::make_shared<Communicator>(nullptr, rank, globalRanksOf(members));
    auto abortChild = c10::make_scope_exit([&] { child->abort(); });

    // A group makes a request of the call, which a signal or a failure of this communicator can then end.
    tuttiRequest_t request = child->begin(timeout, [&](tuttiRequest_t* made) {
      LIBRARY(tuttiSetDevice)(device);
      LIBRARY(ncclGroupStart)();
      LIBRARY(ncclCommInitRank)(&child->handle_, child->size(), id, rank);
      LIBRARY(tuttiSetDevice)(TUTTI_CURRENT_DEVICE);
      return LIBRARY(tuttiGroupEndAsync)(made);
    });
    child->check(finish(request, [&] {
      runSignalHandlers();
      throwIfFailed();
    }));
    abortChild.release();
    return child;
  }

  void check(ncclResult_t result) {
    if (result != ncclSuccess) {
      throw errorOf(result);
    }
  }

  // Once this rank has ended the communicator, the reason for that explains every failure.
  Error errorOf(ncclResult_t result) {
    Error error = lastError(result);
    const std::lock_guard lock(mutex_);
    return cause_.value_or(std::move(error));
  }

  // lastError returns the error of this thread's last call.
  Error lastError(ncclResult_t result) const {
    std::string words = LIBRARY(tuttiGetLastError)();
    if (const size_t space = words.find(' '); space == words.find(": ") + 1) {
      words.erase(0, space + 1);  // That is the name of the C function.
    }
    if (result != ncclRemoteError && result != ncclTimeout) {
      return {result, words};
    }
    const std::optional<int> culprit = firstFailedRank();
    const std::optional<int> globalRank = culprit ? std::optional<int>(globalRanks_[*culprit]) : std::nullopt;
    const bool isLate = words.find("deadline exceeded") != std::string::npos;  // It may be a peer's deadline.
    if (globalRank != culprit) {
      words = c10::str("global rank ", *globalRank, isLate ? " is late" : " failed",
                       "; in the numbers of its group: ", words);
    }
    return {result, isLate ? timedOut(words) : words, globalRank};
  }

  std::optional<int> firstFailedRank() const {
    std::vector<int> ranks(size());
    int count = 0;
    const bool known = LIBRARY(tuttiCommFailedRanks)(handle_, ranks.data(), &count) == ncclSuccess && count > 0;
    return known ? std::optional(ranks.front()) : std::nullopt;
  }

  // setCause reports whether it is the first.
  bool setCause(const Error& cause) {
    const std::lock_guard lock(mutex_);
    if (cause_) {
      return false;
    }
    cause_ = cause;
    ended_ = true;
    return true;
  }

  void throwIfEnded() {
    if (ended_) {
      const std::lock_guard lock(mutex_);
      throw Error(cause_.value());
    }
  }

  ncclComm_t handle_;
  const int rank_;
  const std::vector<uint64_t> globalRanks_;

  std::mutex mutex_;
  std::optional<Error> cause_;
  std::atomic<bool> ended_ = false;  // It spares each call the lock.
};

}  // namespace tutti
