// One rank's end of a process group: it routes calls to the queues, and ends them.

#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <vector>

#include "device_queue.h"
#include "host_queue.h"
#include "sparse.h"
#include "work.h"

namespace tutti {

// Group is safe for concurrent use, but for batches, which belong to one thread at a time.
class Group {
 public:
  Group(std::shared_ptr<Communicator> host, milliseconds timeout)
      : timeout(timeout),
        host_(std::move(host)),
        hostQueue_(std::make_shared<HostQueue>(host_, pending_)),
        deviceQueue_(std::make_shared<DeviceQueue>(host_, pending_)) {}

  Communicator& host() const { return *host_; }
  uint64_t collectives() const { return collectives_; }

  bool usesCuda() const { return deviceQueue_->gpuInUse().has_value(); }
  void connect(at::Device device) { deviceQueue_->connect(device, timeout); }

  AnyWork submit(Summary summary, Call&& call, bool isAsync) {
    call.seal();
    AnyWork work = call.device().is_cuda() ? submitOnDevice(summary, std::move(call), isAsync)
                                           : submitOnHost(summary, std::move(call), isAsync);
    return noteInBatch(std::move(work));
  }

  // A barrier meets the other ranks on the host, once this rank's GPU has caught up.
  AnyWork submitBarrier(Summary summary, bool isAsync) {
    if (deviceQueue_->isCapturing()) {
      refuse("a CUDA graph cannot capture a barrier, which blocks the host: use the all_reduce of a small tensor");
    }
    std::optional<Fence> fence = deviceQueue_->fence();
    if (!fence) {
      Call call = newCall();
      call.addBarrier();
      return submit(summary, std::move(call), isAsync);
    }
    return submitProcedure(summary, [fence = std::move(*fence)](Communicator& host, milliseconds limit) {
      fence.await(host, limit);
      host.run(tuttiOp_t{.kind = tuttiOpBarrier}, limit);
    });
  }

  // The sizes depend on the data, so a CUDA tensor goes through the host, and the call blocks.
  AnyWork submitSparseSum(Summary summary, const at::Tensor& tensor, bool averages) {
    refuseInCapture(tensor, "the all_reduce of a sparse tensor");
    const PlainDispatch plain;
    const at::Tensor onHost = tensor.cpu();
    AnyWork work = submitProcedure(summary, [onHost, averages](Communicator& host, milliseconds limit) {
      sumSparse(host, onHost, averages, limit);
    });
    if (tensor.is_cuda()) {
      work->wait();
      tensor.copy_(onHost.to(tensor.device()));
    }
    return work;
  }

  Call newCall() const { return {host_->rank(), host_->size()}; }

  void startBatch() { batch_.emplace(); }

  void dropBatch() { batch_.reset(); }

  AnyWork endBatch() {
    OpenBatch batch = std::exchange(batch_, std::nullopt).value_or(OpenBatch{});
    deviceQueue_->submitMessages(std::move(batch.deviceMessages));
    return c10::make_intrusive<Batch>(host_->rank(), std::move(batch.works));
  }

  // close lets the work finish that peers may need. It throws if data was lost, or if the program could
  // otherwise go on to use wrong results.
  void close() {
    if (!isInThisProcess() || isClosing_.exchange(true)) {
      return;
    }
    const WithoutGil withoutGil;
    auto abortOnError = c10::make_scope_exit([&] { abort(); });
    std::optional<Error> hold = drain();
    hold = hold ? hold : awaitReplays();
    const bool cutsShort = std::ranges::any_of(pending_->list(), [](const auto& task) { return !task->hasEnded(); });
    deviceQueue_->cancelWorkBehindUnfinished(!hold);
    std::optional<Error> loss = host_->close();
    for (const auto& each : deviceQueue_->communicators()) {
      hold = hold ? hold : each->unknownFailure();
      const std::optional<Error> deviceLoss = each->comm->close();
      loss = loss || each->failure() ? loss : deviceLoss;
    }
    abortOnError.release();
    if (hold && !Watchdog::get().programKnows.exchange(true)) {
      throw Error(*hold);
    }
    if (loss && !cutsShort) {
      throw Error(*loss);
    }
  }

  void abort() {
    if (!isInThisProcess()) {
      return;
    }
    isClosing_ = true;
    host_->abort();
    deviceQueue_->cancelWorkBehindUnfinished(false);
    for (const auto& each : deviceQueue_->communicators()) {
      each->comm->abort();
    }
  }

  // revoke fails the group on every rank, and lets its streams go on with arbitrary results.
  void revoke(const Error& cause) {
    host_->revoke(cause);
    for (const auto& each : deviceQueue_->communicators()) {
      each->comm->revoke(cause);
    }
  }

  // awaitPending returns when the calls so far have ended.
  void awaitPending() {
    for (const auto& task : pending_->list()) {
      while (!task->endsWithin(kSlice)) {
        runSignalHandlers();
      }
    }
  }

  void cancelPendingFutures() {
    for (const auto& task : pending_->list()) {
      if (task->hasFuture() && !task->hasEnded()) {
        task->cancel();
      }
    }
  }

