// The threads on which work goes on in the background.

#pragma once

#include <pthread.h>

#include <c10/util/thread_name.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tutti {

// Threads starts each task at once, on a new thread if none is idle. No task waits for another to end,
// because the callback of one future may wait for the next.
class Threads {
 public:
  // The instance is never destroyed, since its idle threads outlive the program's static objects.
  static Threads& get() {
    static Threads* instance = [] {
      pthread_atfork(nullptr, nullptr, [] { instance = new Threads; });
      return new Threads;
    }();
    return *instance;
  }

  // The task must not throw.
  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    ++unfinished_;
    tasks_.push_back(std::move(task));
    const bool hasIdleThread = tasks_.size() <= idle_;
    lock.unlock();
    if (hasIdleThread) {
      posted_.notify_one();
    } else {
      std::thread([this] { serve(); }).detach();
    }
  }

  static bool isOwn() { return isOwn_; }

  // These two count a task that runs on a thread of the library's.
  void expectTask() {
    const std::lock_guard lock(mutex_);
    ++unfinished_;
  }

  void noteTaskFinished() {
    const std::lock_guard lock(mutex_);
    if (--unfinished_ == 0) {
      finished_.notify_all();
    }
  }

  // awaitTasks comes before the interpreter ends. A thread that asked for the GIL afterwards would abort the process.
  void awaitTasks() {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  // This is longer than the gaps in a training step, so that a job does not keep making threads.
  static constexpr std::chrono::seconds kIdleLimit{30};

  void serve() {
    c10::setThreadName("tutti");
    isOwn_ = true;
    while (std::function<void()> task = take()) {
      task();
      task = nullptr;  // Releasing its tensors may need the GIL.
      noteTaskFinished();
    }
  }

  // take returns no task once the thread has been idle for too long.
  std::function<void()> take() {
    std::unique_lock lock(mutex_);
    ++idle_;
    const bool hasTask = posted_.wait_for(lock, kIdleLimit, [&] { return !tasks_.empty(); });
    --idle_;
    if (!hasTask) {
      return nullptr;
    }
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  static inline thread_local bool isOwn_ = false;

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
  size_t unfinished_ = 0;
};

}  // namespace tutti
