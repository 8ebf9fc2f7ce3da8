// PyTorch's data types and reductions as the library's.

#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "current_stream.h"
#include "library.h"

namespace tutti {

// An element of a tensor is some of the library's: a complex number is two, and one of an unknown type is its bytes.
struct ElementType {
  ncclDataType_t type;
  size_t width = 1;
  bool isNumber = true;
};

inline ElementType elementTypeOf(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
    case at::kByte: return {ncclUint8};
    case at::kChar: return {ncclInt8};
    case at::kShort: return {tuttiInt16};
    case at::kUInt16: return {tuttiUint16};
    case at::kInt: return {ncclInt32};
    case at::kUInt32: return {ncclUint32};
    case at::kLong: return {ncclInt64};
    case at::kUInt64: return {ncclUint64};
    case at::kFloat8_e4m3fn: return {ncclFloat8e4m3};
    case at::kFloat8_e5m2: return {ncclFloat8e5m2};
    case at::kBFloat16: return {ncclBfloat16};
    case at::kHalf: return {ncclFloat16};
    case at::kFloat: return {ncclFloat32};
    case at::kDouble: return {ncclFloat64};
    case at::kComplexHalf: return {ncclFloat16, 2};
    case at::kComplexFloat: return {ncclFloat32, 2};
    case at::kComplexDouble: return {ncclFloat64, 2};
    default: return {ncclUint8, c10::elementSize(dtype), false};
  }
}

struct Reduction {
  ncclRedOp_t op = ncclSum;
  double factor = 0;
};

inline double factorOf(const c10d::ReduceOp& op) {
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (given == nullptr) {
    refuse("PREMUL_SUM needs a factor");
  }
  if (!given->tensor_factor.defined()) {
    return given->double_factor;
  }
  refuseInCapture(given->tensor_factor, "a factor of PREMUL_SUM that is a CUDA tensor");
  return given->tensor_factor.item<double>();
}

inline Reduction reductionOf(const c10d::ReduceOp& op, at::ScalarType dtype) {
  const bool isBool = dtype == at::kBool;
  const bool isNumber = elementTypeOf(dtype).isNumber;
  const bool isReal = isNumber && !c10::isComplexType(dtype);
  const bool isWhole = isReal && !c10::isFloatingType(dtype);
  const auto only = [&](bool applies, const char* name, ncclRedOp_t code) {
    if (!applies) {
      refuse("the reduction ", name, " does not apply to tensors of type ", dtype);
    }
    return Reduction{code};
  };
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return only(isNumber, "SUM", isBool ? ncclMax : ncclSum);
    case c10d::ReduceOp::AVG: return only(isNumber && !isBool, "AVG", ncclAvg);
    case c10d::ReduceOp::PRODUCT: return only(isReal, "PRODUCT", isBool ? ncclMin : ncclProd);
    case c10d::ReduceOp::MIN: return only(isReal, "MIN", ncclMin);
    case c10d::ReduceOp::MAX: return only(isReal, "MAX", ncclMax);
    case c10d::ReduceOp::BAND: return only(isWhole, "BAND", tuttiAnd);
    case c10d::ReduceOp::BOR: return only(isWhole, "BOR", tuttiOr);
    case c10d::ReduceOp::BXOR: return only(isWhole, "BXOR", tuttiXor);
    case c10d::ReduceOp::PREMUL_SUM: return {only(isNumber && !isBool, "PREMUL_SUM", tuttiScaledSum).op, factorOf(op)};
    default: refuse("there is no reduction ", static_cast<int>(op.op_));
  }
}

}  // namespace tutti
