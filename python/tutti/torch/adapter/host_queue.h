// Runs the calls on CPU tensors.

#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "order.h"
#include "task.h"

namespace tutti {

class HostQueue;

// HostTask is a call, or a procedure: a function that makes several calls of the library and may block between them.
class HostTask : public Task {
 public:
  using Procedure = std::function<void(Communicator&, milliseconds timeout)>;

  HostTask(std::shared_ptr<HostQueue> queue, const Summary& summary, Call&& call, Recorder::Id record)
      : Task(summary, std::move(call), record), queue_(std::move(queue)) {}

  void wait(milliseconds limit) override;
  void completeWhenEnded(const c10::intrusive_ptr<Future>& future, std::function<void()> complete) override;
  void cancel() override;

 private:
  friend class HostQueue;

  void awaitMessage();

  const std::shared_ptr<HostQueue> queue_;
  Procedure procedure_;
};

// HostQueue runs a group's collectives one at a time, each with its copies, so that each sees the results of all
// before it. Messages start at once, and progress beside them.
//
// A thread takes the turn to run a collective, and works on it for one slice at most. If the collective takes longer,
// the library finishes it, and passes the turn on. So a signal's handler never runs in a thread that has the turn.
class HostQueue : public std::enable_shared_from_this<HostQueue> {
 public:
  using TaskPtr = std::shared_ptr<HostTask>;

  HostQueue(std::shared_ptr<Communicator> comm, std::shared_ptr<PendingTasks> pending)
      : comm_(std::move(comm)), pending_(std::move(pending)) {}

  // A caller that is about to wait runs its collective itself, which spares it two hand-offs between threads.
  void submitCollective(const TaskPtr& task, bool isAsync) {
    if (isAsync || !takeTurnFor(nullptr)) {
      append(task);
    } else if (run(task, true)) {
      passTurn();
    }
  }

  void submitProcedure(const TaskPtr& task, HostTask::Procedure procedure) {
    task->procedure_ = std::move(procedure);
    append(task);
  }

  // submitMarker queues a task that does nothing. It ends after all collectives so far, and those that their callbacks
  // call.
  void submitMarker() {
    std::unique_lock lock(mutex_);
    order_.closeOwnScope();
    lock.unlock();
    submitProcedure(std::make_shared<HostTask>(shared_from_this(), Summary{.type = c10d::OpType::BARRIER},
                                               Call(comm_->rank(), comm_->size()), Recorder::kNotRecorded),
                    [](Communicator& /*comm*/, milliseconds /*timeout*/) {});
  }

  // As with Gloo, a message has no deadline until it is waited for.
  void submitMessage(const TaskPtr& task) {
    tuttiRequest_t request = begin(task, [&](c10::ArrayRef<tuttiOp_t> ops) {
      if (task->type == c10d::OpType::RECVANYSOURCE) {
        return comm_->receiveFromAny(ops.front(), kNoTimeout, &task->peer);
      }
      return comm_->start(ops, kNoTimeout, milliseconds(0));
    });
    if (request != nullptr) {
      outlastCall(task);
      comm_->whenEnded(request, [self = shared_from_this(), task](const auto& error) { self->end(task, error); });
    }
  }

  // help runs a collective in a thread that waits for it, if it is next and no other thread has taken it.
  void help(const TaskPtr& task) {
    if (!task->procedure_ && takeTurnFor(task.get()) && run(task, false)) {
      passTurn();
    }
  }

  // inScope wraps a function that completes a collective's future, so that what its callbacks call has a place in the
  // order.
  std::function<void()> inScope(const c10::intrusive_ptr<Future>& future, milliseconds timeout,
                                std::function<void()> complete) {
    const std::lock_guard opening(mutex_);
    return [self = shared_from_this(), future, scope = order_.openScope(*future, timeout),
            complete = std::move(complete)] {
      const Order::ScopePtr* const outer = std::exchange(Order::current, &scope);
      complete();
      Order::current = outer;
      std::unique_lock lock(self->mutex_);
      self->order_.close(*scope);
      self->wakeRunner(std::move(lock));
    };
  }

  Communicator& communicator() const { return *comm_; }

 private:
  void outlastCall(const TaskPtr& task) {
    task->call_.leaseHostMemory();
    task->outlastCall(pending_);
  }

  void append(const TaskPtr& task) {
    outlastCall(task);
    std::unique_lock lock(mutex_);
    order_.append(task);
    wakeRunner(std::move(lock));
  }

  // takeTurnFor succeeds if that task is next. With null it succeeds if a new task would be.
  bool takeTurnFor(const HostTask* task) {
    const std::lock_guard lock(mutex_);
    if (turnIsTaken_ || !(task == nullptr ? order_.wouldBeNext() : order_.next() == task)) {
      return false;
    }
    if (task != nullptr) {
      order_.takeNext();
    }
    turnIsTaken_ = true;
    return true;
  }

  void passTurn() {
    std::unique_lock lock(mutex_);
    turnIsTaken_ = false;
    wakeRunner(std::move(lock));
  }

  void wakeRunner(std::unique_lock<std::mutex> lock) {
    if (turnIsTaken_ || order_.isEmpty()) {
      return;
    }
    const bool hadRunner = std::exchange(hasRunner_, true);
    lock.unlock();
    if (hadRunner) {
      changed_.notify_one();
    } else {
      Threads::get().run([self = shared_from_this()] { self->runWaiting(); });
    }
  }

