// Queues the calls on CUDA tensors on streams.

#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <vector>

#include "cuda_driver.h"
#include "device_task.h"
#include "fence.h"
#include "graph_watch.h"
#include "own_streams.h"
#include "stream_order.h"

namespace tutti {

// DeviceQueue owns a group's communicators for CUDA tensors. It makes them on first use, when the rank has chosen its
// GPU. All commands are queued by the caller's thread, since a launch from another could deadlock behind a waiting
// stream.
class DeviceQueue {
 public:
  using TaskPtr = std::shared_ptr<DeviceTask>;

  DeviceQueue(std::shared_ptr<Communicator> host, std::shared_ptr<PendingTasks> pending)
      : host_(std::move(host)), pending_(std::move(pending)) {}

  const bool waitsBlockHost = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT"}, false);

  void connect(at::Device device, milliseconds timeout) {
    const std::lock_guard lock(queueing_);
    chooseDevice(device);
    groupCommunicator(timeout);
  }

  // admit refuses a call that cannot be queued.
  void admit(at::Device device) {
    const Capture capture = captureOf(currentStream(device));
    if (capture == kInvalidCapture) {
      refuse("an earlier error has invalidated the capture of this CUDA graph");
    }
    if (capture != kNoCapture && waitsBlockHost) {
      refuse("a CUDA graph cannot capture waits that block the host: unset TORCH_NCCL_BLOCKING_WAIT");
    }
    const std::lock_guard lock(queueing_);
    chooseDevice(device);
  }

  // A collective that its caller waits for goes on the current stream, and any other on a stream of the group's.
  void submitCollective(const TaskPtr& task, bool isAsync) {
    const std::lock_guard lock(queueing_);
    const auto comm = groupCommunicator(task->timeout);
    const bool isInline = !isAsync && !waitsBlockHost && comm->follow(task->standing_);
    const Place place = placeOn([&](OwnStreams& own) {
      return isInline ? currentStream(device()) : own.forCollectives(device());
    });
    if (place.capture != kNoCapture) {
      order_.prepare(place.stream, place.capture);
      enqueue(task, comm, place, std::nullopt);
      if (task->done_) {
        order_.add(place.stream, place.capture, task->done_);
      }
      return;
    }
    StreamOrder::Footprint footprint(task->storages_);
    order_.prepare(place.stream, footprint);
    enqueue(task, comm, place, std::nullopt);
    if (task->done_) {
      order_.add(place.stream, std::move(footprint), task->done_);
    }
  }

  // The messages of a batch progress together. Every rank takes its peers in rising order, so that no
  // ranks wait for each other in a circle while they make communicators.
  void submitMessages(std::vector<TaskPtr> tasks) {
    const std::lock_guard lock(queueing_);
    std::stable_sort(tasks.begin(), tasks.end(), [](const auto& a, const auto& b) { return a->peer < b->peer; });
    std::map<int, std::vector<TaskPtr>> byCommunicator;
    for (const TaskPtr& task : tasks) {
      byCommunicator[connectForMessages(task->peer, task->timeout)].push_back(task);
    }
    for (const auto& [key, batch] : byCommunicator) {
      const auto peerInPair = key == kWholeGroup ? std::nullopt : std::optional<int>(key > host_->rank());
      const TaskPtr& first = batch.front();
      enqueue(batch, communicator(key), placeOn([&](OwnStreams& own) { return own.forMessage(first); }), peerInPair);
    }
  }

  // gpuInUse returns the group's GPU, or until it has one the calling thread's.
  std::optional<at::Device> gpuInUse() {
    const std::lock_guard lock(mutex_);
    return device_ ? device_ : gpuOfThisThread();
  }

  // isCapturing reports whether the calling thread's current stream is in a capture.
  bool isCapturing() {
    const std::optional<at::Device> gpu = gpuInUse();
    return gpu && captureOf(currentStream(*gpu)) != kNoCapture;
  }

  bool hasGraphs() {
    return std::ranges::any_of(communicators(), [](const auto& comm) { return comm->hasGraphs(); });
  }

  // fence follows the current stream and the collectives so far. There is none if the rank has not used a GPU.
  std::optional<Fence> fence() {
    const std::optional<at::Device> gpu = gpuInUse();
    if (!gpu) {
      return std::nullopt;
    }
    Fence::Events events = order_.unfinished();
    events.push_back(std::make_shared<Event>(currentStream(*gpu)));
    return Fence(std::move(events), communicator(kWholeGroup));
  }

  // cancelWorkBehindUnfinished comes before the communicators end. That lets streams go on with wrong results, which
  // work that any other communicator has queued behind them would hand to its peers.
  void cancelWorkBehindUnfinished(bool replaysHaveEnded) {
    for (const auto& comm : communicators()) {
      comm->checkGraphs();
      const bool mayCutReplayShort = comm->hasGraphs() && (!replaysHaveEnded || comm->failure());
      if (comm->hasUnfinishedFollowed() || mayCutReplayShort) {
        cancelWorkOfAllBut(comm);
      }
    }
  }

