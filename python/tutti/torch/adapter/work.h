// What PyTorch waits for: a task, or a batch of them.

#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <memory>
#include <vector>

#include "cuda_driver.h"
#include "task.h"

namespace tutti {

using AnyWork = c10::intrusive_ptr<c10d::Work>;

class Work : public c10d::Work {
 public:
  // The profiler's event begins here, so the task is submitted afterwards.
  Work(int rank, const Summary& summary, std::shared_ptr<Task> task)
      : c10d::Work(rank, summary.type, at::hasCallbacks() ? summary.title : nullptr,
                   at::hasCallbacks() ? std::optional(summary.inputs.vec()) : std::nullopt),
        task_(std::move(task)),
        outputs_(summary.outputs.vec()),
        sequence_(summary.isMessage() ? summary.messages : summary.collectives) {
    task_->profilerEvent.begin(std::exchange(recordFunctionEndCallback_, nullptr));
  }

  bool isCompleted() override { return task_->isComplete(); }
  bool isSuccess() const override { return task_->error() == nullptr; }
  std::exception_ptr exception() const override { return task_->error(); }
  uint64_t getSequencenumber() const override { return sequence_; }

  int sourceRank() const override {
    TORCH_CHECK(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE, "only a receive has a source");
    return task_->peer;
  }

  bool wait(milliseconds timeout) override {
    {
      const WithoutGil withoutGil;  // PyTorch keeps it during result and synchronize.
      task_->wait(timeout);
    }
    c10d::Work::synchronize();
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  void abort() override { task_->cancel(); }

  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    return outputs_;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    const auto gpus = task_->device().is_cuda() ? std::vector{task_->device()} : std::vector<at::Device>{};
    auto future = c10::make_intrusive<Future>(c10::ListType::ofTensors(), gpus);
    if (const std::optional<c10::Stream> stream = task_->streamForFuture()) {
      // As with NCCL, the future is complete at once, and orders the streams of its callbacks and its waiters.
      const c10::StreamGuard guard(*stream);
      future->markCompleted(outputs_);
      return future;
    }
    task_->completeWhenEnded(
        future, [future, task = task_, outputs = outputs_]() mutable { complete(std::move(future), *task, outputs); });
    return future;
  }

  c10::intrusive_ptr<Future> getFutureResult() override {
    auto future = c10::make_intrusive<Future>(c10::AnyEnumType::get());
    task_->whenEnded([future, task = task_] { future->markCompleted(static_cast<uint8_t>(resultOf(task->error()))); });
    return future;
  }

  // Only the newer releases of PyTorch have these two methods.
  bool hasFutureResult() const { return true; }
  milliseconds getTimeout() const { return task_->timeout; }

 private:
  // complete is for a task that has ended. It lets go of the future on the task's device, where its events belong.
  static void complete(c10::intrusive_ptr<Future>&& given, Task& task, const std::vector<at::Tensor>& outputs) {
    const c10::DeviceGuard guard(task.device());
    std::optional<RelaxedCaptureMode> relaxed;  // The future's callbacks run here, whatever another thread captures.
    if (task.device().is_cuda()) {
      relaxed.emplace();
    }
    const c10::intrusive_ptr<Future> future = std::move(given);
    try {
      task.wait(kSlice);  // With a limit it waits on the host, and orders no stream.
      future->markCompleted(outputs);
    } catch (...) {
      future->setErrorIfNeeded(std::current_exception());
    }
  }

  static c10d::WorkResult resultOf(const std::exception_ptr& error) {
    if (!error) {
      return c10d::WorkResult::SUCCESS;
    }
    return asError(error).result == ncclTimeout ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
  }

  const std::shared_ptr<Task> task_;
  const std::vector<at::Tensor> outputs_;
  const uint64_t sequence_;
};

class Batch : public c10d::Work {
 public:
  using Parts = std::vector<AnyWork>;

  Batch(int rank, Parts parts) : c10d::Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::all_of(parts_.begin(), parts_.end(), [](const auto& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    const auto failed = std::find_if(parts_.begin(), parts_.end(), [](const auto& part) { return !part->isSuccess(); });
    return failed == parts_.end() ? nullptr : (*failed)->exception();
  }

  bool wait(milliseconds timeout) override {
    const Clock::time_point deadline = Clock::now() + timeout;
    for (const auto& part : parts_) {
      const auto left = std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1));
      part->wait(timeout == kNoTimeout ? kNoTimeout : left);
    }
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  void abort() override {
    for (const auto& part : parts_) {
      part->abort();
    }
  }

  c10::intrusive_ptr<Future> getFuture() override {
    Futures futures(c10::FutureType::create(c10::ListType::ofTensors()));
    std::vector<at::Device> gpus;
    for (const auto& part : parts_) {
      const c10::intrusive_ptr<Future> future = part->getFuture();
      futures.push_back(future);
      gpus = gpus.empty() ? future->devices() : gpus;
    }
    auto joined = c10::make_intrusive<Future>(c10::ListType::ofTensors(), gpus);
    c10::collectAll(futures)->addCallback([joined, futures](Future& all) {
      try {
        all.waitAndThrow();
        join(*joined, futures);
      } catch (...) {
        joined->setErrorIfNeeded(std::current_exception());
      }
    });
    return joined;
  }

 private:
  using Futures = c10::List<c10::intrusive_ptr<Future>>;

  // join completes a future with the outputs of some complete ones, behind the streams that those follow.
  static void join(Future& joined, const Futures& futures) {
    c10::OptionalStreamGuard guard;
    if (!joined.devices().empty()) {
      guard.reset_stream(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(joined.devices().front()));
    }
    c10::List<at::Tensor> outputs;
    for (const c10::intrusive_ptr<Future> future : futures) {
      future->wait();
      outputs.append(future->value().toTensorList());
    }
    joined.markCompleted(outputs);
  }

  const Parts parts_;
};

}  // namespace tutti
