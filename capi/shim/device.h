// The types of NCCL's device API that its host functions take. NVIDIA declares them in nccl_device.h, which tutti does not have.

#pragma once

#include <stdbool.h>

#include "shim.h"

// team is ncclTeam_t: ranks that are evenly spaced in their communicator, and this rank's place among them.
typedef struct {
  int size, rank, stride;
} team;

// properties is ncclCommProperties_t as far as its last field that is not zero here. A program built for an older NCCL has a shorter one.
typedef struct {
  size_t size;
  unsigned int magic, version;
  int rank, ranks, cuda_device, nvml_device;
  bool device_api, multimem;
  int gin_type, lsa_teams;
  bool host_rma;
  int railed_gin_type;
  uint64_t hash;
} properties;

// requirements is ncclDevResourceRequirements_t.
typedef struct {
  void *next;
  size_t buffer_size, buffer_alignment;
  uint32_t *buffer_handle;
  int signals, counters;
  uint32_t *first_signal, *first_counter;
} requirements;

// resource is the handle of a barrier, an outbox or a low-latency all-to-all, and inbox that of an inbox.
typedef struct {
  uint32_t words[2];
} resource;

typedef struct {
  uint32_t words[4];
} inbox;

// device_comm is the start of ncclDevComm_t. The size of the rest depends on the NCCL that a program was built for.
typedef struct {
  unsigned int magic, version;
} device_comm;

// multimem is ncclMultimemHandle_t.
typedef struct {
  void *base;
} multimem;
