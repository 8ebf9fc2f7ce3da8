#include "harness.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

// Ranks that differ on TLS refuse each other. The variables are set after the first call, by when Go has copied the environment.
SCENARIO(byte_order_marks, 2) {
  OK(ncclGetUniqueId(&(ncclUniqueId){{0}}));
  setenv(me ? BYTE_ORDER_MARK "TUTTI_TLS" : "TUTTI_TLS", me ? "on\r" : "on", 1);
  ncclComm_t comm = world(2);
  WORKS(comm, 2, me);
  OK(ncclCommDestroy(comm));

  setenv("TUTTI_TLS", "off", 1), setenv(BYTE_ORDER_MARK "TUTTI_TLS", "on", 1);
  BAD(ncclGetUniqueId(&(ncclUniqueId){{0}}));
  SAYS("byte-order mark");
}
