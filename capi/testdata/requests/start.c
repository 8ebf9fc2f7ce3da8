// tuttiStart and tuttiEnqueue.

#include "values.h"

SCENARIO(an_abort_cuts_requests_short_at_once, 2) {
  ncclComm_t comm = world(2);
  int got;
  tuttiRequest_t request = NULL;
  const tuttiOp_t op = recv_of(&got, 1 - me, 0);
  GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 0, &request));
  meet("posted");
  if (me == 0) OK(ncclCommAbort(comm));
  GIVES(me == 0 ? ncclInvalidUsage : ncclRemoteError, tuttiRequestWait(request, me == 0 ? 0 : -1));
  SAYS("aborted");  // and not "closed", which would have taken half a second
}

SCENARIO(started_messages_may_share_a_buffer, 1) {
  ncclComm_t comm = world(1);
  int data = 7;
  OK(finish(comm, (tuttiOp_t[]){send_of(&data, 0, 0), recv_of(&data, 0, 0)}, 2, 50));
  CHECK(data == 7);
  OK(ncclCommDestroy(comm));
}

SCENARIO(an_empty_operation_that_is_started_waits_for_the_others, 2) {
  ncclComm_t comm = world(2);
  const tuttiOp_t op = sum_of(NULL, 0);
  tuttiRequest_t request = NULL;
  if (me == 0) {
    const double began = seconds();
    GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 20, &request));
    CHECK(seconds() - began < 10);
  }
  meet("started");
  OK(me == 0 ? tuttiRequestWait(request, -1) : finish(comm, &op, 1, 50));
  OK(ncclCommDestroy(comm));
}

SCENARIO(nothing_is_queued_without_a_gpu, 1) {
  ncclComm_t comm = world(1);
  const tuttiOp_t op = {.kind = tuttiOpBarrier};
  tuttiRequest_t request = (tuttiRequest_t)&op;
  BAD(tuttiEnqueue(comm, &op, 1, NULL, &request));
  SAYS("no GPU");
  CHECK(request == NULL);
  BAD(tuttiEnqueue(comm, &op, 1, NULL, NULL));
  BAD(tuttiEnqueue(NULL, &op, 1, NULL, &request));
  WORKS(comm, 1, 0);
  OK(ncclCommDestroy(comm));
}

SCENARIO(a_root_that_destroys_with_a_receive_posted_still_delivers, 2) {
  ncclComm_t comm = world(2);
  int data = me == 0 ? 7 : 0, unwanted;
  tuttiRequest_t request = NULL;
  if (me == 0) {
    const tuttiOp_t op = recv_of(&unwanted, 1, 0);
    GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 0, &request));
    OK(ncclBcast(&data, 1, ncclInt, 0, comm, NULL));
    GIVES(ncclInvalidUsage, ncclCommDestroy(comm));
    GIVES(ncclInvalidUsage, tuttiRequestWait(request, 0));
    SAYS("closed");
  }
  meet("destroyed");
  if (me == 0) return;
  usleep(50000);  // so that a failure would have spread
  OK(ncclBcast(&data, 1, ncclInt, 0, comm, NULL));
  CHECK(data == 7);
  OK(ncclCommDestroy(comm));
}
