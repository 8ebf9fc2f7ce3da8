// The adapter that makes libtutti.so a c10d::Backend, as a Python module.
//
// It is one translation unit, since each would spend most of its time on PyTorch's headers. From the top down:
//
//   backend.h        PyTorch's methods, which check their arguments and describe them as a Call
//   interception.h   skips or records calls, in an elastic job
//   deferral.h       keeps failures from being raised within a Trainer's step
//   group.h          routes calls, and ends a group
//   work.h           what PyTorch waits for
//   host_queue.h     runs calls on CPU tensors, one collective at a time
//   order.h          says which collective is next, also among those that callbacks call
//   device_queue.h   queues calls on CUDA tensors on streams
//   stream_order.h   says which collectives a stream must wait for
//   captured_call.h  orders the rest of a CUDA graph behind a call
//   graph_watch.h    notices the failures of replays
//   task.h           a call in progress
//   call.h           operations and their buffers
//   quantization.h   reductions that round what crosses hosts
//   pool.h           CPU tensors in shareable memory
//   communicator.h   the C library

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace py = pybind11;

namespace tutti {
namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the type.
void raiseInPython(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const Error& error) {
    const py::object words = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    const py::object raised =
        py::module_::import("tutti._library").attr("new_error")(int(error.result), words, error.rank);
    py::set_error(py::type::of(raised), raised);
  }
}

// endGroups runs when the interpreter is about to end. It throws the first error, once no thread needs Python any more.
void endGroups(bool lettingWorkFinish) {
  interpreterIsEnding = true;
  std::exception_ptr first;
  for (const auto& group : Registry::get().groups()) {
    try {
      if (lettingWorkFinish && !first) {
        group->close();
      }
    } catch (...) {
      first = std::current_exception();
    }
    group->abort();
  }
  Threads::get().awaitTasks();
  if (first) {
    std::rethrow_exception(first);
  }
}

void cancelPendingFutures() {
  for (const auto& group : Registry::get().groups()) {
    group->cancelPendingFutures();
  }
}

void useLibrary(uintptr_t handle) {
  libraryHandle = reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// adopt takes over a communicator that Python has made. A replacement has none at first, and gives 0.
std::shared_ptr<Communicator> adopt(uintptr_t handle, int rank, std::vector<uint64_t> globalRanks) {
  if (handle == 0) {
    return Communicator::unconnected(rank, std::move(globalRanks));
  }
  auto* const comm = reinterpret_cast<ncclComm_t>(handle);  // NOLINT(performance-no-int-to-ptr)
  return std::make_shared<Communicator>(comm, rank, std::move(globalRanks));
}

c10::intrusive_ptr<Backend> newBackend(uintptr_t handle, int rank, std::vector<uint64_t> globalRanks,
                                       milliseconds timeout) {
  return c10::make_intrusive<Backend>(adopt(handle, rank, std::move(globalRanks)), timeout);
}

void attach(Backend& backend, uintptr_t handle) {
  backend.attach(adopt(handle, backend.getRank(), backend.options()->global_ranks_in_group));
}

// spreadFailure fails all the groups once one has failed. That frees their streams, and their other ranks.
void spreadFailure(const std::vector<c10::intrusive_ptr<Backend>>& backends) {
  for (const auto& backend : backends) {
    if (const std::optional<Error> failure = backend->currentGroup().failure()) {
      Deferral::get().defer(*failure);
    }
  }
  if (const std::optional<Error> failure = Deferral::get().failure()) {
    for (const auto& backend : backends) {
      backend->currentGroup().revoke(*failure);
    }
  }
}

void raiseDeferredFailure() {
  if (const std::optional<Error> failure = Deferral::get().failure()) {
    throw Error(*failure);
  }
}

at::Tensor allocateBuffer(const Backend& /*backend*/, long size, at::ScalarType dtype, at::Device device) {
  return Backend::allocateFrom(Pool::forBuffers(), size, at::TensorOptions(device).dtype(dtype));
}

void bindElasticJobs(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> withoutGil;
  py::enum_<SetUp>(module, "SetUp", py::module_local())
      .value("ignored", SetUp::ignored)
      .value("recorded", SetUp::recorded)
      .value("answered", SetUp::answered);
  module.def("treat_set_up_as", [](SetUp way) { setUp = way; });
  module.def("child", &Backend::child, withoutGil);
  module.def("attach", attach, withoutGil);
  module.def("begin_deferral", [] { Deferral::get().begin(); });
  module.def("end_deferral", [] { Deferral::get().end(); });
  module.def("spread_failure", spreadFailure, withoutGil);
  module.def("raise_deferred_failure", raiseDeferredFailure);
  module.def("await_pending", [](const Backend& backend) { backend.currentGroup().awaitPending(); }, withoutGil);
  module.def("revoke", [](const Backend& backend, const std::string& cause) {
    backend.currentGroup().revoke({ncclInvalidUsage, cause});
  }, withoutGil);
}

void bindBackend(py::module_& module) {
  using Options = Backend::Options;
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options", py::module_local())
      .def("__deepcopy__",
           [](const Options& options, const py::dict& /*memo*/) { return c10::make_intrusive<Options>(options); });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::options)
      .def("_set_default_timeout", &Backend::setTimeout)
      // FSDP2 calls this in every step, in place of the method that DDP calls from C++.
      .def("allocate_tensor", allocateBuffer, py::arg("size"), py::kw_only(), py::arg("dtype"), py::arg("device"))
      // PyTorch calls this on the ranks that a new group leaves out, which tutti does not need.
      .def("perform_nocolor_split", [](const Backend& /*backend*/, const py::object& /*device*/) {});
}

}  // namespace
}  // namespace tutti

PYBIND11_MODULE(adapter, module) {
  using namespace tutti;
  const py::call_guard<py::gil_scoped_release> withoutGil;

  py::register_exception_translator(raiseInPython);
  bindBackend(module);
  bindElasticJobs(module);
  module.def("use_library", useLibrary);
  module.def("new_backend", newBackend);
  module.def("quantized", quantized);
  module.def("empty", [](const std::vector<int64_t>& shape, at::ScalarType dtype) {
    return Pool::forTensors().empty(shape, dtype);
  });
  module.def("free_unused_buffers", [] { Pool::forBuffers().trim(); });
  module.def("timed_out", timedOut);
  module.def("end_groups", endGroups, withoutGil);
  module.def("cancel_pending_futures", cancelPendingFutures, withoutGil);
  module.def("keep_records", [](size_t capacity) { Recorder::get().setCapacity(capacity); });
  module.def("records", [] { return Recorder::get().dump(); });
}
