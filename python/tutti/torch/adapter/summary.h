// What PyTorch's tools are told of a call.

#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "library.h"

namespace tutti {

struct Summary {
  static constexpr int kNoPeer = -1;

  bool isMessage() const { return c10d::isP2POp(type); }

  c10d::OpType type = c10d::OpType::UNKNOWN;
  const char* title = "";
  at::TensorList inputs = {};  // The lists are the caller's, and are valid only during its call.
  at::TensorList outputs = {};
  int peer = kNoPeer;
  milliseconds timeout = c10d::kUnsetTimeout;
  uint64_t collectives = 0;  // These count the group's calls, up to and including this one.
  uint64_t messages = 0;
};

}  // namespace tutti
