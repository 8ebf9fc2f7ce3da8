// Agents, regions and transfers.

#include "shim.h"

int tuttiGetLastReason(void) { return self.reason; }

ncclResult_t tuttiAgentListen(tuttiAgent_t *agent, const char *address, const char *secret) { return CORE(coreListen, OUT(agent), address, secret); }
ncclResult_t tuttiAgentAddress(tuttiAgent_t agent, char address[TUTTI_ADDRESS_BYTES]) { return CORE(coreAddress, HANDLE(agent), address); }
ncclResult_t tuttiAgentClose(tuttiAgent_t agent) { return CORE(coreCloseAgent, HANDLE(agent)); }
ncclResult_t tuttiAgentStats(tuttiAgent_t agent, tuttiAgentStats_t *stats) { return CORE(coreStats, HANDLE(agent), stats); }

ncclResult_t tuttiAgentLink(tuttiAgent_t agent, const char *const *peers, int count, ncclResult_t *results) {
  return CORE(coreLink, HANDLE(agent), (char **)peers, count, results);
}

ncclResult_t tuttiAgentUnlink(tuttiAgent_t agent, const char *const *peers, int count, int force, ncclResult_t *results) {
  return CORE(coreUnlink, HANDLE(agent), (char **)peers, count, force, results);
}

ncclResult_t tuttiAgentNextEvent(tuttiAgent_t agent, tuttiEvent_t *event, int64_t milliseconds) {
  return CORE(coreNextEvent, HANDLE(agent), event, milliseconds);
}

ncclResult_t tuttiAgentLookup(tuttiAgent_t agent, const char *peer, const char *name, tuttiHandle_t *handle) {
  return CORE(coreLookup, HANDLE(agent), peer, name, handle);
}

ncclResult_t tuttiShareableAlloc(void **memory, size_t size) { return CORE(coreAllocShareable, OUT(memory), size); }
ncclResult_t tuttiShareableFree(void *memory) { return CORE(coreFreeShareable, memory); }

ncclResult_t tuttiRegionRegister(tuttiRegion_t *region, tuttiAgent_t agent, const char *name, void *memory, size_t size, tuttiAccess_t access,
                                 const tuttiLayout_t *layout) {
  return CORE(coreRegister, OUT(region), HANDLE(agent), name, memory, size, access, layout);
}

ncclResult_t tuttiRegionHandle(tuttiRegion_t region, tuttiHandle_t *handle) { return CORE(coreRegionHandle, HANDLE(region), handle); }
ncclResult_t tuttiRegionRevoke(tuttiRegion_t region) { return CORE(coreRevoke, HANDLE(region)); }
ncclResult_t tuttiRegionDeregister(tuttiRegion_t region) { return CORE(coreDeregister, HANDLE(region)); }
ncclResult_t tuttiGrantRevoke(tuttiGrant_t grant) { return CORE(coreRevokeGrant, HANDLE(grant)); }

ncclResult_t tuttiRegionGrant(tuttiGrant_t *grant, tuttiHandle_t *handle, tuttiRegion_t region, tuttiAccess_t access, const size_t *blocks, size_t count) {
  return CORE(coreGrant, OUT(grant), handle, HANDLE(region), access, blocks, count);
}

ncclResult_t tuttiHandleInfo(const tuttiHandle_t *handle, char peer[TUTTI_ADDRESS_BYTES], size_t *size, tuttiLayout_t *layout) {
  return CORE(coreHandleInfo, handle, peer, size, layout);
}

ncclResult_t tuttiPush(const tuttiHandle_t *dst, tuttiRegion_t src, const tuttiTransfer_t *what, tuttiRequest_t *request) {
  return CORE(coreTransfer, 1, HANDLE(src), dst, what, OUT(request));
}

ncclResult_t tuttiPull(tuttiRegion_t dst, const tuttiHandle_t *src, const tuttiTransfer_t *what, tuttiRequest_t *request) {
  return CORE(coreTransfer, 0, HANDLE(dst), src, what, OUT(request));
}