  std::vector<std::shared_ptr<DeviceCommunicator>> communicators() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<DeviceCommunicator>> all;
    all.reserve(communicators_.size());
    for (const auto& entry : communicators_) {
      all.push_back(entry.second);
    }
    return all;
  }

 private:
  // This is the key of the group's communicator. A pair's key is the other rank.
  static constexpr int kWholeGroup = -1;

  // cancelWorkOfAllBut fails the queued work and the graphs of the process's other communicators, and waits for that work to end.
  static void cancelWorkOfAllBut(const std::shared_ptr<DeviceCommunicator>& comm) {
    const Error cause = comm->failure().value_or(
        Error(ncclInvalidUsage, "tutti: this work was queued behind that of a process group which has been aborted"));
    std::vector<TaskPtr> others;
    for (const auto& each : pendingInProcess().list()) {
      if (const auto task = std::static_pointer_cast<DeviceTask>(each); task->comm_ != comm) {
        task->comm_->noteFailure(cause, task->mustFinish());
        task->cancel();
        others.push_back(task);
      }
    }
    for (const auto& other : GraphWatch::get().watched()) {
      if (other != comm) {
        other->failGraphs(cause);
      }
    }
    const Clock::time_point deadline = Clock::now() + kCancelLimit;
    for (const TaskPtr& task : others) {
      task->endsWithin(deadline - Clock::now());
    }
  }

  // Place says where a call is queued.
  struct Place {
    c10::Stream caller;  // the caller's current stream
    Capture capture;     // the one that the caller's stream is in
    c10::Stream stream;
  };

  // These are the tasks of all groups. They may end after the program's static objects.
  static PendingTasks& pendingInProcess() {
    static auto* const tasks = new PendingTasks;
    return *tasks;
  }

  at::Device device() const { return device_.value(); }

  void chooseDevice(at::Device device) {
    const std::lock_guard lock(mutex_);
    if (device_.value_or(device) != device) {
      refuse("a rank has one GPU in a group, and this one has used ", this->device(), ", not ", device);
    }
    device_ = device;
  }

  // In a capture the copies go on another stream, so that they run now and are no part of the graph.
  void loadKernels() {
    c10::OptionalStreamGuard guard;
    if (captureOf(currentStream(device())) != kNoCapture) {
      guard.reset_stream(streams_.forCollectives(device()));
    }
    const RelaxedCaptureMode relaxed;
    loadCopyKernels(device());
  }

  // A stream stays in a capture until that ends, and would draw other calls into it. So captures have streams
  // of their own.
  template <typename Choose>
  Place placeOn(Choose&& choose) {
    const c10::Stream caller = currentStream(device());
    const Capture capture = captureOf(caller);
    return {caller, capture, choose(capture == kNoCapture ? streams_ : streamsForCaptures_)};
  }

  // communicator returns null if there is none with that key yet.
  std::shared_ptr<DeviceCommunicator> communicator(int key) {
    const std::lock_guard lock(mutex_);
    const auto found = communicators_.find(key);
    return found == communicators_.end() ? nullptr : found->second;
  }

  std::shared_ptr<DeviceCommunicator> groupCommunicator(milliseconds timeout) {
    if (auto comm = communicator(kWholeGroup)) {
      return comm;
    }
    std::vector<int> members(host_->size());
    std::iota(members.begin(), members.end(), 0);
    return makeCommunicator(kWholeGroup, members, kGroupTag, timeout);
  }

  // Messages go through the group's communicator. Until that exists a pair makes one of its own, since the other ranks
  // take no part. Both ends choose alike, because making either communicator needs both.
  int connectForMessages(int peer, milliseconds timeout) {
    if (communicator(peer)) {
      return peer;
    }
    if (communicator(kWholeGroup)) {
      return kWholeGroup;
    }
    const int own = host_->rank();
    const auto members = peer == own ? std::vector{own} : std::vector{std::min(own, peer), std::max(own, peer)};
    makeCommunicator(peer, members, kPairTag, timeout);
    return peer;
  }

  std::shared_ptr<DeviceCommunicator> makeCommunicator(int key, const std::vector<int>& members, int tag,
                                                       milliseconds timeout) {
    loadKernels();
    auto made =
        std::make_shared<DeviceCommunicator>(host_->makeChild(members, tag, device().index(), timeout), waitsBlockHost);
    std::unique_lock lock(mutex_);
    communicators_.emplace(key, made);
    lock.unlock();
    if (host_->hasEnded()) {  // Another thread has ended the group, and may have missed this communicator.
      made->comm->abort();
    }
    return made;
  }

