#include "harness.h"

static tuttiEvent_t event;

static void await_event(tuttiAgent_t agent, tuttiEventKind_t kind) {
  do OK(tuttiAgentNextEvent(agent, &event, -1));
  while (event.kind != kind);
}

static void serve(tuttiAgent_t agent) {
  char *cache;
  tuttiRegion_t region;
  tuttiGrant_t grant;
  tuttiHandle_t handle;
  OK(tuttiShareableAlloc((void **)&cache, 16));
  static const char blocks[16] = "aabbccddAABBCCDD";
  memcpy(cache, blocks, sizeof blocks);
  OK(tuttiRegionRegister(&region, agent, "fixed", &me, 1, tuttiReadOnly, NULL));
  BAD(tuttiRegionGrant(&grant, &handle, region, tuttiWritable, (size_t[]){0}, 1));
  OK(tuttiRegionRegister(&region, agent, "cache", cache, 16, tuttiWritable, &(tuttiLayout_t){.layers = 2, .blocks = 4, .blockSize = 2}));
  OK(tuttiRegionHandle(region, &handle));
  post("region", &handle, sizeof handle);
  OK(tuttiRegionGrant(&grant, &handle, region, tuttiWritable, (size_t[]){1}, 1));
  post("grant", &handle, sizeof handle);
  await_event(agent, tuttiNotified);
  CHECK(event.noteSize == 4 && !memcmp(event.note, "done", 4) && !strcmp(event.region, "cache") && !memcmp(cache, "aaddccddAADDCCDD", 16));
  AWAIT("pushed");
  OK(tuttiGrantRevoke(grant));
  BAD(tuttiGrantRevoke(grant));
  OK(tuttiRegionRevoke(region));
  ANNOUNCE("revoked");
  await_event(agent, tuttiUnlinked);
  CHECK(event.reason == tuttiNoReason);
  OK(tuttiRegionDeregister(region));
  BAD(tuttiRegionRevoke(region));
  OK(tuttiShareableFree(cache));
}

static void use(tuttiAgent_t agent) {
  char own[4], peer[TUTTI_ADDRESS_BYTES];
  const char *peers[] = {peer};
  tuttiHandle_t whole, found, granted;
  tuttiRegion_t region;
  tuttiRequest_t request;
  tuttiLayout_t layout;
  tuttiAgentStats_t stats;
  ncclResult_t result;
  size_t size;
  GIVES(ncclInProgress, tuttiAgentNextEvent(agent, &event, 0));
  collect("region", &whole, sizeof whole), collect("grant", &granted, sizeof granted);
  CHECK(!tuttiHandleInfo(&whole, peer, &size, &layout) && size == 16 && layout.blocks == 4);
  CHECK(!tuttiAgentLink(agent, peers, 1, &result) && result == ncclSuccess);
  CHECK(!tuttiAgentLookup(agent, peer, "cache", &found) && !strcmp(found.text, whole.text));
  CHECK(tuttiAgentLookup(agent, peer, "other", &found) == ncclRemoteError && tuttiGetLastReason() == tuttiUnknownRegion);
  OK(tuttiRegionRegister(&region, agent, "own", own, 4, tuttiPrivate, &(tuttiLayout_t){.layers = 2, .blocks = 1, .blockSize = 2}));

  const tuttiTransfer_t bytes = {.count = 1, .ranges = &(tuttiRange_t){.src = 3, .size = 4}};
  CHECK(!tuttiPull(region, &whole, &bytes, NULL) && !memcmp(own, "bccd", 4));
  OK(tuttiAgentLookup(agent, peer, "fixed", &found));
  CHECK(tuttiPush(&found, region, &(tuttiTransfer_t){.count = 1, .ranges = &(tuttiRange_t){.size = 1}}, NULL) && tuttiGetLastReason() == tuttiNotWritable);
  BAD(tuttiPull(region, &whole, &(tuttiTransfer_t){.count = 1}, NULL));
  BAD(tuttiPull(region, &(tuttiHandle_t){"nonsense"}, &bytes, NULL));
  OK(tuttiPull(region, &whole, &(tuttiTransfer_t){.count = 1, .dstBlocks = (size_t[]){0}, .srcBlocks = (size_t[]){3}}, &request));
  CHECK(!tuttiRequestWait(request, -1) && !memcmp(own, "ddDD", 4));
  OK(tuttiPush(&granted, region, &(tuttiTransfer_t){.count = 1, .dstBlocks = (size_t[]){1}, .srcBlocks = (size_t[]){0}, .note = "done", .noteSize = 4}, NULL));
  ANNOUNCE("pushed"), AWAIT("revoked");
  CHECK(tuttiPull(region, &whole, &bytes, NULL) == ncclRemoteError && tuttiGetLastReason() == tuttiRevoked);
  OK(tuttiAgentUnlink(agent, peers, 1, 0, NULL));
  CHECK(!tuttiAgentStats(agent, &stats) && stats.links == 1 && stats.unlinks == 1 && stats.peers == 0);
}

