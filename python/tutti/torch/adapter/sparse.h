// The all-reduce of sparse tensors.

#pragma once

#include <ATen/ATen.h>

#include "call.h"
#include "communicator.h"

namespace tutti {

// gatherRows returns the rows of every rank's tensor in rank order, given how many each has.
inline at::Tensor gatherRows(Communicator& comm, const at::Tensor& own, const at::Tensor& rows, milliseconds timeout) {
  at::DimVector sizes(own.sizes());
  const int64_t rowLength = c10::multiply_integers(own.sizes().slice(1));
  Counts counts;
  sizes[0] = 0;
  for (int rank = 0; rank < comm.size(); ++rank) {
    const auto count = rows[rank].item<int64_t>();
    sizes[0] += count;
    counts.push_back(count * rowLength);
  }
  const at::Tensor all = at::empty(sizes, own.options());
  Call call(comm.rank(), comm.size());
  call.add({.kind = tuttiOpAllGatherV, .dstCounts = std::move(counts)}, all, own);
  comm.run(call.copyIn(), timeout);
  return all;
}

// gatherCounts returns how many values each rank's tensor has, once it knows that all have the same shape.
inline at::Tensor gatherCounts(Communicator& comm, const at::Tensor& tensor, milliseconds timeout) {
  std::vector<int64_t> facts{tensor._nnz(), tensor.sparse_dim()};
  facts.insert(facts.end(), tensor.sizes().begin(), tensor.sizes().end());
  const at::Tensor own = at::tensor(facts).unsqueeze(0);
  const at::Tensor all = gatherRows(comm, own, at::ones({comm.size()}, at::kLong), timeout);
  if (!all.slice(1, 1).eq(own.slice(1, 1)).all().item<bool>()) {
    throw Error(ncclInvalidUsage,
                c10::str("tutti: mismatched calls: the sparse tensors of the ranks differ in shape, and "
                         "that of rank ",
                         comm.rank(), " is ", tensor.sizes()));
  }
  return all.select(1, 0);
}

// sumSparse replaces a CPU tensor with the sum of all ranks'. Every rank adds the same values in the same order.
inline void sumSparse(Communicator& comm, const at::Tensor& tensor, bool averages, milliseconds timeout) {
  const PlainDispatch plain;
  const at::Tensor own = tensor.coalesce();
  const at::Tensor counts = gatherCounts(comm, own, timeout);
  const at::Tensor indices = gatherRows(comm, own._indices().t(), counts, timeout).t();
  const at::Tensor values = gatherRows(comm, own._values(), counts, timeout);
  const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce();
  if (averages) {
    sum._values().div_(comm.size());
  }
  tensor.copy_(sum);
}

}  // namespace tutti
