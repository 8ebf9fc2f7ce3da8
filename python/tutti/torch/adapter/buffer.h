// Tensors as the contiguous memory that the library works on.

#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <array>
#include <vector>

#include "dispatch.h"
#include "library.h"

namespace tutti {

enum class Access { read, write, readAndWrite };

constexpr std::array kCommonTypes{at::kBool,         at::kByte,         at::kChar, at::kShort,  at::kUInt16,
                                  at::kInt,          at::kUInt32,       at::kLong, at::kUInt64, at::kFloat8_e4m3fn,
                                  at::kFloat8_e5m2,  at::kBFloat16,     at::kHalf, at::kFloat,  at::kDouble,
                                  at::kComplexFloat, at::kComplexDouble};

// CUDA loads a kernel at its first launch, and waits for every stream to do so. If that were a copy of a strided
// receive, it would wait for this rank's pending send, while the peer waited in the same way.
inline void loadCopyKernels(at::Device gpu) {
  const PlainDispatch plain;
  for (const at::ScalarType dtype : kCommonTypes) {
    const at::Tensor squares = at::empty({2, 2, 2}, at::TensorOptions(gpu).dtype(dtype));
    squares[0].copy_(squares[1].t());
  }
}

// needsRareKernel reports whether a copy of the tensor may launch a kernel that loadCopyKernels has left out.
inline bool needsRareKernel(const at::Tensor& tensor) {
  const bool isCommon = std::ranges::find(kCommonTypes, tensor.scalar_type()) != kCommonTypes.end();
  return tensor.is_cuda() && (tensor.is_conj() || tensor.is_neg() || (!tensor.is_contiguous() && !isCommon));
}

// Buffer is one tensor, or a list of them end to end. A contiguous tensor serves as it is. Anything else is
// staged: it is copied into a temporary buffer before the operation, and out of that afterwards.
class Buffer {
 public:
  Buffer(at::TensorList tensors, Access access) : tensors_(tensors), access_(access) {
    for (const at::Tensor& tensor : tensors) {
      check(tensor);
      numel_ += tensor.numel();
    }
    const at::Tensor& first = tensors.front();
    if (tensors.size() == 1 && first.is_contiguous() && !first.is_conj() && !first.is_neg()) {
      data_ = static_cast<char*>(first.mutable_data_ptr());
      end_ = data_ + first.nbytes();
    } else {
      stage();
    }
  }

  // The tensors are the caller's, so these two are only for the time of its call.
  at::TensorList tensors() const { return tensors_; }

  void stage() {
    const PlainDispatch plain;
    for (const at::Tensor& tensor : tensors_) {
      views_.push_back(viewOf(tensor));
    }
    data_ = end_ = nullptr;
  }

  bool isStaged() const { return !views_.empty(); }
  bool isWritten() const { return access_ != Access::read; }
  int64_t numel() const { return numel_; }

  // A staged buffer has data only after copyIn, and no end.
  char* data() const { return data_; }
  char* end() const { return end_; }

  void copyIn() {
    if (!isStaged()) {
      return;
    }
    const PlainDispatch plain;
    temporary_ = at::empty({numel_}, views_.front().options());
    data_ = static_cast<char*>(temporary_.mutable_data_ptr());
    forEachPart([&](const at::Tensor& view, const at::Tensor& part) {
      // The kernel of the copy out must be loaded before the operation is queued.
      if (access_ != Access::write || needsRareKernel(view)) {
        part.copy_(view);
      }
    });
  }

  void copyOut() const {
    if (isStaged() && isWritten()) {
      const PlainDispatch plain;
      forEachPart([](const at::Tensor& view, const at::Tensor& part) { view.copy_(part); });
    }
  }

 private:
  void check(const at::Tensor& tensor) const {
    if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested()) {
      refuse("this operation does not support sparse, quantized or nested tensors");
    }
    const size_t needed =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (tensor.numel() > 0 && needed > tensor.storage().nbytes()) {
      refuse("the storage of a tensor has been freed or shrunk: it has ", tensor.storage().nbytes(),
             " bytes, and the tensor needs ", needed);
    }
    if (isWritten() && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      refuse("an expanded tensor cannot take a result, since its elements share memory");
    }
  }

  // The view keeps to the memory that the tensor has now, whatever becomes of its data or its storage.
  static at::Tensor viewOf(const at::Tensor& tensor) {
    at::Tensor view = at::for_blob(tensor.mutable_data_ptr(), tensor.sizes())
                          .strides(tensor.strides())
                          .options(tensor.options())
                          .target_device(tensor.device())
                          .make_tensor();
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }

  template <typename Copy>
  void forEachPart(Copy&& copy) const {
    int64_t offset = 0;
    for (const at::Tensor& view : views_) {
      copy(view, temporary_.narrow(0, offset, view.numel()).view(view.sizes()));
      offset += view.numel();
    }
  }

  at::TensorList tensors_;
  Access access_;
  int64_t numel_ = 0;
  char* data_ = nullptr;
  char* end_ = nullptr;
  std::vector<at::Tensor> views_;
  at::Tensor temporary_;
};

}  // namespace tutti
