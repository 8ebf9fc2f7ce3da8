// Operations as values, for the scenarios of requests.

#pragma once

#include "../harness.h"

#include <time.h>

static inline double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline tuttiOp_t sum_of(int *data, size_t count) {
  const tuttiSide_t side = {.data = data, .count = count};
  return (tuttiOp_t){.kind = tuttiOpAllReduce, .datatype = ncclInt, .op = ncclSum, .dst = side, .src = side};
}

static inline tuttiOp_t send_of(int *data, int peer, int tag) {
  return (tuttiOp_t){.kind = tuttiOpSend, .datatype = ncclInt, .rank = peer, .tag = tag, .src = {.data = data, .count = 1}};
}

static inline tuttiOp_t recv_of(int *data, int peer, int tag) {
  return (tuttiOp_t){.kind = tuttiOpRecv, .datatype = ncclInt, .rank = peer, .tag = tag, .dst = {.data = data, .count = 1}};
}

// finish starts operations, and returns their result.
static inline ncclResult_t finish(ncclComm_t comm, const tuttiOp_t *ops, size_t count, int64_t milliseconds) {
  tuttiRequest_t request;
  const ncclResult_t result = tuttiStart(comm, ops, count, milliseconds, &request);
  return result == ncclInProgress ? tuttiRequestWait(request, -1) : result;
}
