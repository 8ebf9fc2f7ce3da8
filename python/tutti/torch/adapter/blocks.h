// Checks how a call's tensors divide among the ranks.

#pragma once

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <vector>

#include "library.h"

namespace tutti {

// Counts has the number of elements in each rank's block.
using Counts = std::vector<size_t>;

// PyTorch's lists have an item for each of a rank's devices.
template <typename List>
const auto& only(const List& items) {
  if (items.size() != 1) {
    refuse("a call takes one tensor or list for each rank, and not ", items.size());
  }
  return items.front();
}

inline void checkRank(int64_t rank, int size) {
  if (rank < 0 || rank >= size) {
    refuse("there is no rank ", rank, " in this group of ", size);
  }
}

inline void checkPairs(at::TensorList outputs, at::TensorList inputs) {
  if (outputs.size() != inputs.size()) {
    refuse("there are ", outputs.size(), " outputs for ", inputs.size(), " inputs");
  }
}

struct Blocks {
  Counts ofList(at::TensorList parts) const {
    if (parts.size() != static_cast<size_t>(size)) {
      refuse("a list has ", parts.size(), " tensors for ", size, " ranks");
    }
    Counts counts;
    for (const at::Tensor& part : parts) {
      counts.push_back(part.numel());
    }
    return counts;
  }

  // This rank's tensor in the list goes to or comes from own.
  Counts ofList(at::TensorList parts, const at::Tensor& own) const {
    Counts counts = ofList(parts);
    checkOwn(counts, own.numel());
    return counts;
  }

  // With no splits, the rows are divided equally.
  Counts ofRows(const at::Tensor& tensor, std::vector<int64_t> splits) const {
    if (tensor.dim() == 0) {
      refuse("a scalar has no rows to divide among the ranks");
    }
    if (splits.empty()) {
      splits.assign(size, tensor.size(0) / size);
    }
    const bool fit = splits.size() == static_cast<size_t>(size) && std::ranges::min(splits) >= 0;
    if (!fit || c10::sum_integers(splits) != tensor.size(0)) {
      refuse("the splits ", at::IntArrayRef(splits), " do not divide the tensor's ", tensor.size(0), " rows among ",
             size, " ranks");
    }
    const int64_t rowLength = c10::multiply_integers(tensor.sizes().slice(1));
    Counts counts;
    for (const int64_t rows : splits) {
      counts.push_back(rows * rowLength);
    }
    return counts;
  }

  void checkOwn(const Counts& counts, size_t own) const {
    if (counts[rank] != own) {
      refuse("this rank's own block has ", counts[rank], " elements on one side of the call, and ", own,
             " on the other");
    }
  }

  void checkWhole(const at::Tensor& whole, const at::Tensor& block) const {
    if (whole.numel() != block.numel() * size) {
      refuse("a tensor of ", whole.numel(), " elements is not ", size, " blocks of ", block.numel());
    }
  }

  int rank, size;
};

}  // namespace tutti