  // failure returns the error of any of the group's communicators.
  std::optional<Error> failure() {
    try {
      host_->throwIfFailed();
      for (const auto& each : deviceQueue_->communicators()) {
        each->comm->throwIfFailed();
      }
    } catch (const Error& error) {
      return error;
    }
    return std::nullopt;
  }

  std::atomic<milliseconds> timeout;
  std::shared_ptr<const Recorder::Group> identity;  // It is set before the first call.

 private:
  // A send that has not been received for this long when its group is destroyed is taken to be unmatched.
  static constexpr std::chrono::seconds kSendGrace{10};

  struct OpenBatch {
    Batch::Parts works;
    std::vector<DeviceQueue::TaskPtr> deviceMessages;  // They are queued together when the batch ends.
  };

  // A forked child has a copy of the group, and must leave it alone.
  bool isInThisProcess() const { return getpid() == process_; }

  // enter numbers a call, gives it its timeout, and records it.
  Recorder::Id enter(Summary& summary) {
    const bool isMessage = summary.isMessage();
    summary.collectives = isMessage ? collectives_.load() : ++collectives_;
    summary.messages = isMessage ? ++messages_ : messages_.load();
    if (summary.timeout <= milliseconds(0)) {
      summary.timeout = timeout;
    }
    return Recorder::get().record(identity, summary);
  }

  AnyWork noteInBatch(AnyWork work) {
    if (batch_) {
      batch_->works.push_back(work);
    }
    return work;
  }

  // As with NCCL, a synchronous call need not return a work. Making one and waiting for it in Python takes longer than
  // a small collective does. But the profiler and a batch need one, and so does PyTorch's own flight recorder.
  bool needsWork() const { return at::hasCallbacks() || batch_ || Recorder::get().isPyTorchs(); }

  AnyWork newWork(const Summary& summary, std::shared_ptr<Task> task) const {
    return c10::make_intrusive<Work>(host_->rank(), summary, std::move(task));
  }

  HostQueue::TaskPtr newHostTask(Summary& summary, Call&& call) {
    const Recorder::Id record = enter(summary);
    return std::make_shared<HostTask>(hostQueue_, summary, std::move(call), record);
  }

  AnyWork submitOnHost(Summary& summary, Call&& call, bool isAsync) {
    const HostQueue::TaskPtr task = newHostTask(summary, std::move(call));
    AnyWork work = isAsync || needsWork() ? newWork(summary, task) : nullptr;
    if (summary.isMessage()) {
      hostQueue_->submitMessage(task);
    } else {
      hostQueue_->submitCollective(task, isAsync);
    }
    if (!work) {
      task->wait(kNoTimeout);
    }
    return work;
  }

  AnyWork submitProcedure(Summary& summary, HostTask::Procedure procedure) {
    const HostQueue::TaskPtr task = newHostTask(summary, newCall());
    AnyWork work = newWork(summary, task);
    hostQueue_->submitProcedure(task, std::move(procedure));
    return noteInBatch(std::move(work));
  }

  AnyWork submitOnDevice(Summary& summary, Call&& call, bool isAsync) {
    deviceQueue_->admit(call.device());
    const Recorder::Id record = enter(summary);
    const auto task = std::make_shared<DeviceTask>(deviceQueue_->waitsBlockHost, summary, std::move(call), record);
    AnyWork work = newWork(summary, task);
    if (!summary.isMessage()) {
      deviceQueue_->submitCollective(task, isAsync);
    } else if (batch_) {
      batch_->deviceMessages.push_back(task);
    } else {
      deviceQueue_->submitMessages({task});
    }
    return work;
  }

  // drain gives up on CUDA work once any stream of the process is held, since the work may be behind that.
  // It then returns the hold's cause.
  std::optional<Error> drain() {
    const Clock::time_point sendDeadline = Clock::now() + kSendGrace;
    std::optional<Error> hold;
    hostQueue_->submitMarker();
    for (const auto& task : pending_->list()) {
      const auto isNeeded = [&] {
        const bool isRecentSend = task->type == c10d::OpType::SEND && Clock::now() < sendDeadline;
        return (task->mustFinish() || isRecentSend) && !(hold && task->device().is_cuda());
      };
      while (isNeeded() && !task->endsWithin(kSlice)) {
        runSignalHandlers();
        if (task->device().is_cuda()) {
          hold = Watchdog::get().hold();
        }
      }
    }
    return hold;
  }

  // awaitReplays returns what has kept the current stream from finishing. No other stream of a replay is known.
  std::optional<Error> awaitReplays() {
    if (!deviceQueue_->hasGraphs() || deviceQueue_->isCapturing()) {
      return std::nullopt;
    }
    try {
      if (const std::optional<Fence> fence = deviceQueue_->fence()) {
        fence->await(*host_, timeout);
      }
    } catch (const Error& error) {
      return error;
    }
    return std::nullopt;
  }

  const std::shared_ptr<Communicator> host_;
  const std::shared_ptr<PendingTasks> pending_ = std::make_shared<PendingTasks>();
  const std::shared_ptr<HostQueue> hostQueue_;
  const std::shared_ptr<DeviceQueue> deviceQueue_;
  const pid_t process_ = getpid();

  std::atomic<uint64_t> collectives_ = 0, messages_ = 0;
  std::atomic<bool> isClosing_ = false;
  std::optional<OpenBatch> batch_;
};

}  // namespace tutti
