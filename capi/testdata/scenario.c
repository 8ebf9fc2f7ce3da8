// With no argument this lists the scenarios, and with one it plays that.

#include "scenario.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST = 64, PATIENCE_SECONDS = 120 };

static struct scenario {
  const char *name;
  int processes;
  void (*play)(void);
} scenarios[MOST];
static int enrolled;

static struct {
  atomic_int used;
  atomic_bool dying[MOST];
  struct {
    atomic_bool ready;
    char name[64], data[1024];
  } notes[4 * MOST];
} *board;

int me, processes;

void enrol(const char *name, int count, void (*play)(void)) { scenarios[enrolled++] = (struct scenario){name, count, play}; }

void check(bool holds, const char *text, const char *file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: process %d: %s\n\tlast error: %s\n", file, line, me, text, ncclGetLastError(NULL));
  _exit(1);
}

void expect(ncclResult_t want, ncclResult_t got, const char *text, const char *file, int line) {
  if (got != want) fprintf(stderr, "got \"%s\", want \"%s\"\n", ncclGetErrorString(got), ncclGetErrorString(want));
  check(got == want, text, file, line);
}

void post(const char *name, const void *data, size_t size) {
  const int i = board->used++;
  snprintf(board->notes[i].name, sizeof board->notes[i].name, "%s", name);
  memcpy(board->notes[i].data, data, size);
  board->notes[i].ready = true;
}

void collect(const char *name, void *data, size_t size) {
  for (;; usleep(500)) {
    for (int i = 0; i < board->used; i++) {
      if (board->notes[i].ready && strcmp(board->notes[i].name, name) == 0) {
        memcpy(data, board->notes[i].data, size);
        return;
      }
    }
  }
}

void meet(const char *name) {
  char each[64];
  sprintf(each, "%s %d", name, me);
  ANNOUNCE(each);
  for (int i = 0; i < processes; i++) {
    sprintf(each, "%s %d", name, i);
    AWAIT(each);
  }
}

const char *unused_address(void) {
  static char address[32];
  if (me == 0) {  // The address comes from the process ID, so that scenarios can run side by side.
    sprintf(address, "127.77.%d.%d:29500", getpid() >> 8 & 255, getpid() % 254 + 1);
    post("address", address, sizeof address);
  }
  collect("address", address, sizeof address);
  return address;
}

ncclUniqueId id_from_first(const char *name) {
  ncclUniqueId id;
  if (me == 0) {
    OK(ncclGetUniqueId(&id));
    post(name, &id, sizeof id);
  }
  collect(name, &id, sizeof id);
  return id;
}

ncclComm_t world(int size) {
  static int calls;
  char name[32];
  sprintf(name, "world %d", calls++);
  ncclComm_t comm = NULL;
  if (me < size) OK(ncclCommInitRank(&comm, size, id_from_first(name), me));
  return comm;
}

ncclConfig_t blocking(int value) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = value;
  return config;
}

ncclResult_t settled(ncclComm_t comm) {
  for (ncclResult_t state;; usleep(200)) {
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

void die(void) {
  board->dying[me] = true;
  raise(SIGKILL);
  abort();
}

void skip(const char *reason) {
  if (me == 0) puts(reason);
  exit(SKIPPED);
}

static int run(const struct scenario *s) {
  pid_t pids[MOST] = {0};
  processes = s->processes;
  for (me = 0; me < processes; me++) {
    pids[me] = fork();
    CHECK(pids[me] >= 0);
    if (pids[me] != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(PATIENCE_SECONDS);
    s->play();
    exit(0);
  }
  int outcome = 0;
  for (int left = processes, status; left > 0; left--) {
    const pid_t pid = wait(&status);
    for (me = 0; pids[me] != pid;) me++;
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED) {
      outcome = SKIPPED;
    } else if (status != 0 && !board->dying[me]) {
      fprintf(stderr, "process %d ended with status %#x\n", me, status);
      return 1;
    }
  }
  return outcome;
}

int main(int argc, char **argv) {
  board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int i = 0; i < enrolled; i++) {
    if (argc == 1) puts(scenarios[i].name);
    else if (strcmp(argv[1], scenarios[i].name) == 0) return run(&scenarios[i]);
  }
  return argc != 1;
}