  // enqueue makes one request of some tasks. An error of the library's goes to the tasks, and from there to whoever
  // waits.
  void enqueue(c10::ArrayRef<TaskPtr> tasks, const std::shared_ptr<DeviceCommunicator>& comm, const Place& place,
               std::optional<int> peerInPair) {
    for (const TaskPtr& task : tasks) {
      task->comm_ = comm;
    }
    const auto letGo = c10::make_scope_exit([&] {
      for (const TaskPtr& task : tasks) {
        task->storages_.clear();
        task->call_.release();  // The allocator reuses a temporary only in the order of its stream.
      }
    });
    tuttiRequest_t request = nullptr;
    try {
      comm->throwIfFailed();
      if (place.capture != kNoCapture) {
        comm->noteGraph(place.caller, place.capture);
        GraphWatch::get().watch(comm);
      }
      followCaller(tasks, place);
      const c10::StreamGuard guard(place.stream);  // In a capture, temporaries then come from the graph's own pool.
      request = comm->comm->enqueue(copyIn(tasks, peerInPair), tasks.front()->timeout, place.stream.native_handle());
    } catch (const Error&) {
      endUnqueued(tasks, std::current_exception());
      return;
    } catch (...) {
      endUnqueued(tasks, std::current_exception());
      comm->noteRaised();
      throw;
    }
    track(tasks, request);  // This comes first, since a copy may block behind an operation that then fails.
    copyOut(tasks, place);
  }

  void track(c10::ArrayRef<TaskPtr> tasks, tuttiRequest_t request) const {
    for (const TaskPtr& task : tasks) {
      task->profilerEvent.end();  // The profiler shows the GPU's kernels by themselves.
      task->request_ = request;
      task->outlastCall(pending_);
      pendingInProcess().add(task);
    }
    if (request == nullptr) {
      end(tasks, nullptr);
    } else {
      tasks.front()->comm_->comm->whenEnded(request, [tasks = tasks.vec()](const auto& error) { end(tasks, error); });
    }
  }

  // The stream waits for the inputs, and the allocator for the stream, even if a storage is freed or resized.
  // In a capture, a CapturedCall keeps the memory instead.
  static void followCaller(c10::ArrayRef<TaskPtr> tasks, const Place& place) {
    if (place.stream == place.caller) {
      return;
    }
    Event(place.caller).block(place.stream);
    if (place.capture != kNoCapture) {
      return;
    }
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    for (const TaskPtr& task : tasks) {
      for (const c10::Storage& storage : task->storages_) {
        cuda.recordDataPtrOnStream(storage.data_ptr(), place.stream);
      }
    }
  }

  static c10::SmallVector<tuttiOp_t, 1> copyIn(c10::ArrayRef<TaskPtr> tasks, std::optional<int> peerInPair) {
    c10::SmallVector<tuttiOp_t, 1> ops;
    for (const TaskPtr& task : tasks) {
      for (tuttiOp_t op : task->call_.copyIn()) {
        op.rank = peerInPair.value_or(op.rank);
        ops.push_back(op);
      }
    }
    return ops;
  }

  static void copyOut(c10::ArrayRef<TaskPtr> tasks, const Place& place) {
    const c10::StreamGuard guard(place.stream);
    for (const TaskPtr& task : tasks) {
      task->call_.copyOut();
    }
    const auto done = std::make_shared<Event>(place.stream);
    for (const TaskPtr& task : tasks) {
      task->stream_ = place.stream;
      task->done_ = done;
      if (place.capture == kNoCapture) {
        task->keepForeignMemory();
      } else {
        task->captured_ =
            std::make_unique<CapturedCall>(place.capture, place.caller, place.stream, done, std::move(task->storages_));
      }
    }
  }

  static void end(DeviceTask& task, const std::exception_ptr& error) {
    pendingInProcess().remove(task.shared_from_this());
    task.end(error);
  }

  static void endUnqueued(c10::ArrayRef<TaskPtr> tasks, const std::exception_ptr& error) {
    for (const TaskPtr& task : tasks) {
      task->comm_->noteUnqueued(task->standing_, asError(error));
      end(*task, error);
    }
  }

  static void end(c10::ArrayRef<TaskPtr> tasks, const std::exception_ptr& error) {
    for (const TaskPtr& task : tasks) {
      if (error) {
        task->comm_->noteFailure(asError(error), task->mustFinish());
      } else {
        task->comm_->noteSuccess(task->standing_);
      }
      end(*task, error);
    }
  }

  const std::shared_ptr<Communicator> host_;
  const std::shared_ptr<PendingTasks> pending_;
  StreamOrder order_;

  // This lock is held while a call is queued, which may take long. It guards the streams.
  std::mutex queueing_;
  OwnStreams streams_, streamsForCaptures_;

  // The rest is written under both locks, so that an abort or a barrier can read it under this one alone.
  std::mutex mutex_;
  std::optional<at::Device> device_;
  std::map<int, std::shared_ptr<DeviceCommunicator>> communicators_;
};

}  // namespace tutti
