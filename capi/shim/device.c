// What the host may ask of NCCL's device API. No rank's kernels can reach another's memory through tutti, so the answers are
// those of a communicator whose ranks are all on different hosts: each is alone in its load/store accessible (LSA) team.

#include "device.h"

#include <string.h>

NCCL(ncclCommQueryProperties, ncclComm_t comm, properties *out) {
  if (!out) return complain(ncclInvalidArgument, "%s: the properties are NULL", __func__);
  if (out->magic != NCCL_API_MAGIC || out->size < offsetof(properties, gin_type))
    return complain(ncclInvalidUsage, "%s: the properties were not made by NCCL_COMM_PROPERTIES_INITIALIZER", __func__);
  const size_t size = out->size, header = offsetof(properties, rank);
  memset((char *)out + header, 0, size - header);

  properties known = {.nvml_device = -1};
  ncclResult_t result = CORE(coreQuery, HANDLE(comm), RANK, &known.rank);
  if (result == ncclSuccess) result = CORE(coreQuery, HANDLE(comm), SIZE, &known.ranks);
  if (result == ncclSuccess) result = CORE(coreQuery, HANDLE(comm), DEVICE, &known.cuda_device);
  if (result == ncclSuccess) result = CORE(coreIdentity, HANDLE(comm), &known.hash);
  if (result != ncclSuccess) return result;
  known.lsa_teams = known.ranks;
  memcpy((char *)out + header, (const char *)&known + header, (size < sizeof known ? size : sizeof known) - header);
  return ncclSuccess;
}

// These functions return no result. For a bad communicator they give a team of no ranks or a rank of -1, and leave the last error.

static team world_team(ncclComm_t comm) {
  team all = {.stride = 1};
  ncclResult_t result = CORE(coreQuery, HANDLE(comm), SIZE, &all.size);
  if (result == ncclSuccess) result = CORE(coreQuery, HANDLE(comm), RANK, &all.rank);
  return result == ncclSuccess ? all : (team){0};
}

static team own_team(ncclComm_t comm) { return world_team(comm).size > 0 ? (team){.size = 1, .stride = 1} : (team){0}; }

// translate returns the place in one team of a rank of another.
static int translate(team into, team from, int rank) { return into.size > 0 ? into.rank + (rank - from.rank) * from.stride : -1; }

NCCL_AS(team, ncclTeamWorld, ncclComm_t comm) { return world_team(comm); }
NCCL_AS(team, ncclTeamRail, ncclComm_t comm) { return world_team(comm); }
NCCL_AS(team, ncclTeamLsa, ncclComm_t comm) { return own_team(comm); }
NCCL_AS(team, ncclTeamCft, ncclComm_t comm, int mode) { return own_team(comm); }
NCCL_AS(team, ncclTeamCftMultimem, ncclComm_t comm) { return own_team(comm); }
NCCL_AS(int, ncclTeamRankToWorld, ncclComm_t comm, team from, int rank) { return translate(world_team(comm), from, rank); }
NCCL_AS(int, ncclTeamRankToLsa, ncclComm_t comm, team from, int rank) { return translate(own_team(comm), from, rank); }

// A slot holds 8 bytes of an element.
NCCL_AS(int, ncclLLA2ACalcSlots, int elements, int element_size) { return elements * ((element_size + 7) / 8); }
