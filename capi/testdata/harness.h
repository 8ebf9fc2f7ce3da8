// Each scenario runs as some processes, which are forked before their first call.

#pragma once

#define _GNU_SOURCE
#include <nccl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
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

// shared_id returns the ID that one process makes: for growing its parent, or without one a new one.
ncclUniqueId shared_id(const char *name, int maker, ncclComm_t parent);
// world joins the first processes, and gives the others NULL.
ncclComm_t world(int size);
ncclConfig_t blocking(int value);
// settled waits while a communicator is in progress, and returns its state.
ncclResult_t settled(ncclComm_t comm);
// works checks a communicator's size and rank, and a sum on it.
#define WORKS(comm, size, rank) CHECK(works(comm, size, rank))
bool works(ncclComm_t comm, int size, int rank);
_Noreturn void die(void);
