#include "harness.h"

SCENARIO(operations_as_values, 2) {
  BAD(tuttiSetDevice(-3));
  CHECK(strstr(tuttiGetLastError(), "no device -3") != NULL);
  OK(tuttiSetDevice(TUTTI_NO_DEVICE));
  ncclComm_t comm = world(2);
  tuttiRequest_t request;
  float sum = 1, all[3];
  tuttiOp_t ops[] = {
      {.kind = tuttiOpAllReduce, .datatype = ncclFloat, .op = tuttiScaledSum, .factor = 2 + me, .dst = {.data = &sum, .count = 1}, .src = {.data = &sum, .count = 1}},
      {.kind = tuttiOpAllGatherV, .datatype = ncclFloat, .dst = {all, 1, (size_t[]){1, 1}, NULL}, .src = {.data = &sum, .count = 1}},
  };
  BAD(tuttiStart(comm, ops, 2, 0, &request));
  ops[1].dst.count = 2, ops[1].onDevice = 1;
  BAD(tuttiStart(comm, ops, 2, 0, &request));
  ops[1].onDevice = 0;
  if (me == 1) AWAIT("started");
  const ncclResult_t result = tuttiStart(comm, ops, 2, 10, &request);
  if (me == 0) CHECK(result == ncclInProgress), ANNOUNCE("started");
  OK(result == ncclInProgress ? tuttiRequestWait(request, -1) : result);
  CHECK(all[0] == 5 && all[1] == 5);
  OK(ncclCommDestroy(comm));
}

SCENARIO(an_elastic_group_alone, 1) {
  tuttiElastic_t group;
  tuttiTask_t task;
  setenv("TUTTI_SECRET", "a secret", 1);
  OK(tuttiElasticOpen(&group, "only", 0, 0));
  GIVES(ncclInvalidUsage, tuttiElasticFinish(group, NULL, NULL, 0));
  const tuttiTaskKind_t kinds[] = {tuttiChanged, tuttiBetweenSteps, tuttiCompute, tuttiApply, tuttiBetweenSteps, tuttiCompute};
  for (int i = 0; i < 6; i++) {
    CHECK(!tuttiElasticNext(group, &task, -1) && task.kind == kinds[i] && task.steps == (i > 3));
    GIVES(ncclInvalidUsage, tuttiElasticNext(group, &task, 0));
    if (task.kind == tuttiChanged) CHECK(memmem(task.data, task.size, "\"joined\":[\"only\"]", 17) != NULL);
    if (task.kind == tuttiCompute) CHECK(works(task.comm, 1, 0) && ncclCommDestroy(task.comm) == ncclInvalidUsage);
    OK(tuttiElasticFinish(group, i == 5 ? "out of patience" : NULL, NULL, 0));
  }
  GIVES(ncclInvalidUsage, tuttiElasticNext(group, &task, -1));
  SAYS("out of patience");
  OK(tuttiElasticClose(group));
}
