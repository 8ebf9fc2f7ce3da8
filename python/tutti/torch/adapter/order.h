// The order in which a group's collectives on CPU tensors run.

#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "task.h"

namespace tutti {

class HostTask;

// hasCallbacks reports whether a future has any, or may be running some.
bool hasCallbacks(Future& future);

// A future has no method for that. An explicit instantiation may name its private members.
template <auto Mutex, auto Callbacks>
struct InsideOfFuture {
  friend bool hasCallbacks(Future& future) {
    const std::lock_guard lock(future.*Mutex);
    return future.completed() || !(future.*Callbacks).empty();
  }
};

template struct InsideOfFuture<&Future::mutex_, &Future::callbacks_>;

// Collectives run in the order of their calls, but the callbacks of a future may make calls too, as PowerSGD's do.
// Those race with the program's later calls, and each rank would see a different winner. So a future's callbacks get a
// *scope*, which has a place in the queue like a call: the place where the first of them was attached. What they call
// goes there, and what comes after it waits until they have returned. A rank whose future was complete already runs
// them as they are attached, and so has the same order. No timing has a part in it.
//
// A future does not announce its callbacks, so each call looks for new ones. Those that are found together are taken
// to have been attached in the order in which their futures were made.
//
// Order is not safe for concurrent use.
class Order {
 public:
  using TaskPtr = std::shared_ptr<HostTask>;
  struct Scope;
  using ScopePtr = std::shared_ptr<Scope>;

  // An entry has one of the two.
  struct Entry {
    TaskPtr task;
    ScopePtr scope;
  };

  struct Scope {
    const Order* order;
    milliseconds timeout{};
    std::deque<Entry> waiting = {};
    bool isOpen = true;
  };

  void append(TaskPtr task) {
    placeScopes();
    scopeOfThisThread()->waiting.push_back({.task = std::move(task)});
    ++tasks_;
  }

  // next returns null if no task may run now.
  const HostTask* next() {
    const Scope& scope = *head();
    return scope.waiting.empty() ? nullptr : scope.waiting.front().task.get();
  }

  TaskPtr takeNext() {
    Scope& scope = *head();
    TaskPtr task = std::move(scope.waiting.front().task);
    scope.waiting.pop_front();
    --tasks_;
    return task;
  }

  // wouldBeNext reports whether a task that this thread appended could run at once.
  bool wouldBeNext() {
    placeScopes();
    const ScopePtr& scope = head();
    return scope->waiting.empty() && scope == scopeOfThisThread();
  }

  bool isEmpty() const { return tasks_ == 0; }

  // blockingScope returns the scope for whose callbacks all tasks wait, or null.
  ScopePtr blockingScope() { return next() == nullptr && !isEmpty() ? head() : nullptr; }

  // The future must last until its scope is closed.
  ScopePtr openScope(Future& future, milliseconds timeout) {
    auto scope = std::make_shared<Scope>(Scope{this, timeout});
    unplaced_.push_back({scope, scopeOfThisThread(), &future});
    return scope;
  }

  void close(Scope& scope) {
    placeScopes();
    scope.isOpen = false;
  }

  // closeOwnScope is for a callback that is about to wait for all the calls of the group.
  void closeOwnScope() {
    if (const ScopePtr& scope = scopeOfThisThread(); scope != program_) {
      close(*scope);
    }
  }

  // This is the scope whose callbacks the thread is running, if any.
  static inline thread_local const ScopePtr* current = nullptr;

 private:
  // This is a scope whose future had no callbacks at the time of the last call.
  struct Unplaced {
    ScopePtr scope, parent;
    Future* future;
  };

  // placeScopes comes before each call is appended. So a scope follows all the calls that came before its callbacks.
  void placeScopes() {
    std::erase_if(unplaced_, [&](const Unplaced& each) {
      const bool isDue = hasCallbacks(*each.future);
      if (isDue) {
        (each.parent->isOpen ? each.parent : program_)->waiting.push_back({.scope = each.scope});
      }
      return isDue;
    });
  }

  // head returns the innermost scope at the front of the queue. A closed scope gives way to its entries.
  const ScopePtr& head() {
    const ScopePtr* scope = &program_;
    while (!(*scope)->waiting.empty() && (*scope)->waiting.front().scope) {
      std::deque<Entry>& waiting = (*scope)->waiting;
      if (waiting.front().scope->isOpen) {
        scope = &waiting.front().scope;
      } else {
        const std::deque<Entry> entries = std::move(waiting.front().scope->waiting);
        waiting.pop_front();
        waiting.insert(waiting.begin(), entries.begin(), entries.end());
      }
    }
    return *scope;
  }

  // A callback of another group's is a caller like any other.
  const ScopePtr& scopeOfThisThread() const {
    return current != nullptr && (*current)->order == this && (*current)->isOpen ? *current : program_;
  }

  const ScopePtr program_ = std::make_shared<Scope>(Scope{this});  // It stays open.
  std::vector<Unplaced> unplaced_;
  size_t tasks_ = 0;
};

}  // namespace tutti
