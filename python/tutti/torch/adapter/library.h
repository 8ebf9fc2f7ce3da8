// The C library and its errors.

#pragma once

#include <dlfcn.h>

#include <c10/util/StringUtil.h>

#include <chrono>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>

#define TUTTI_NO_CUDA_HEADERS
#include "tutti.h"

namespace tutti {

using std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

// Error reaches Python as the subclass of tutti.Error that goes with its result.
struct Error : std::runtime_error {
  Error(ncclResult_t result, const std::string& words, std::optional<int> rank = std::nullopt)
      : std::runtime_error(words), result(result), rank(rank) {}

  ncclResult_t result;
  std::optional<int> rank;  // the global rank of the peer that failed
};

// asError is for an exception that may be PyTorch's, such as a lack of memory.
inline Error asError(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& other) {
    return {ncclSystemError, other.what()};
  }
}

// refuse reports a bad argument. The call has had no effect.
template <typename... Words>
[[noreturn]] void refuse(const Words&... words) {
  throw Error(ncclInvalidArgument, c10::str("tutti: ", words...));
}

// timedOut gives a timeout the words that programs look for in those of Gloo and NCCL.
// PyTorch's own tests want "timeout" with a space on each side.
inline std::string timedOut(const std::string& cause) {
  return cause + ". Timed out: if nothing is wrong, give it a longer timeout than this one.";
}

// libraryHandle is the library that Python has loaded. The adapter does not link to it by name, since
// PyTorch may have loaded NVIDIA's NCCL, which has many of the same symbols.
inline void* libraryHandle = nullptr;

inline void* findFunction(const char* name) {
  void* function = dlsym(libraryHandle, name);
  if (function == nullptr) {
    throw Error(ncclInvalidUsage,
                c10::str("tutti: the preloaded library lacks ", name, ": preload that of this release"));
  }
  return function;
}

}  // namespace tutti

// LIBRARY(name) is a function of the library's, with the type that its header declares.
#define LIBRARY(name)                                                                             \
  ([] {                                                                                           \
    static const auto function = reinterpret_cast<decltype(&::name)>(tutti::findFunction(#name)); \
    return function;                                                                              \
  }())
