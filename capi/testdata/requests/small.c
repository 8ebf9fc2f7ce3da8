// Small operations of tuttiStart, which take the engine's fast paths once their call has been planned.

#include "values.h"

// warm_world returns a communicator of two that has planned the sum of two integers, and has its links.
static ncclComm_t warm_world(void) {
  ncclComm_t comm = world(2);
  int data[] = {0, 0};
  OK(finish(comm, (tuttiOp_t[]){sum_of(data, 2)}, 1, 50));
  OK(finish(comm, (tuttiOp_t[]){send_of(&data[0], 1 - me, 0), recv_of(&data[1], 1 - me, 0)}, 2, 50));
  meet("warm");
  usleep(20000);  // so that the engine's own thread is at rest
  return comm;
}

SCENARIO(small_sums_are_right_whoever_is_late, 2) {
  ncclComm_t comm = warm_world();
  OK(tuttiSetTimeout(60000));
  for (int i = 0; i < 20000; i++) {
    int data[] = {i + me, -i};
    const tuttiOp_t op = sum_of(data, 2);
    if (i % 501 == 100 * me) usleep(1500);
    if (i % 7 == me) OK(ncclAllReduce(data, data, 2, ncclInt, ncclSum, comm, NULL));
    else OK(finish(comm, &op, 1, (int64_t[]){50, 50, 1, 0, 50}[(i / 40 + me) % 5]));
    SAME(data, int, 2 * i + 1, -2 * i);
  }
  OK(ncclCommDestroy(comm));
}

SCENARIO(a_small_sum_returns_in_time_and_goes_on, 2) {
  ncclComm_t comm = warm_world();
  int data[] = {me, 5};
  const tuttiOp_t op = sum_of(data, 2);
  tuttiRequest_t request = NULL;
  OK(tuttiSetTimeout(60000));
  if (me == 0) {
    const double began = seconds();
    GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 50, &request));
    CHECK(seconds() - began >= 0.05 && seconds() - began < 5);
  }
  meet("started");
  if (me == 0) OK(tuttiRequestWait(request, -1));
  else OK(tuttiStart(comm, &op, 1, 0, &request));  // the other rank has published, so nothing is left to wait for
  SAME(data, int, 1, 10);
  OK(ncclCommDestroy(comm));
}

SCENARIO(a_small_sum_has_its_deadline, 2) {
  ncclComm_t comm = warm_world();
  int data[2] = {0};
  OK(tuttiSetTimeout(120));
  if (me == 0) {
    GIVES(ncclTimeout, finish(comm, (tuttiOp_t[]){sum_of(data, 2)}, 1, 50));
    SAYS("waiting for rank 1");
  }
  meet("timed out");
}

SCENARIO(a_small_sum_can_be_cancelled, 2) {
  ncclComm_t comm = warm_world();
  int data[2] = {0};
  tuttiRequest_t request = NULL;
  if (me == 0) {
    GIVES(ncclInProgress, tuttiStart(comm, (tuttiOp_t[]){sum_of(data, 2)}, 1, 0, &request));
    OK(tuttiRequestCancel(request));
    GIVES(ncclInvalidUsage, tuttiRequestWait(request, -1));
    SAYS("canceled");
  }
  meet("cancelled");
}

SCENARIO(small_sums_that_differ_are_an_error, 2) {
  ncclComm_t comm = warm_world();
  int data[2] = {0};
  GIVES(ncclInvalidUsage, finish(comm, (tuttiOp_t[]){sum_of(data, 2 - me)}, 1, 50));
  SAYS("mismatched");
  meet("failed");
}

SCENARIO(a_small_message_that_need_not_wait_ends_in_the_call, 2) {
  ncclComm_t comm = warm_world();
  int data = 7 - 7 * me;
  const tuttiOp_t op = me == 0 ? send_of(&data, 1, 3) : recv_of(&data, 0, 3);
  tuttiRequest_t request = NULL;
  if (me == 1) AWAIT("sent");
  OK(tuttiStart(comm, &op, 1, 0, &request));
  if (me == 0) ANNOUNCE("sent");
  CHECK(data == 7 && request == NULL);
  meet("received");
  OK(ncclCommDestroy(comm));
}
