// torch.distributed's operations as tutti's. The names of the methods are PyTorch's.

#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>
#include <vector>

#include "blocks.h"
#include "group.h"
#include "interception.h"
#include "pool.h"
#include "registry.h"

namespace tutti {

class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using OpType = c10d::OpType;

  // PyTorch copies a back end's options for split_group, and can do so only with a class of the back end's own.
  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("tutti") {}
  };

  Backend(const std::shared_ptr<Communicator>& host, milliseconds timeout)
      : c10d::Backend(host->rank(), host->size()) {
    options_->timeout = timeout;
    attach(host);
    options_->global_ranks_in_group = host->globalRanks();
    init();
  }

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  ~Backend() override {
    try {
      group_->close();
    } catch (const std::exception& error) {
      LOG(WARNING) << error.what();
    }
    Pool::forBuffers().trim();
  }

  // attach puts a new group behind this back end, so that whatever refers to the back end stays valid.
  // No other thread may be using it.
  void attach(const std::shared_ptr<Communicator>& host) {
    if (group_) {
      group_->abort();
    }
    group_ = std::make_shared<Group>(host, options_->timeout);
    isNamed_.emplace();
    Registry::get().add(group_);
  }

  Group& currentGroup() const { return *group_; }

  // child returns the back end of some ranks, all of which call it.
  c10::intrusive_ptr<Backend> child(const std::vector<int>& ranks, milliseconds timeout) {
    Communicator& host = group_->host();
    const bool isAlone = setUp == SetUp::answered;
    return c10::make_intrusive<Backend>(
        isAlone ? host.unconnectedChild(ranks) : host.makeChild(ranks, kGroupTag, TUTTI_NO_DEVICE, timeout), timeout);
  }

  // The group itself

  const std::string getBackendName() const override { return "tutti"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options_; }
  const c10::intrusive_ptr<Options>& options() const { return options_; }

  void setTimeout(milliseconds timeout) override {
    options_->timeout = timeout;
    group_->timeout = timeout;
  }

  // Every rank counts from 0, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_->collectives(); }

  void shutdown() override {
    group_->close();
    Pool::forBuffers().trim();
  }

  void abort() override { group_->abort(); }

  c10d::ErrorType getError() override {
    const std::optional<Error> failure = group_->failure();
    if (!failure) {
      return c10d::ErrorType::SUCCESS;
    }
    return failure->result == ncclTimeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
  }

  void eagerConnectSingleDevice(at::Device device) override {
    if (device.is_cuda() && setUp != SetUp::answered) {
      group_->connect(device);
    }
  }

  bool supportsSplitting() const override { return true; }

  // A rank that is in no part of the split is given the ranks of another part.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override {
    for (const int rank : ranks) {
      checkRank(rank, size_);
    }
    if (std::ranges::find(ranks, rank_) == ranks.end()) {
      return nullptr;
    }
    return child(ranks, options->timeout);
  }

  // Messages of CUDA tensors need batches. Without them batch_isend_irecv returns a work for each message, as with
  // Gloo.
  bool supportsCoalescing() const override { return group_->usesCuda(); }
  void startCoalescing() override { group().startBatch(); }
  AnyWork endCoalescing() override { return group().endBatch(); }

  // Memory for the buffers of DDP and FSDP2. PyTorch asks by a device's index alone, and the CPU has none.

  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }

  // DDP calls this, for buckets that last as long as its model.
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return allocateFrom(Pool::forTensors(), size, options);
  }

  static at::Tensor allocateFrom(Pool& pool, long size, at::TensorOptions options) {
    return options.device().is_cpu() ? pool.empty({size}, options.dtype().toScalarType()) : at::empty({size}, options);
  }

  std::shared_ptr<c10::Allocator> getMemAllocator() override {
    return {&Pool::forTensors(), [](c10::Allocator* /*lastsForever*/) {}};
  }

  // Reductions

  AnyWork allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (only(tensors).is_sparse()) {
      return allreduce_sparse(tensors, options);
    }
    return allReduceEach({OpType::ALLREDUCE, "tutti:all_reduce", tensors, tensors}, options);
  }

  AnyWork allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allReduceEach({OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, tensors}, options);
  }

  AnyWork allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const at::Tensor& tensor = only(tensors);
    const bool averages =
        options.reduceOp.op_ == c10d::ReduceOp::AVG && !c10::isIntegralType(tensor.scalar_type(), true);
    if (!tensor.is_sparse() || (options.reduceOp.op_ != c10d::ReduceOp::SUM && !averages)) {
      refuse("the all_reduce of sparse tensors takes the COO layout, and either SUM or the AVG of floats");
    }
    if (quantizationOf(&options.reduceOp) != nullptr) {
      refuse("the all_reduce of sparse tensors cannot be quantized");
    }
    Summary summary{OpType::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", tensors, tensors};
    summary.timeout = options.timeout;
    return intercept(rank_, summary, [&] { return group().submitSparseSum(summary, tensor, averages); });
  }

  AnyWork reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Call call = group_->newCall();
    call.addInPlace({.kind = tuttiOpReduce, .rank = options.rootRank, .reduceOp = &options.reduceOp}, only(tensors),
                    options.rootRank == rank_ ? Access::readAndWrite : Access::read);
    return submit({OpType::REDUCE, "tutti:reduce", tensors, tensors}, std::move(call), options);
  }

  AnyWork reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    const Tensors& parts = only(inputs);
    Counts counts = blocks().ofList(parts, only(outputs));
    Call call = group_->newCall();
    call.add({.kind = tuttiOpReduceScatterV, .reduceOp = &options.reduceOp, .srcCounts = std::move(counts)}, outputs,
             parts);
    return submit({OpType::REDUCE_SCATTER, "tutti:reduce_scatter", parts, outputs}, std::move(call), options);
  }

  AnyWork _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduceScatterEach({OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", input, output}, options);
  }

  AnyWork reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return reduceScatterEach({OpType::COALESCED, "tutti:reduce_scatter", inputs, outputs}, options);
  }

  // Collectives that only move data

  AnyWork broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Call call = group_->newCall();
    call.addInPlace({.kind = tuttiOpBroadcast, .rank = options.rootRank}, only(tensors),
                    options.rootRank == rank_ ? Access::read : Access::write);
    return submit({OpType::BROADCAST, "tutti:broadcast", tensors, tensors}, std::move(call), options);
  }

  AnyWork allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    const Tensors& parts = only(outputs);
    Call call = group_->newCall();
    call.add({.kind = tuttiOpAllGatherV, .dstCounts = blocks().ofList(parts, only(inputs))}, parts, inputs);
    return submit({OpType::ALLGATHER, "tutti:all_gather", inputs, parts}, std::move(call), options);
  }

  // The outputs have a list for each rank, with a tensor for each input.
  AnyWork allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    Lists partsOf(inputs.size());
    Tensors allOutputs;
    for (const Tensors& ofRank : outputs) {
      checkPairs(ofRank, inputs);
      for (size_t i = 0; i < inputs.size(); ++i) {
        partsOf[i].push_back(ofRank[i]);
        allOutputs.push_back(ofRank[i]);
      }
    }
    Call call = group_->newCall();
    for (size_t i = 0; i < inputs.size(); ++i) {
      call.add({.kind = tuttiOpAllGatherV, .dstCounts = blocks().ofList(partsOf[i], inputs[i])}, partsOf[i], inputs[i]);
    }
    return submit({OpType::ALLGATHER_COALESCED, "tutti:all_gather", inputs, allOutputs}, std::move(call), options);
  }

  AnyWork _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return allGatherEach({OpType::_ALLGATHER_BASE, "tutti:all_gather", input, output}, options);
  }

  AnyWork allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return allGatherEach({OpType::COALESCED, "tutti:all_gather", inputs, outputs}, options);
  }

  AnyWork gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const at::TensorList parts = options.rootRank == rank_ ? only(outputs) : at::TensorList();
    const at::Tensor& input = only(inputs);
    Counts counts = options.rootRank == rank_ ? blocks().ofList(parts, input) : Counts();
    Call call = group_->newCall();
    call.add({.kind = tuttiOpGatherV, .rank = options.rootRank, .dstCounts = std::move(counts)}, parts, input);
    return submit({OpType::GATHER, "tutti:gather", inputs, parts}, std::move(call), options);
  }

  // Only the newer releases of PyTorch have this method.
  AnyWork gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
    const at::TensorList whole = options.rootRank == rank_ ? output : at::TensorList();
    if (!whole.empty()) {
      blocks().checkWhole(output, input);
    }
    Call call = group_->newCall();
    call.add({.kind = tuttiOpGather, .rank = options.rootRank}, whole, input);
    return submit({OpType::GATHER, "tutti:gather", input, whole}, std::move(call), options);
  }

  AnyWork scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const at::TensorList parts = options.rootRank == rank_ ? only(inputs) : at::TensorList();
    const at::Tensor& output = only(outputs);
    Counts counts = options.rootRank == rank_ ? blocks().ofList(parts, output) : Counts();
    Call call = group_->newCall();
    call.add({.kind = tuttiOpScatterV, .rank = options.rootRank, .srcCounts = std::move(counts)}, output, parts);
    return submit({OpType::SCATTER, "tutti:scatter", parts, outputs}, std::move(call), options);
  }

  AnyWork alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return allToAll({OpType::ALLTOALL, "tutti:all_to_all", inputs, outputs}, blocks().ofList(outputs),
                    blocks().ofList(inputs), options);
  }

  AnyWork alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputRows,
                        std::vector<int64_t>& inputRows, const c10d::AllToAllOptions& options) override {
    return allToAll({OpType::ALLTOALL_BASE, "tutti:all_to_all", input, output}, blocks().ofRows(output, outputRows),
                    blocks().ofRows(input, inputRows), options);
  }

  AnyWork barrier(const c10d::BarrierOptions& options) override { return submitBarrier(options, options.asyncOp); }

  // Any barrier that times out names all the ranks that are late.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*waitForAllRanks*/) override {
    submitBarrier(options, true)->wait();
  }

  // Messages

  AnyWork send(Tensors& tensors, int peer, int tag) override {
    return message({OpType::SEND, "tutti:send", tensors, tensors, peer}, {tuttiOpSend, peer, tag});
  }

  AnyWork recv(Tensors& tensors, int peer, int tag) override {
    return message({OpType::RECV, "tutti:recv", tensors, tensors, peer}, {tuttiOpRecv, peer, tag});
  }

  AnyWork recvAnysource(Tensors& tensors, int tag) override {
    if (!only(tensors).is_cpu()) {
      refuse("only a CPU tensor can be received from any source: give src");
    }
    return message({OpType::RECVANYSOURCE, "tutti:recvAnySource", tensors, tensors}, {tuttiOpRecv, 0, tag});
  }

 private:
  // PyTorch names a group after it has made its back end.
  Group& group() {
    std::call_once(isNamed_.value(), [&] {
      group_->identity = std::make_shared<Recorder::Group>(
          Recorder::Group{getGroupUid(), getGroupDesc(), group_->host().globalRanks(), rank_});
    });
    return *group_;
  }

  Blocks blocks() const { return {rank_, size_}; }

  template <typename CallOptions>
  AnyWork submit(Summary summary, Call&& call, const CallOptions& options) {
    summary.timeout = options.timeout;
    return intercept(rank_, summary, [&] { return group().submit(summary, std::move(call), options.asyncOp); });
  }

  AnyWork submitBarrier(const c10d::BarrierOptions& options, bool isAsync) {
    const Summary summary{.type = OpType::BARRIER, .title = "tutti:barrier", .timeout = options.timeout};
    return intercept(rank_, summary, [&] { return group().submitBarrier(summary, isAsync); });
  }

  AnyWork allReduceEach(const Summary& summary, const c10d::AllreduceOptions& options) {
    Call call = group_->newCall();
    for (const at::Tensor& tensor : summary.inputs) {
      call.addInPlace({.kind = tuttiOpAllReduce, .reduceOp = &options.reduceOp}, tensor, Access::readAndWrite);
    }
    return submit(summary, std::move(call), options);
  }

  AnyWork reduceScatterEach(const Summary& summary, const c10d::ReduceScatterOptions& options) {
    checkPairs(summary.outputs, summary.inputs);
    Call call = group_->newCall();
    for (size_t i = 0; i < summary.inputs.size(); ++i) {
      blocks().checkWhole(summary.inputs[i], summary.outputs[i]);
      call.add({.kind = tuttiOpReduceScatter, .reduceOp = &options.reduceOp}, summary.outputs[i], summary.inputs[i]);
    }
    return submit(summary, std::move(call), options);
  }

  AnyWork allGatherEach(const Summary& summary, const c10d::AllgatherOptions& options) {
    checkPairs(summary.outputs, summary.inputs);
    Call call = group_->newCall();
    for (size_t i = 0; i < summary.inputs.size(); ++i) {
      blocks().checkWhole(summary.outputs[i], summary.inputs[i]);
      call.add({.kind = tuttiOpAllGather}, summary.outputs[i], summary.inputs[i]);
    }
    return submit(summary, std::move(call), options);
  }

  // It is always the V form, since one rank's blocks may be of equal length while another's are not.
  AnyWork allToAll(const Summary& summary, Counts dstCounts, Counts srcCounts, const c10d::AllToAllOptions& options) {
    blocks().checkOwn(dstCounts, srcCounts[rank_]);
    Call call = group_->newCall();
    call.add({.kind = tuttiOpAllToAllV, .dstCounts = std::move(dstCounts), .srcCounts = std::move(srcCounts)},
             summary.outputs, summary.inputs);
    return submit(summary, std::move(call), options);
  }

  AnyWork message(const Summary& summary, Operation operation) {
    auto onError = c10::make_scope_exit([&] { group_->dropBatch(); });  // PyTorch does not end a batch after an error.
    if (operation.tag < 0 || operation.tag >= kPairTag) {
      refuse("a tag is from 0 to ", kPairTag - 1, ", and not ", operation.tag);
    }
    const Access access = operation.kind == tuttiOpSend ? Access::read : Access::write;
    Call call = group_->newCall();
    call.addInPlace(std::move(operation), only(summary.inputs), access);
    AnyWork work = intercept(rank_, summary, [&] { return group().submit(summary, std::move(call), true); });
    onError.release();
    return work;
  }

  std::shared_ptr<Group> group_;
  const c10::intrusive_ptr<Options> options_ = c10::make_intrusive<Options>();
  std::optional<std::once_flag> isNamed_;
};

}  // namespace tutti