  void runWaiting() {
    std::unique_lock lock(mutex_);
    while (!turnIsTaken_ && !order_.isEmpty()) {
      if (const auto scope = order_.blockingScope()) {
        awaitCallbacks(*scope, lock);
        continue;
      }
      TaskPtr task = order_.takeNext();
      turnIsTaken_ = true;
      lock.unlock();
      const bool hasEnded = run(task, false);
      task.reset();
      lock.lock();
      turnIsTaken_ = turnIsTaken_ && !hasEnded;
    }
    hasRunner_ = false;
  }

  // awaitCallbacks returns when the scope no longer blocks the queue, or another thread has taken the turn.
  // Going on without the callbacks could pair different calls of two ranks, so only a failed group does that.
  // Slices are counted, so that a pause of the process takes none of the timeout.
  void awaitCallbacks(Order::Scope& scope, std::unique_lock<std::mutex>& lock) {
    const auto hasMoved = [&] { return turnIsTaken_ || order_.blockingScope().get() != &scope; };
    for (milliseconds waited = kSlice; !changed_.wait_for(lock, kSlice, hasMoved); waited += kSlice) {
      lock.unlock();
      if (waited >= scope.timeout) {
        comm_->revoke({ncclTimeout, timedOut(c10::str("tutti: a collective has waited ", waited.count(),
                                                      " ms for the callback of an earlier one's future to return"))});
      }
      const bool hasFailed = comm_->hasFailed();
      lock.lock();
      if (hasFailed) {
        order_.close(scope);
      }
    }
  }

  // run reports whether the task has ended. If not, the turn has gone to the library.
  bool run(const TaskPtr& task, bool isInItsCall) {
    tuttiRequest_t request = begin(task, [&](c10::ArrayRef<tuttiOp_t> ops) -> tuttiRequest_t {
      if (!task->procedure_) {
        return comm_->start(ops, task->timeout, kSlice);
      }
      task->procedure_(*comm_, task->timeout);
      return nullptr;
    });
    if (request == nullptr) {
      return true;
    }
    if (isInItsCall) {
      outlastCall(task);
    }
    comm_->whenEnded(request, [self = shared_from_this(), task](const auto& error) {
      self->end(task, error);
      self->passTurn();
    });
    return false;
  }

  // begin returns null if the task has ended, in whatever way.
  template <typename Start>
  tuttiRequest_t begin(const TaskPtr& task, Start&& start) {
    std::exception_ptr error;
    try {
      if (tuttiRequest_t request = start(task->call_.copyIn())) {
        return request;
      }
    } catch (...) {
      error = std::current_exception();
    }
    end(task, error);
    return nullptr;
  }

  void end(const TaskPtr& task, std::exception_ptr error) {
    try {
      if (!error) {
        task->call_.copyOut();
      }
    } catch (...) {
      error = std::current_exception();
    }
    if (error) {
      failPeersUnlessTheyKnow(asError(error), task->procedure_ != nullptr);
    }
    task->end(error);
    task->call_.release();  // This is last, because releasing a storage may need the GIL.
  }

  // The library tells the peers of its own failures. They would wait for a rank that has left out a collective for
  // any other reason, such as a lack of memory. A bad argument has no effect.
  void failPeersUnlessTheyKnow(const Error& error, bool isFromProcedure) {
    if (error.result == ncclSystemError || (isFromProcedure && error.result != ncclInvalidArgument)) {
      comm_->revoke(error);
    }
  }

  const std::shared_ptr<Communicator> comm_;
  const std::shared_ptr<PendingTasks> pending_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Order order_;
  bool turnIsTaken_ = false;
  bool hasRunner_ = false;  // A background thread runs the waiting tasks, or is about to.
};

inline void HostTask::wait(milliseconds limit) {
  if (limit == kNoTimeout && !hasEnded()) {
    if (c10d::isP2POp(type)) {
      awaitMessage();
    } else {
      queue_->help(std::static_pointer_cast<HostTask>(shared_from_this()));
    }
  }
  Task::wait(limit);
}

// awaitMessage fails the group if its timeout passes first.
inline void HostTask::awaitMessage() {
  if (awaitEnd(timeout)) {
    return;
  }
  Communicator& comm = queue_->communicator();
  const bool hasPeer = type != c10d::OpType::RECVANYSOURCE;
  const std::string whom = hasPeer ? c10::str("rank ", comm.globalRanks()[peer]) : "any rank";
  comm.revoke({ncclTimeout, timedOut(c10::str("tutti: a message has waited ", timeout.count(), " ms for ", whom))});
}

inline void HostTask::completeWhenEnded(const c10::intrusive_ptr<Future>& future, std::function<void()> complete) {
  const bool isMessage = c10d::isP2POp(type);
  if (isMessage && !hasEnded()) {  // A future is a wait too, and so starts a message's clock.
    Threads::get().run([self = std::static_pointer_cast<HostTask>(shared_from_this())] { self->awaitMessage(); });
  }
  Task::completeWhenEnded(
      future, isMessage || hasEnded() ? std::move(complete) : queue_->inScope(future, timeout, std::move(complete)));
}

inline void HostTask::cancel() { queue_->communicator().revoke(Communicator::interrupted()); }

}  // namespace tutti
