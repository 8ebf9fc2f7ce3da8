// tuttiRecvAny.

#include "values.h"

static ncclResult_t receive_any(int *data, size_t count, int tag, int *source, ncclComm_t comm) {
  tuttiRequest_t request;
  const ncclResult_t result = tuttiRecvAny(data, count, ncclInt, tag, source, comm, &request);
  return result == ncclInProgress ? tuttiRequestWait(request, -1) : result;
}

SCENARIO(a_receive_from_any_rank_tells_its_source, 3) {
  enum { LARGE = 1 << 20 };
  static int data[LARGE];
  setenv("TUTTI_HOST_ID", me == 2 ? "far" : "near", 1);
  ncclComm_t comm = world(3);
  const size_t counts[] = {0, 1, LARGE};
  for (int tag = 0; tag < 3; tag++) {
    const size_t count = counts[tag];
    if (me > 0) {
      for (size_t i = 0; i < count; i++) data[i] = me;
      tuttiOp_t op = send_of(data, 0, tag);
      op.src.count = count;
      OK(finish(comm, &op, 1, 50));
      continue;
    }
    int sources[] = {-1, -1};
    for (int i = 0; i < 2; i++) {
      OK(receive_any(data, count, tag, &sources[i], comm));
      CHECK(count == 0 || data[count - 1] == sources[i]);
    }
    CHECK(sources[0] * sources[1] == 2);
  }
  OK(ncclCommDestroy(comm));
}

SCENARIO(a_receive_from_any_rank_has_checks_and_a_deadline, 2) {
  ncclComm_t comm = world(2);
  int data, source = -7;
  tuttiRequest_t request;
  BAD(tuttiRecvAny(&data, 1, ncclInt, -1, &source, comm, &request));
  BAD(tuttiRecvAny(NULL, 1, ncclInt, 0, &source, comm, &request));
  BAD(tuttiRecvAny(&data, 1, (ncclDataType_t)99, 0, &source, comm, &request));
  BAD(tuttiRecvAny(&data, 1, ncclInt, 0, &source, comm, NULL));
  if (me == 1) OK(tuttiSend(&me, 1, ncclInt, 0, 5, comm, NULL));
  if (me == 0) OK(receive_any(&data, 1, 5, NULL, comm));
  if (me == 0) {
    OK(tuttiSetTimeout(50));
    GIVES(ncclTimeout, receive_any(&data, 1, 0, &source, comm));
    SAYS("waiting for rank 1");
    CHECK(source == -7);
  }
  meet("timed out");
}

SCENARIO(an_abort_cuts_a_receive_from_any_rank_short, 1) {
  ncclComm_t comm = world(1);
  int data, source;
  tuttiRequest_t request;
  GIVES(ncclInProgress, tuttiRecvAny(&data, 1, ncclInt, 0, &source, comm, &request));
  OK(ncclCommAbort(comm));
  GIVES(ncclInvalidUsage, tuttiRequestWait(request, 0));
  SAYS("aborted");
}
