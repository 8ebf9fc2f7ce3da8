// How the members of an elastic group leave it.

#include "harness.h"

// between_steps opens a group, and finishes its tasks until it is between two steps.
static tuttiElastic_t between_steps(void) {
  tuttiElastic_t group;
  tuttiTask_t task;
  OK(tuttiElasticOpen(&group, NULL, 0, 0));
  CHECK(!tuttiElasticNext(group, &task, -1) && task.kind == tuttiChanged);
  GIVES(ncclInvalidUsage, tuttiElasticLeave(group, 0));
  OK(tuttiElasticFinish(group, NULL, NULL, 0));
  CHECK(!tuttiElasticNext(group, &task, -1) && task.kind == tuttiBetweenSteps);
  return group;
}

static void is_over(void) {
  tuttiElastic_t group;
  tuttiTask_t task;
  OK(tuttiElasticOpen(&group, NULL, 0, 0));
  CHECK(tuttiElasticNext(group, &task, -1) != ncclSuccess && tuttiGetLastReason() == tuttiJobOver);
  OK(tuttiElasticClose(group));
}

SCENARIO(an_elastic_job_ends_by_leaving_and_not_by_failing, 1) {
  char directory[] = "/tmp/tutti-elastic-XXXXXX", place[64], cleanup[64];
  CHECK(mkdtemp(directory) != NULL);
  snprintf(place, sizeof place, "file://%s", directory);
  snprintf(cleanup, sizeof cleanup, "rm -r %s", directory);
  setenv("TUTTI_RENDEZVOUS", place, 1);
  tuttiTask_t task;

  tuttiElastic_t group = between_steps();
  OK(tuttiElasticFinish(group, "out of patience", NULL, 0));
  GIVES(ncclInvalidUsage, tuttiElasticNext(group, &task, -1));
  SAYS("out of patience");
  OK(tuttiElasticClose(group));

  group = between_steps();
  OK(tuttiElasticSuspend(group));
  GIVES(ncclInvalidUsage, tuttiElasticNext(group, &task, -1));
  OK(tuttiElasticClose(group));

  group = between_steps();
  OK(tuttiElasticLeave(group, 0));
  GIVES(ncclInvalidUsage, tuttiElasticNext(group, &task, -1));
  OK(tuttiElasticClose(group));
  is_over();

  setenv("TUTTI_JOB", "the next run", 1);
  OK(tuttiElasticClose(between_steps()));
  is_over();
  CHECK(system(cleanup) == 0);
}

SCENARIO(an_elastic_member_takes_a_timeout_once_it_is_open, 1) {
  setenv("TUTTI_SECRET", "a secret", 1);
  tuttiElastic_t group;
  tuttiTask_t task;
  OK(tuttiElasticOpenStreaming(&group, NULL, 2, 0));
  CHECK(!tuttiElasticNext(group, &task, -1) && task.kind == tuttiChanged);
  GIVES(ncclInvalidUsage, tuttiElasticSetTimeout(group, 50));
  OK(tuttiElasticFinish(group, NULL, NULL, 0));
  CHECK(!tuttiElasticNext(group, &task, -1) && task.kind == tuttiBetweenSteps);
  GIVES(ncclInvalidArgument, tuttiElasticSetTimeout(group, -1));
  OK(tuttiElasticSetTimeout(group, 50));
  OK(tuttiElasticFinish(group, NULL, NULL, 0));
  GIVES(ncclTimeout, tuttiElasticNext(group, &task, -1));
  SAYS("1 of the 2 members");
  OK(tuttiElasticClose(group));
}
