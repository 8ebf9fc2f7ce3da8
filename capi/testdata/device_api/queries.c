#include "device_api.h"

static ncclCommProperties_t properties_of(ncclComm_t comm) {
  ncclCommProperties_t properties;
  SOIL(properties);
  properties.size = sizeof properties;
  properties.magic = NCCL_API_MAGIC;
  properties.version = NCCL_VERSION_CODE;
  OK(ncclCommQueryProperties(comm, &properties));
  return properties;
}

SCENARIO(properties_have_no_device_api, 3) {
  ncclComm_t comm = world(3), child;
  const ncclCommProperties_t p = properties_of(comm);
  CHECK(p.size == sizeof p && p.magic == NCCL_API_MAGIC && p.version == NCCL_VERSION_CODE);
  CHECK(p.rank == me && p.nRanks == 3 && p.cudaDev == -1 && p.nvmlDev == -1 && p.nLsaTeams == 3);
  CHECK(!p.deviceApiSupport && !p.multimemSupport && !p.hostRmaSupport && !p.cftSupport && !p.cftMulticastSupport && !p.cftCountedSupport);
  CHECK(p.ginType == NCCL_GIN_TYPE_NONE && p.railedGinType == NCCL_GIN_TYPE_NONE && p.ginConnectionType == NCCL_GIN_CONNECTION_NONE);
  ZERO(p.ginSupport);

  uint64_t first_hash = p.commHash;
  OK(ncclBcast(&first_hash, 1, ncclUint64, 0, comm, NULL));
  OK(ncclCommSplit(comm, 0, me, &child, NULL));
  CHECK(p.commHash == first_hash && properties_of(child).commHash != first_hash);
}

SCENARIO(properties_keep_to_their_size, 1) {
  enum { SIZE_IN_2_29_2 = 40 };
  ncclComm_t comm = world(1);
  ncclCommProperties_t p;
  SOIL(p);
  GIVES(ncclInvalidUsage, ncclCommQueryProperties(comm, &p));
  p.size = SIZE_IN_2_29_2;
  p.magic = NCCL_API_MAGIC;
  BAD(ncclCommQueryProperties(comm, NULL));
  BAD(ncclCommQueryProperties(NULL, &p));
  OK(ncclCommQueryProperties(comm, &p));
  CHECK(p.nRanks == 1 && !p.deviceApiSupport);
  CHECK(all_bytes_are(0xff, (char *)&p + SIZE_IN_2_29_2, sizeof p - SIZE_IN_2_29_2));
}

static bool is_team(ncclTeam_t team, int size, int rank, int stride) { return team.nRanks == size && team.rank == rank && team.stride == stride; }

SCENARIO(each_rank_is_alone_in_its_team, 3) {
  ncclComm_t comm = world(3);
  CHECK(is_team(ncclTeamWorld(comm), 3, me, 1));
  CHECK(is_team(ncclTeamRail(comm), 3, me, 1));
  CHECK(is_team(ncclTeamLsa(comm), 1, 0, 1));
  CHECK(is_team(ncclTeamCft(comm, NCCL_CFT_TEAM_FLAT), 1, 0, 1));
  CHECK(is_team(ncclTeamCftMultimem(comm), 1, 0, 1));
  CHECK(ncclTeamRankToWorld(comm, ncclTeamLsa(comm), 0) == me);
  CHECK(ncclTeamRankToWorld(comm, ncclTeamRail(comm), 2) == 2);
  CHECK(ncclTeamRankToLsa(comm, ncclTeamWorld(comm), me) == 0);
  CHECK(ncclLLA2ACalcSlots(10, 8) == 10 && ncclLLA2ACalcSlots(10, 9) == 20);

  CHECK(is_team(ncclTeamWorld(NULL), 0, 0, 0) && is_team(ncclTeamLsa(NULL), 0, 0, 0));
  CHECK(ncclTeamRankToWorld(NULL, ncclTeamWorld(comm), 0) == -1 && ncclTeamRankToLsa(NULL, ncclTeamWorld(comm), 0) == -1);
  SAYS("the communicator is NULL");
}

// This is what PyTorch's symmetric memory asks when it has registered a window.
SCENARIO(only_a_ranks_own_window_has_an_address, 2) {
  ncclComm_t comm = world(2);
  char buffer[64];
  ncclWindow_t window;
  void *address;
  OK(ncclCommWindowRegister(comm, buffer, sizeof buffer, &window, NCCL_WIN_COLL_SYMMETRIC));
  for (int peer = 0; peer < 2; peer++) {
    SOIL(address);
    OK(ncclGetPeerDevicePointer(window, 8, peer, &address));
    CHECK(address == (peer == me ? buffer + 8 : NULL));
  }
  OK(ncclGetLsaDevicePointer(window, 63, 0, &address));
  CHECK(address == buffer + 63);
  OK(ncclGetLsaMultimemDevicePointer(window, 0, &address));
  CHECK(address == NULL);

  BAD(ncclGetPeerDevicePointer(window, 0, 2, &address));
  BAD(ncclGetPeerDevicePointer(window, 64, me, &address));
  BAD(ncclGetPeerDevicePointer(window, 0, me, NULL));
  BAD(ncclGetLsaDevicePointer(window, 0, 1, &address));
  BAD(ncclGetLsaMultimemDevicePointer(NULL, 0, &address));
  OK(ncclCommDestroy(comm));
  SOIL(address);
  BAD(ncclGetPeerDevicePointer(window, 0, me, &address));
  CHECK(address == NULL);
}
