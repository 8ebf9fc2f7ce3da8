#include "harness.h"

static void *const any_stream = (void *)0xbad;  // host buffers ignore it

// Each of these runs a collective, or with a config its twin.
#define RUN(name, ...) OK(config ? name##Config(__VA_ARGS__, comm, any_stream, config) : name(__VA_ARGS__, comm, any_stream))

static void each_collective(ncclComm_t comm, const ncclCollConfig_t *config) {
  const int src[6] = {me, 10 + me, 20 + me, 30 + me, 40 + me, 50 + me};
  int dst[6];
  RUN(ncclAllReduce, src, dst, 2, ncclInt, ncclSum);
  SAME(dst, int, 3, 33);
  RUN(ncclReduce, src, me == 1 ? dst : NULL, 2, ncclInt, ncclMax, 1);
  if (me == 1) SAME(dst, int, 2, 12);
  RUN(ncclBroadcast, me == 2 ? src + 1 : NULL, dst, 2, ncclInt, 2);
  SAME(dst, int, 12, 22);
  RUN(ncclAllGather, src, dst, 2, ncclInt);
  SAME(dst, int, 0, 10, 1, 11, 2, 12);
  RUN(ncclReduceScatter, src, dst, 2, ncclInt, ncclMin);
  SAME(dst, int, 20 * me, 20 * me + 10);
  RUN(ncclAlltoAll, src, dst, 2, ncclInt);
  SAME(dst, int, 20 * me, 20 * me + 10, 20 * me + 1, 20 * me + 11, 20 * me + 2, 20 * me + 12);
  RUN(ncclGather, src + 4, me == 0 ? dst : NULL, 2, ncclInt, 0);
  if (me == 0) SAME(dst, int, 40, 50, 41, 51, 42, 52);
  RUN(ncclScatter, me == 1 ? src : NULL, dst, 2, ncclInt, 1);
  SAME(dst, int, 20 * me + 1, 20 * me + 11);
}

SCENARIO(collectives, 3) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.maxCTAs = 4;
  ncclComm_t comm = world(3);
  each_collective(comm, NULL);
  each_collective(comm, &config);
  config.launchCompletionEvent = any_stream;
  GIVES(ncclInvalidUsage, ncclAllGatherConfig(&me, &config, 1, ncclChar, comm, NULL, &config));
  config.magic++;
  BAD(ncclAllGatherConfig(&me, &config, 1, ncclChar, comm, NULL, &config));
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
  OK(ncclCommDestroy(comm));
}

