// Each scenario runs as some processes, which are forked before their first call.
// Nothing here needs more than NCCL's header, so scenarios can also run against NVIDIA's library.

#pragma once

#define _GNU_SOURCE
#include <nccl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void enrol(const char *name, int processes, void (*play)(void));
#define SCENARIO(name, processes)                                                                \
  static void name(void);                                                                        \
  __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, processes, name); } \
  static void name(void)

extern int me, processes;

void check(bool holds, const char *text, const char *file, int line);
void expect(ncclResult_t want, ncclResult_t got, const char *text, const char *file, int line);
#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define GIVES(result, ...) expect(result, (__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) GIVES(ncclSuccess, __VA_ARGS__)
#define BAD(...) GIVES(ncclInvalidArgument, __VA_ARGS__)
#define SAYS(words) CHECK(strstr(ncclGetLastError(NULL), words) != NULL)
#define SAME(got, type, ...) CHECK(memcmp(got, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})) == 0)

// A board carries things between the processes. Each name is posted once.
void post(const char *name, const void *data, size_t size);
void collect(const char *name, void *data, size_t size);
void meet(const char *name);
#define ANNOUNCE(name) post(name, "", 0)
#define AWAIT(name) collect(name, (char[1]){0}, 0)

// unused_address gives all processes the same loopback address, with a port on which nothing listens.
const char *unused_address(void);
// id_from_first returns a new ID that the first process makes.
ncclUniqueId id_from_first(const char *name);
// world joins the first processes, and gives the others NULL.
ncclComm_t world(int size);
ncclConfig_t blocking(int value);
// settled waits while a communicator is in progress, and returns its state.
ncclResult_t settled(ncclComm_t comm);
_Noreturn void die(void);
// skip ends this process, prints the reason, and has the program exit with SKIPPED. All processes of a scenario call it, or none.
_Noreturn void skip(const char *reason);
enum { SKIPPED = 77 };
