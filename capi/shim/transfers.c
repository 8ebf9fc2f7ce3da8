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

ncclResult_t tuttiAgentStartLink(tuttiAgent_t agent, const char *const *peers, int count, tuttiRequest_t *request) {
  return CORE(coreStartLink, HANDLE(agent), (char **)peers, count, OUT(request));
}

ncclResult_t tuttiAgentPeers(tuttiAgent_t agent, tuttiPeer_t *peers, size_t room, size_t *count) { return CORE(corePeers, HANDLE(agent), peers, room, count); }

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
  const tuttiLayout_t whole = {.layers = 1, .blocks = 1, .blockSize = size};
  return CORE(coreRegister, OUT(region), HANDLE(agent), name, &memory, 1, size, access, &(tuttiCacheLayout_t){.layout = layout ? *layout : whole}, 0);
}

ncclResult_t tuttiRegionRegisterCache(tuttiRegion_t *region, tuttiAgent_t agent, const char *name, void *const *buffers, size_t count, size_t size,
                                      tuttiAccess_t access, const tuttiCacheLayout_t *layout) {
  return CORE(coreRegister, OUT(region), HANDLE(agent), name, (void **)buffers, count, size, access, layout, layout && !layout->layout.layers);
}

ncclResult_t tuttiRegionHandle(tuttiRegion_t region, tuttiHandle_t *handle) { return CORE(coreRegionHandle, HANDLE(region), handle); }
ncclResult_t tuttiRegionRevoke(tuttiRegion_t region) { return CORE(coreRevoke, HANDLE(region)); }
ncclResult_t tuttiRegionDeregister(tuttiRegion_t region) { return CORE(coreDeregister, HANDLE(region)); }
ncclResult_t tuttiGrantRevoke(tuttiGrant_t grant) { return CORE(coreRevokeGrant, HANDLE(grant)); }

ncclResult_t tuttiRegionGrant(tuttiGrant_t *grant, tuttiHandle_t *handle, tuttiRegion_t region, tuttiAccess_t access, const size_t *blocks, size_t count) {
  return CORE(coreGrant, OUT(grant), handle, HANDLE(region), access, blocks, count);
}

ncclResult_t tuttiRegionGrantNamed(tuttiRegion_t region, const char *name, tuttiAccess_t access, const size_t *blocks, size_t count, int64_t leaseMilliseconds) {
  return CORE(coreGrantNamed, HANDLE(region), name, access, blocks, count, leaseMilliseconds);
}

ncclResult_t tuttiRegionRenewNamed(tuttiRegion_t region, const char *name, int64_t leaseMilliseconds) {
  return CORE(coreRenewNamed, HANDLE(region), name, leaseMilliseconds);
}

ncclResult_t tuttiRegionRevokeNamed(tuttiRegion_t region, const char *name) { return CORE(coreRevokeNamed, HANDLE(region), name); }
ncclResult_t tuttiHandleNamed(tuttiHandle_t *grant, const tuttiHandle_t *region, const char *name) { return CORE(coreHandleNamed, grant, region, name); }
ncclResult_t tuttiHandleLayout(const tuttiHandle_t *handle, tuttiCacheLayout_t *layout) { return CORE(coreHandleLayout, handle, layout); }

ncclResult_t tuttiHandleInfo(const tuttiHandle_t *handle, char peer[TUTTI_ADDRESS_BYTES], size_t *size, tuttiLayout_t *layout) {
  return CORE(coreHandleInfo, handle, peer, size, layout);
}

ncclResult_t tuttiPush(const tuttiHandle_t *dst, tuttiRegion_t src, const tuttiTransfer_t *what, tuttiRequest_t *request) {
  return CORE(coreTransfer, 1, HANDLE(src), dst, what, NULL, 0, OUT(request));
}

ncclResult_t tuttiPull(tuttiRegion_t dst, const tuttiHandle_t *src, const tuttiTransfer_t *what, tuttiRequest_t *request) {
  return CORE(coreTransfer, 0, HANDLE(dst), src, what, NULL, 0, OUT(request));
}

ncclResult_t tuttiPushWith(const tuttiHandle_t *dst, tuttiRegion_t src, const tuttiTransfer_t *what, const tuttiTransferOptions_t *options, tuttiRequest_t *request) {
  return CORE(coreTransfer, 1, HANDLE(src), dst, what, options, HANDLE(options ? options->after : NULL), OUT(request));
}

ncclResult_t tuttiPullWith(tuttiRegion_t dst, const tuttiHandle_t *src, const tuttiTransfer_t *what, const tuttiTransferOptions_t *options, tuttiRequest_t *request) {
  return CORE(coreTransfer, 0, HANDLE(dst), src, what, options, HANDLE(options ? options->after : NULL), OUT(request));
}

ncclResult_t tuttiAgentNotify(tuttiAgent_t agent, const char *peer, const void *note, size_t noteSize, tuttiRequest_t *request) {
  return CORE(coreNote, HANDLE(agent), peer, (void *)note, noteSize, OUT(request));
}

ncclResult_t tuttiAgentRenew(tuttiAgent_t agent, const tuttiHandle_t *grant, tuttiRequest_t *request) { return CORE(coreRenew, HANDLE(agent), grant, OUT(request)); }
