#include "harness.h"

#include <sys/wait.h>

SCENARIO(a_child_forked_after_first_use_gets_errors, 2) {
  ncclComm_t comm = world(2);
  int status;
  if (fork() == 0) {
    GIVES(ncclInvalidUsage, tuttiBarrier(comm));
    SAYS("forked");
    GIVES(ncclInvalidUsage, ncclGetUniqueId(&(ncclUniqueId){{0}}));
    GIVES(ncclInvalidUsage, ncclCommDestroy(comm));
    exit(0);
  }
  CHECK(wait(&status) > 0 && status == 0);
  WORKS(comm, 2, me);
  OK(ncclCommDestroy(comm));
}

static void outlive_a_parent(void) {
  setenv("TUTTI_SILENCE_LIMIT", "10m", 1);  // so that only the death can be noticed
  ncclComm_t comm = world(2);
  WORKS(comm, 2, me);
  meet("summed");
  if (me == 1 && fork() == 0) {
    alarm(120);
    AWAIT("noticed");
    _exit(0);
  }
  if (me == 1) die();
  GIVES(ncclRemoteError, tuttiBarrier(comm));
  SAYS("it died");
  ANNOUNCE("noticed");
}

SCENARIO(a_child_does_not_hide_a_death_on_its_host, 2) { outlive_a_parent(); }

SCENARIO(a_child_does_not_hide_a_death_from_another_host, 2) {
  setenv("NCCL_HOSTID", me ? "b" : "a", 1);
  outlive_a_parent();
}

SCENARIO(a_panic_is_an_error, 1) {
  ncclComm_t comm = world(1);
  GIVES(ncclInternalError, tuttiCommPreviousRanks(comm, (int *)8));
  WORKS(comm, 1, 0);
}

static volatile sig_atomic_t caught;
static void note(int number) { caught = number; }

SCENARIO(signals_stay_the_programs, 1) {
  signal(SIGINT, note);
  ncclComm_t comm = world(1);
  raise(SIGINT);
  CHECK(caught == SIGINT);
  WORKS(comm, 1, 0);
}

SCENARIO(an_exit_is_no_death, 3) {
  ncclComm_t comm = world(3);
  int sum = 1;
  OK(ncclReduce(&sum, &sum, 1, ncclInt, ncclSum, 0, comm, NULL));
  if (me == 2) return;
  usleep(100000);
  OK(me ? ncclRecv(&sum, 1, ncclInt, 0, comm, NULL) : ncclSend(&sum, 1, ncclInt, 1, comm, NULL));
  CHECK(sum == 3);
}

static ncclComm_t interrupted;

// NOLINTBEGIN(bugprone-signal-handler): programs do this in their handlers, and the library must bear it.
static void give_up(int number) {
  const ncclResult_t result = ncclCommAbort(interrupted);
  exit(number != SIGTERM || (result != ncclSuccess && result != ncclInvalidUsage));
}
// NOLINTEND(bugprone-signal-handler)

SCENARIO(a_handler_may_exit, 2) {
  signal(SIGTERM, give_up);
  interrupted = world(2);
  pid_t pid = getpid();
  if (me == 0) post("pid", &pid, sizeof pid);
  collect("pid", &pid, sizeof pid);
  if (me == 1) usleep(100000), kill(pid, SIGTERM);
  CHECK(ncclRecv(&pid, 1, ncclInt, !me, interrupted, NULL) == ncclRemoteError && me == 1);
}