SCENARIO(transfers, 2) {
  tuttiAgent_t agent;
  char address[TUTTI_ADDRESS_BYTES];
  BAD(tuttiAgentListen(&agent, "127.0.0.1:0", NULL));
  OK(tuttiAgentListen(&agent, "127.0.0.1:0", "a secret"));
  CHECK(!tuttiAgentAddress(agent, address) && !strncmp(address, "127.0.0.1:", 10));
  (me ? use : serve)(agent);
  meet("done");
  OK(tuttiAgentClose(agent));
  BAD(tuttiAgentClose(agent));
}

// The second head of two layers that lie apart is pulled under a named grant, once the link is up.
SCENARIO(caches, 1) {
  tuttiAgent_t owner, user;
  tuttiRegion_t cache, own, floats;
  tuttiHandle_t whole, granted;
  tuttiRequest_t link, pull;
  tuttiCacheLayout_t layout = {.layout = {.blocks = 2, .blockSize = 4}, .heads = 2, .type = "bfloat16"};
  char first[] = "aabbccdd", second[] = "AABBCCDD", into[] = "....", address[TUTTI_ADDRESS_BYTES];
  const char *peers[] = {address};
  OK(tuttiAgentListen(&owner, "127.0.0.1:0", "a secret"));
  OK(tuttiAgentListen(&user, "127.0.0.1:0", "a secret"));
  OK(tuttiAgentAddress(owner, address));
  BAD(tuttiRegionRegisterCache(&cache, owner, "kv", (void *[]){first, first}, 2, 8, tuttiPrivate, &layout));
  OK(tuttiRegionRegisterCache(&cache, owner, "kv", (void *[]){first, second}, 2, 8, tuttiPrivate, &layout));
  OK(tuttiRegionHandle(cache, &whole));
  OK(tuttiRegionGrantNamed(cache, "request", tuttiReadOnly, (size_t[]){1}, 1, 0));
  OK(tuttiHandleNamed(&granted, &whole, "request"));
  CHECK(!tuttiHandleLayout(&granted, &layout) && layout.layout.layers == 2 && layout.rows == 1 && !strcmp(layout.type, "bfloat16"));

  layout = (tuttiCacheLayout_t){.layout = {.layers = 2, .blocks = 1, .blockSize = 2}, .heads = 1, .type = "bfloat16"};
  OK(tuttiRegionRegisterCache(&own, user, "kv", (void *[]){into}, 1, 4, tuttiPrivate, &layout));
  const tuttiTransfer_t what = {.count = 1, .dstBlocks = (size_t[]){0}, .srcBlocks = (size_t[]){1}};
  OK(tuttiAgentStartLink(user, peers, 1, &link));
  tuttiTransferOptions_t options = {.srcHead = 1, .heads = 1, .after = link};
  OK(tuttiPullWith(own, &granted, &what, &options, &pull));
  CHECK(!tuttiRequestWait(pull, -1) && !strcmp(into, "ddDD"));
  int ended[2];
  CHECK(!tuttiRequestTestAll((tuttiRequest_t[]){link, pull}, 2, ended) && ended[0] && ended[1]);
  OK(tuttiRequestWait(link, 0));
  BAD(tuttiPullWith(own, &granted, &what, &options, NULL));
  options.after = NULL;
  layout.type[0] = 'x';
  OK(tuttiRegionRegisterCache(&floats, user, "floats", (void *[]){into}, 1, 4, tuttiPrivate, &layout));
  BAD(tuttiPullWith(floats, &granted, &what, &options, NULL));

  options = (tuttiTransferOptions_t){.dstHead = 1, .heads = 1};
  OK(tuttiRegionGrantNamed(cache, "push", tuttiWritable, (size_t[]){0}, 1, 0));
  OK(tuttiHandleNamed(&whole, &whole, "push"));
  OK(tuttiPushWith(&whole, own, &(tuttiTransfer_t){.count = 1, .dstBlocks = (size_t[]){0}, .srcBlocks = (size_t[]){0}}, &options, NULL));
  CHECK(!strcmp(first, "aaddccdd") && !strcmp(second, "AADDCCDD"));

  tuttiPeer_t peer;
  size_t count;
  CHECK(!tuttiAgentPeers(user, &peer, 1, &count) && count == 1 && !strcmp(peer.address, address) && !strcmp(peer.transport, "shm"));
  OK(tuttiAgentNotify(user, address, "hello", 5, NULL));
  await_event(owner, tuttiNotified);
  CHECK(event.noteSize == 5 && !memcmp(event.note, "hello", 5));
  OK(tuttiAgentRenew(user, &granted, NULL));
  OK(tuttiRegionRenewNamed(cache, "request", 1));
  await_event(owner, tuttiExpired);
  CHECK(event.noteSize == 7 && !memcmp(event.note, "request", 7) && !strcmp(event.region, "kv"));
  CHECK(tuttiRegionRenewNamed(cache, "request", 1) && tuttiGetLastReason() == tuttiRevoked);
  OK(tuttiRegionRevokeNamed(cache, "request"));
  OK(tuttiAgentClose(user));
  OK(tuttiAgentClose(owner));
}
