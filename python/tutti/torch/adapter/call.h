// The operations of one call of PyTorch's, with their buffers.

#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <vector>

#include "blocks.h"
#include "buffer.h"
#include "elements.h"
#include "lease.h"
#include "quantization.h"

namespace tutti {

// Operation describes one, apart from its tensors.
struct Operation {
  tuttiOpKind_t kind;
  int64_t rank = 0;  // the root or the peer
  int tag = 0;
  const c10d::ReduceOp* reduceOp = nullptr;
  Counts dstCounts = {};  // These are the elements in each rank's block, in a V form.
  Counts srcCounts = {};
};

// Call is built and sealed by the caller's thread, which checks all arguments on the way. Its operations
// behave as if they read every input before they wrote any output, however their tensors share memory.
class Call {
 public:
  Call(int rank, int size) : rank_(rank), size_(size) {}

  void addBarrier() {
    ops_.push_back({.kind = tuttiOpBarrier});
    places_.push_back({kNone, kNone});
  }

  void addInPlace(Operation operation, const at::Tensor& tensor, Access access) {
    const int buffer = addBuffer(tensor, access, tensor.scalar_type());
    add(std::move(operation), tensor.scalar_type(), {buffer, buffer});
  }

  // One of the lists is empty where only the root uses it.
  void add(Operation operation, at::TensorList dst, at::TensorList src) {
    const at::ScalarType dtype = (src.empty() ? dst : src).front().scalar_type();
    add(std::move(operation), dtype, {addBuffer(dst, Access::write, dtype), addBuffer(src, Access::read, dtype)});
  }

  // seal stages the outputs that share memory with other buffers.
  void seal() {
    if (buffers_.size() < 2) {
      return;
    }
    c10::SmallVector<Buffer*, 2> direct;
    for (Buffer& buffer : buffers_) {
      if (!buffer.isStaged() && buffer.numel() > 0) {
        direct.push_back(&buffer);
      }
    }
    std::sort(direct.begin(), direct.end(), [](const Buffer* a, const Buffer* b) { return a->data() < b->data(); });
    for (auto first = direct.begin(), last = first; first != direct.end(); first = last) {
      for (char* end = (*first)->end(); last != direct.end() && (*last)->data() < end; ++last) {
        end = std::max(end, (*last)->end());
      }
      separate({first, last});
    }
  }

  template <typename Visit>
  void forEachStorage(Visit&& visit) const {
    for (const Buffer& buffer : buffers_) {
      for (const at::Tensor& tensor : buffer.tensors()) {
        visit(tensor.storage());
      }
    }
  }

  // leaseHostMemory is for a call that goes on after its caller has returned.
  void leaseHostMemory() {
    if (leases_.empty()) {
      forEachStorage([&](const c10::Storage& storage) { leases_.emplace_back(storage); });
    }
  }

  at::Device device() const { return device_.value_or(at::kCPU); }

  // copyIn returns the operations, ready for the library.
  c10::ArrayRef<tuttiOp_t> copyIn() {
    for (Buffer& buffer : buffers_) {
      buffer.copyIn();
    }
    if (feedback_) {
      addInputToResidual(*feedback_);
    }
    for (size_t i = 0; i < ops_.size(); ++i) {
      ops_[i].dst.data = dataOf(places_[i].dst);
      ops_[i].src.data = dataOf(places_[i].src);
    }
    return ops_;
  }

  void copyOut() const {
    for (const Buffer& buffer : buffers_) {
      buffer.copyOut();
    }
  }

  // release lets go of all memory.
  void release() {
    buffers_.clear();
    leases_.clear();
  }

 private:
  static constexpr int kNone = -1;

  // These are an operation's buffers, by their index.
  struct Places {
    int dst, src;
  };

  // With error feedback the input is added to the residual, and that is the operation's source.
  struct Feedback {
    int input, residual;
    at::ScalarType dtype;
  };