SCENARIO(in_place, 3) {
  ncclComm_t comm = world(3);
  int data[3] = {me, me, me};
  OK(ncclAllGather(data + me, data, 1, ncclInt, comm, NULL));
  SAME(data, int, 0, 1, 2);
  OK(ncclReduceScatter(data, data + me, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(data[me] == 3 * me);
  OK(ncclGather(data + me, data, 1, ncclInt, 2, comm, NULL));
  OK(ncclBcast(data, 3, ncclInt, 2, comm, NULL));
  SAME(data, int, 0, 3, 6);
  data[me] += 100;
  OK(ncclScatter(data, data + me, 1, ncclInt, 0, comm, NULL));
  CHECK(data[me] == (me ? 3 * me : 100));
  OK(ncclCommDestroy(comm));
}

SCENARIO(types_and_reductions, 2) {
  // The bits of 2 and 4, and of their sum, product, greatest, least and mean.
  const struct { ncclDataType_t type; int size; uint64_t two, four, results[5]; } rows[] = {
      {ncclInt8, 1, 2, 0xfc, {0xfe, 0xf8, 2, 0xfc, 0xff}}, {ncclUint8, 1, 2, 0xfc, {0xfe, 0xf8, 0xfc, 2, 0x7f}},
      {tuttiInt16, 2, 2, 0xfffc, {0xfffe, 0xfff8, 2, 0xfffc, 0xffff}}, {tuttiUint16, 2, 2, 0xfffc, {0xfffe, 0xfff8, 0xfffc, 2, 0x7fff}},
      {ncclInt32, 4, 2, -4, {-2, -8, 2, -4, -1}}, {ncclUint32, 4, 2, -4, {-2, -8, -4, 2, INT32_MAX}},
      {ncclInt64, 8, 2, -4, {-2, -8, 2, -4, -1}}, {ncclUint64, 8, 2, -4, {-2, -8, -4, 2, INT64_MAX}},
      {ncclFloat8e4m3, 1, 0x40, 0x48, {0x4c, 0x50, 0x48, 0x40, 0x44}}, {ncclFloat8e5m2, 1, 0x40, 0x44, {0x46, 0x48, 0x44, 0x40, 0x42}},
      {ncclHalf, 2, 0x4000, 0x4400, {0x4600, 0x4800, 0x4400, 0x4000, 0x4200}}, {ncclBfloat16, 2, 0x4000, 0x4080, {0x40c0, 0x4100, 0x4080, 0x4000, 0x4040}},
      {ncclFloat, 4, 0x40000000, 0x40800000, {0x40c00000, 0x41000000, 0x40800000, 0x40000000, 0x40400000}},
      {ncclDouble, 8, 0x4000ull << 48, 0x4010ull << 48, {0x4018ull << 48, 0x4020ull << 48, 0x4010ull << 48, 0x4000ull << 48, 0x4008ull << 48}},
  };
  const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};
  ncclComm_t comm = world(2);
  for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
    for (int op = 0; op < 5; op++) {
      uint64_t got = 0;
      OK(ncclAllReduce(me ? &rows[i].four : &rows[i].two, &got, 1, rows[i].type, ops[op], comm, NULL));
      CHECK(memcmp(&got, &rows[i].results[op], rows[i].size) == 0 && (rows[i].size == 8 || got >> 8 * rows[i].size == 0));
    }
  }
  int own = me ? 12 : 10, bits[3];
  for (int i = 0; i < 3; i++) OK(ncclAllReduce(&own, bits + i, 1, ncclInt, (ncclRedOp_t[]){tuttiAnd, tuttiOr, tuttiXor}[i], comm, NULL));
  SAME(bits, int, 8, 14, 6);
  BAD(ncclAllReduce(&own, bits, 1, ncclFloat, tuttiXor, comm, NULL));
  OK(ncclCommDestroy(comm));
}

SCENARIO(premultiplied_sums, 2) {
  ncclComm_t comm = world(2);
  ncclRedOp_t at_once, later;
  float scalar = (float)(me + 1), one = 1, sum;
  OK(ncclRedOpCreatePreMulSum(&at_once, &scalar, ncclFloat, ncclScalarHostImmediate, comm));
  OK(ncclRedOpCreatePreMulSum(&later, &scalar, ncclFloat, ncclScalarDevice, comm));
  scalar *= 10;
  OK(ncclAllReduce(&one, &sum, 1, ncclFloat, later, comm, NULL));
  CHECK(sum == 30);
  BAD(ncclAllReduce(&one, &sum, 1, ncclInt, later, comm, NULL));
  OK(ncclGroupStart());
  OK(ncclAllReduce(&one, &sum, 1, ncclFloat, at_once, comm, NULL));
  OK(ncclRedOpDestroy(at_once, comm));
  OK(ncclGroupEnd());
  CHECK(sum == 3);
  BAD(ncclAllReduce(&one, &sum, 1, ncclFloat, at_once, comm, NULL));
  BAD(ncclRedOpDestroy(at_once, comm));
  BAD(ncclRedOpDestroy(ncclSum, comm));
  OK(ncclCommDestroy(comm));
}

