// A ReduceOp that asks for quantisation between hosts.

#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "library.h"

namespace tutti {

// Quantization travels through PyTorch as a ReduceOp's supplement. It extends the supplement of PREMUL_SUM, since an op
// has only one, and whoever reads a factor takes it for that.
struct Quantization : c10d::NCCLPreMulSumSupplement {
  Quantization(const c10d::NCCLPreMulSumSupplement& factor, int bits, at::Tensor residual)
      : c10d::NCCLPreMulSumSupplement(factor), bits(bits), residual(std::move(residual)) {}

  int bits;
  at::Tensor residual;  // It is defined only with error feedback.
};

inline c10d::ReduceOp quantized(c10d::ReduceOp op, int bits, const std::optional<at::Tensor>& residual) {
  const bool isScaled = op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_;
  if (op.op_ != c10d::ReduceOp::SUM && op.op_ != c10d::ReduceOp::AVG && !isScaled) {
    refuse("only SUM, AVG and a PREMUL_SUM with its factor can be quantized");
  }
  if (isScaled && residual) {
    refuse("error feedback takes SUM or AVG, and not PREMUL_SUM");
  }
  const c10d::NCCLPreMulSumSupplement none(1.0);
  const auto& factor = isScaled ? static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_) : none;
  op.supplement_ = c10::make_intrusive<Quantization>(factor, bits, residual.value_or(at::Tensor()));
  return op;
}

// quantizationOf returns null for an exact reduction, or for none.
inline const Quantization* quantizationOf(const c10d::ReduceOp* op) {
  return op != nullptr ? dynamic_cast<const Quantization*>(op->supplement_.get()) : nullptr;
}

// quantizedCode returns the library's reduction. It checks what the library would check only once the call has begun.
inline ncclRedOp_t quantizedCode(ncclRedOp_t exact, const Quantization& how, tuttiOpKind_t kind, at::ScalarType dtype) {
  if (kind == tuttiOpReduce) {
    refuse("only all_reduce and reduce_scatter can be quantized");
  }
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
    refuse("a quantized reduction takes float32, bfloat16 or float16, and not tensors of type ", dtype);
  }
  ncclRedOp_t code = exact;
  if (LIBRARY(tuttiRedOpQuantize)(&code, exact, how.bits, how.residual.defined() ? 1 : 0) != ncclSuccess) {
    refuse(LIBRARY(tuttiGetLastError)());
  }
  return code;
}

}  // namespace tutti
