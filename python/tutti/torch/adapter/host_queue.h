// Runs the calls on CPU tensors.

#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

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
  void cancel() override;

 private:
  friend class HostQueue;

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

  void submitMessage(const TaskPtr& task) {
    tuttiRequest_t request = begin(task, [&](c10::ArrayRef<tuttiOp_t> ops) {
      if (task->type == c10d::OpType::RECVANYSOURCE) {
        return comm_->receiveFromAny(ops.front(), task->timeout, &task->peer);
      }
      return comm_->start(ops, task->timeout, milliseconds(0));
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

  void cancel() { comm_->revoke(Communicator::interrupted()); }

 private:
  void outlastCall(const TaskPtr& task) {
    task->call_.leaseHostMemory();
    task->outlastCall(pending_);
  }

  void append(const TaskPtr& task) {
    outlastCall(task);
    std::unique_lock lock(mutex_);
    waiting_.push_back(task);
    wakeRunner(std::move(lock));
  }

  // takeTurnFor succeeds if that task is first in the queue. With null it succeeds if the queue is empty.
  bool takeTurnFor(const HostTask* task) {
    const std::lock_guard lock(mutex_);
    if (turnIsTaken_ || task != (waiting_.empty() ? nullptr : waiting_.front().get())) {
      return false;
    }
    if (task != nullptr) {
      waiting_.pop_front();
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
    if (turnIsTaken_ || runnerIsDue_ || waiting_.empty()) {
      return;
    }
    runnerIsDue_ = true;
    lock.unlock();
    Threads::get().run([self = shared_from_this()] { self->runWaiting(); });
  }

  void runWaiting() {
    std::unique_lock lock(mutex_);
    runnerIsDue_ = false;
    while (!turnIsTaken_ && !waiting_.empty()) {
      TaskPtr task = std::move(waiting_.front());
      waiting_.pop_front();
      turnIsTaken_ = true;
      lock.unlock();
      if (!run(task, false)) {
        return;
      }
      task.reset();
      lock.lock();
      turnIsTaken_ = false;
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
  std::deque<TaskPtr> waiting_;
  bool turnIsTaken_ = false;
  bool runnerIsDue_ = false;  // A thread has been asked to run the waiting tasks, and has not begun.
};

inline void HostTask::wait(milliseconds limit) {
  if (limit == kNoTimeout && !hasEnded()) {
    queue_->help(std::static_pointer_cast<HostTask>(shared_from_this()));
  }
  Task::wait(limit);
}

inline void HostTask::cancel() { queue_->cancel(); }

}  // namespace tutti
