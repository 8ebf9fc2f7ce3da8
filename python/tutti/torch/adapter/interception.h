// What an elastic job puts between PyTorch and a group.

#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "deferral.h"
#include "dispatch.h"
#include "work.h"

namespace tutti {

// SkippedWork is the work of a call that never reached its group.
class SkippedWork : public c10d::Work {
 public:
  SkippedWork(int rank, const Summary& summary) : c10d::Work(rank, summary.type), outputs_(summary.outputs.vec()) {
    finish();
  }

  std::vector<at::Tensor> result() override { return outputs_; }

  c10::intrusive_ptr<Future> getFuture() override {
    const bool isOnGpu = !outputs_.empty() && outputs_.front().is_cuda();
    const auto gpus = isOnGpu ? std::vector{outputs_.front().device()} : std::vector<at::Device>{};
    auto future = c10::make_intrusive<Future>(c10::ListType::ofTensors(), gpus);
    future->markCompleted(outputs_);
    return future;
  }

 private:
  const std::vector<at::Tensor> outputs_;
};

// Until a script has made its Trainer, a founder's calls are recorded, and a replacement's are answered from that record.
// Python does both, in a function that takes a call's title, its outputs, and its work, or None if it has none.
enum class SetUp : uint8_t { ignored, recorded, answered };
inline std::atomic<SetUp> setUp = SetUp::ignored;

inline void reportSetUpCall(const Summary& summary, const AnyWork& work) {
  const pybind11::gil_scoped_acquire gil;
  const bool hasOutputs = summary.type != c10d::OpType::SEND;
  pybind11::module_::import("tutti.torch._training.set_up")
      .attr("on_call")(summary.title, hasOutputs ? summary.outputs.vec() : std::vector<at::Tensor>{}, work);
}

// Uninitialised memory is more likely than zeros to trip an assertion in the rest of the step.
inline void zeroUnlessInPlace(const Summary& summary) {
  const PlainDispatch plain;
  for (const at::Tensor& output : summary.outputs) {
    if (std::ranges::none_of(summary.inputs, [&](const at::Tensor& input) { return input.is_same(output); })) {
      output.zero_();
    }
  }
}

// intercept calls submit, unless the call is to be skipped.
template <typename Submit>
AnyWork intercept(int rank, const Summary& summary, Submit&& submit) {
  if (setUp == SetUp::answered) {
    reportSetUpCall(summary, nullptr);
    return c10::make_intrusive<SkippedWork>(rank, summary);
  }
  Deferral& deferral = Deferral::get();
  if (!deferral.isOn()) {
    AnyWork work = submit();
    if (setUp == SetUp::recorded) {
      reportSetUpCall(summary, work);
    }
    return work;
  }
  try {
    if (!deferral.failure()) {
      return submit();
    }
  } catch (const Error& error) {
    if (!deferral.defer(error)) {
      throw;
    }
  }
  zeroUnlessInPlace(summary);
  return c10::make_intrusive<SkippedWork>(rank, summary);
}

}  // namespace tutti