  int addBuffer(at::TensorList tensors, Access access, at::ScalarType dtype) {
    if (tensors.empty()) {
      return kNone;
    }
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.is_cpu() && !tensor.is_cuda()) {
        refuse("tensors on ", tensor.device(), " are not supported");
      }
      if (device_.value_or(tensor.device()) != tensor.device()) {
        refuse("one call has tensors on both ", device(), " and ", tensor.device());
      }
      if (tensor.scalar_type() != dtype) {
        refuse("one operation has tensors of both type ", dtype, " and type ", tensor.scalar_type());
      }
      device_ = tensor.device();
    }
    buffers_.emplace_back(tensors, access);
    return static_cast<int>(buffers_.size()) - 1;
  }

  void add(Operation operation, at::ScalarType dtype, Places places) {
    checkRank(operation.rank, size_);
    const ElementType element = elementTypeOf(dtype);
    Reduction reduction = operation.reduceOp != nullptr ? reductionOf(*operation.reduceOp, dtype) : Reduction{};
    if (const Quantization* quantization = quantizationOf(operation.reduceOp)) {
      reduction.op = quantizedCode(reduction.op, *quantization, operation.kind, dtype);
      if (quantization->residual.defined()) {
        places.src = addResidual(quantization->residual, places.src, dtype);
      }
    }
    ops_.push_back({
        .kind = operation.kind,
        .datatype = element.type,
        .op = reduction.op,
        .rank = static_cast<int>(operation.rank),
        .tag = operation.tag,
        .onDevice = device().is_cuda() ? 1 : 0,
        .factor = reduction.factor,
        .dst = sideOf(places.dst, std::move(operation.dstCounts), element.width),
        .src = sideOf(places.src, std::move(operation.srcCounts), element.width),
    });
    places_.push_back(places);
    notePartners(operation.kind, places);
  }

  int addResidual(const at::Tensor& residual, int input, at::ScalarType dtype) {
    if (feedback_) {
      refuse("a residual serves one tensor, and this call reduces several");
    }
    const int added = addBuffer(residual, Access::readAndWrite, dtype);
    if (residual.numel() != buffers_[input].numel()) {
      refuse("the residual has ", residual.numel(), " elements, and the input has ", buffers_[input].numel());
    }
    for (int other = 0; other < added; ++other) {
      for (const at::Tensor& tensor : buffers_[other].tensors()) {
        const at::MemOverlapStatus overlap = at::get_overlap_status(residual, tensor);
        if (overlap == at::MemOverlapStatus::Full || overlap == at::MemOverlapStatus::Partial) {
          refuse("the residual shares memory with the input or the output");
        }
      }
    }
    feedback_ = {.input = input, .residual = added, .dtype = dtype};
    return added;
  }

  void addInputToResidual(const Feedback& feedback) const {
    const PlainDispatch plain;
    const auto flat = [&](const Buffer& buffer) {
      return at::for_blob(buffer.data(), {buffer.numel()})
          .options(at::TensorOptions(device()).dtype(feedback.dtype))
          .target_device(device())
          .make_tensor();
    };
    flat(buffers_[feedback.residual]).add_(flat(buffers_[feedback.input]));
  }

  tuttiSide_t sideOf(int buffer, Counts counts, size_t width) {
    tuttiSide_t side{.count = buffer == kNone ? 0 : buffers_[buffer].numel() * width};
    if (!counts.empty()) {
      for (size_t& count : counts) {
        count *= width;
      }
      side.counts = counts_.emplace_back(std::move(counts)).data();
    }
    return side;
  }

  char* dataOf(int buffer) const { return buffer == kNone ? nullptr : buffers_[buffer].data(); }

  // The library works in place if the smaller buffer is this rank's block of the larger.
  void notePartners(tuttiOpKind_t kind, Places places) {
    if (kind != tuttiOpAllGather && kind != tuttiOpReduceScatter) {
      return;
    }
    const Buffer& block = buffers_[kind == tuttiOpAllGather ? places.src : places.dst];
    const Buffer& whole = buffers_[kind == tuttiOpAllGather ? places.dst : places.src];
    if (!whole.isStaged() && block.data() == whole.data() + rank_ * (block.end() - block.data())) {
      inPlace_.push_back(places.dst);
    }
  }

  // An operation's source follows its destination in the list of buffers.
  bool arePartners(const Buffer* a, const Buffer* b) const {
    const auto [dst, src] = std::minmax(a, b);
    return src == dst + 1 && std::binary_search(inPlace_.begin(), inPlace_.end(), dst - buffers_.data());
  }

  void separate(c10::ArrayRef<Buffer*> overlapping) const {
    if (overlapping.size() == 1 || (overlapping.size() == 2 && arePartners(overlapping[0], overlapping[1]))) {
      return;
    }
    for (Buffer* buffer : overlapping) {
      if (buffer->isWritten()) {
        buffer->stage();
      }
    }
  }

  int rank_, size_;
  std::optional<at::Device> device_;
  c10::SmallVector<tuttiOp_t, 1> ops_;
  c10::SmallVector<Places, 1> places_;
  c10::SmallVector<Buffer, 2> buffers_;
  c10::SmallVector<int, 1> inPlace_;  // These are the destinations of the operations that work in place.
  std::optional<Feedback> feedback_;
  std::vector<Counts> counts_;
  std::vector<Lease> leases_;
};

}  // namespace tutti