SCENARIO(blocks_of_unequal_size, 3) {
  ncclComm_t comm = world(3);
  const size_t counts[] = {1, 0, 2}, offsets[] = {3, 0, 0};
  const int src[] = {10 * me, 10 * me + 1, 10 * me + 2, 10 * me + 3};
  int dst[6] = {-1, -1, -1, -1};
  OK(tuttiAllGatherV(src, dst, counts, offsets, ncclInt, comm, NULL));
  SAME(dst, int, 20, 21, -1, 0);
  OK(tuttiGatherV(src + 1, counts[me], dst, me ? NULL : counts, NULL, ncclInt, 0, comm, NULL));
  if (me == 0) SAME(dst, int, 1, 21, 22);
  OK(tuttiReduceScatterV(src, dst, counts, NULL, ncclInt, ncclSum, comm, NULL));
  CHECK(dst[0] == (int[]){30, 20, 33}[me]);
  OK(tuttiScatterV(src, counts, offsets, dst, counts[me], ncclInt, 1, comm, NULL));
  CHECK(dst[0] == (int[]){13, 20, 10}[me]);
  OK(tuttiAllToAllV(src, counts, NULL, dst, (size_t[]){counts[me], counts[me], counts[me]}, NULL, ncclInt, comm, NULL));
  if (me == 0) SAME(dst, int, 0, 10, 20);
  if (me == 2) SAME(dst, int, 1, 2, 11, 12, 21, 22);
  BAD(tuttiAllGatherV(src, dst, NULL, NULL, ncclInt, comm, NULL));
  BAD(tuttiAllGatherV(src, dst, (size_t[]){1, -1, 1}, NULL, ncclInt, comm, NULL));
  OK(tuttiBarrier(comm));
  OK(ncclCommDestroy(comm));
}

SCENARIO(messages, 2) {
  ncclComm_t comm = world(2);
  int first = 1, second = 2;
  if (me == 0) {
    OK(ncclSend(&second, 1, ncclInt, 1, comm, NULL));
    OK(ncclGroupStart());
    OK(tuttiSend(&first, 1, ncclInt, 1, 7, comm, NULL));
    OK(tuttiSend(&second, 1, ncclInt, 1, 8, comm, NULL));
    OK(ncclGroupEnd());
  } else {
    OK(ncclRecv(&first, 1, ncclInt, 0, comm, NULL));
    CHECK(first == 2);
    first = second = 0;
    OK(tuttiRecv(&second, 1, ncclInt, 0, 8, comm, NULL));
    OK(tuttiRecv(&first, 1, ncclInt, 0, 7, comm, NULL));
    CHECK(first == 1 && second == 2);
  }
  OK(ncclCommDestroy(comm));
}

// is_shareable reports whether a mapping of one of tutti's memfds starts at an address.
static bool is_shareable(const void *address) {
  FILE *maps = fopen("/proc/self/maps", "r");
  CHECK(maps != NULL);
  bool found = false;
  for (char line[512]; fgets(line, sizeof line, maps);) found |= strtoull(line, NULL, 16) == (uintptr_t)address && strstr(line, "memfd:tutti");
  fclose(maps);
  return found;
}

SCENARIO(memory, 2) {
  enum { COUNT = 1 << 20 };
  ncclComm_t comm = world(2);
  void *buffer, *handle;
  OK(ncclMemAlloc(&buffer, COUNT));
  CHECK(is_shareable(buffer));
  OK(ncclCommRegister(comm, buffer, COUNT, &handle));
  OK(ncclBcast(buffer, COUNT, ncclChar, 0, comm, NULL));
  OK(ncclCommDeregister(comm, handle));
  BAD(ncclCommDeregister(comm, handle));
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(buffer));
  CHECK(!is_shareable(buffer));
  BAD(ncclMemFree(buffer));
  OK(ncclMemFree(NULL));
  CHECK(ncclMemAlloc(&buffer, -1) != ncclSuccess && buffer == NULL);
}

SCENARIO(mismatch, 2) {
  ncclComm_t comm = world(2);
  int data[2] = {0};
  GIVES(ncclInvalidUsage, ncclAllReduce(data, data, 1 + me, ncclInt, ncclSum, comm, NULL));
  SAYS("AllReduce(2 int32, Sum)");
  GIVES(ncclInvalidUsage, settled(comm));
  OK(ncclCommAbort(comm));
}
