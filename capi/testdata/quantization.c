// Quantised reductions, between processes that pretend to be on different hosts.

#include "harness.h"

enum { COUNT = 64 };

static ncclComm_t two_hosts(void) {
  setenv("TUTTI_HOST_ID", me ? "second" : "first", 1);
  return world(2);
}

static ncclRedOp_t quantized(ncclRedOp_t op, int bits, int feedback) {
  ncclRedOp_t made;
  OK(tuttiRedOpQuantize(&made, op, bits, feedback));
  return made;
}

// Each block has a 1 and 31 values that are too small for 4 bits, but not for 8.
static void fill(float *values) {
  for (int i = 0; i < COUNT; i++) values[i] = i % 32 == 0 ? 1 : 1.0F / 32;
}

static bool is_near(float got, float want, float tolerance) { return got >= want - tolerance && got <= want + tolerance; }

SCENARIO(quantized_reductions_round_to_their_bits, 2) {
  ncclComm_t comm = two_hosts();
  float src[COUNT], dst[COUNT], factor = 3;
  fill(src);
  OK(ncclAllReduce(src, dst, COUNT, ncclFloat, quantized(ncclSum, 8, 0), comm, NULL));
  CHECK(dst[1] != 2 * src[1] && is_near(dst[1], 2 * src[1], 0.016F));
  OK(ncclAllReduce(src, dst, COUNT, ncclFloat, quantized(ncclAvg, 4, 0), comm, NULL));
  CHECK(is_near(dst[0], 1, 0.02F) && dst[1] == 0);

  ncclRedOp_t scaled;
  OK(ncclRedOpCreatePreMulSum(&scaled, &factor, ncclFloat, ncclScalarHostImmediate, comm));
  OK(ncclReduceScatter(src, dst, COUNT / 2, ncclFloat, quantized(scaled, 4, 0), comm, NULL));
  CHECK(is_near(dst[0], 6, 0.1F) && dst[1] == 0);
  const ncclRedOp_t stale = quantized(scaled, 8, 0);
  OK(ncclRedOpDestroy(scaled, comm));
  BAD(ncclAllReduce(src, dst, COUNT, ncclFloat, stale, comm, NULL));

  const tuttiOp_t op = {.kind = tuttiOpAllReduce, .datatype = ncclFloat, .op = quantized(tuttiScaledSum, 4, 0), .factor = 2,
                        .dst = {.data = dst, .count = COUNT}, .src = {.data = src, .count = COUNT}};
  tuttiRequest_t request;
  const ncclResult_t started = tuttiStart(comm, &op, 1, 0, &request);
  OK(started == ncclInProgress ? tuttiRequestWait(request, -1) : started);
  CHECK(is_near(dst[0], 4, 0.1F) && dst[1] == 0);
  OK(ncclCommDestroy(comm));
}

SCENARIO(error_feedback_leaves_what_was_lost_in_the_source, 2) {
  ncclComm_t comm = two_hosts();
  float given[COUNT], src[COUNT], dst[COUNT];
  fill(given);
  fill(src);
  OK(ncclAllReduce(src, dst, COUNT, ncclFloat, quantized(ncclSum, 4, 1), comm, NULL));
  OK(ncclAllReduce(src, src, COUNT, ncclFloat, ncclSum, comm, NULL));
  CHECK(dst[1] == 0);
  for (int i = 0; i < COUNT; i++) CHECK(is_near(dst[i] + src[i], 2 * given[i], 1e-6F));
  OK(ncclCommDestroy(comm));
}

SCENARIO(bad_quantized_reductions_are_refused, 2) {
  ncclRedOp_t op;
  BAD(tuttiRedOpQuantize(NULL, ncclSum, 8, 0));
  BAD(tuttiRedOpQuantize(&op, ncclSum, 16, 0));
  SAYS("8 or 4 bits");
  BAD(tuttiRedOpQuantize(&op, ncclMax, 8, 0));
  BAD(tuttiRedOpQuantize(&op, tuttiXor, 8, 0));
  BAD(tuttiRedOpQuantize(&op, quantized(ncclSum, 8, 0), 4, 0));
  BAD(tuttiRedOpQuantize(&op, tuttiScaledSum, 8, 1));

  ncclComm_t comm = two_hosts();
  float data[COUNT] = {0};
  BAD(ncclAllReduce(data, data, COUNT, ncclInt, quantized(ncclSum, 8, 0), comm, NULL));
  BAD(ncclReduce(data, data, COUNT, ncclFloat, quantized(ncclSum, 8, 0), 0, comm, NULL));
  BAD(ncclAllReduce(data, data, COUNT, ncclFloat, quantized(ncclSum, 8, 1), comm, NULL));
  SAYS("overwrites src");
  GIVES(ncclInvalidUsage, ncclAllReduce(data, data, COUNT, ncclFloat, quantized(ncclSum, me ? 8 : 4, 0), comm, NULL));
  SAYS("4 bits");
  OK(ncclCommAbort(comm));
}
