// These scenarios call the host functions of the device API as NVIDIA's headers declare them.

#pragma once

#include "../harness.h"

#include <nccl_device/host.h>
#include <nccl_device/impl/core__funcs.h>

// ZERO checks that every byte of an object is zero.
#define ZERO(object) CHECK(all_bytes_are(0, &(object), sizeof(object)))
// SOIL fills an object with ones, so that it shows what a call writes.
#define SOIL(object) memset(&(object), 0xff, sizeof(object))

static inline bool all_bytes_are(unsigned char value, const void *start, size_t size) {
  const unsigned char *bytes = start;
  for (size_t i = 0; i < size; i++) {
    if (bytes[i] != value) return false;
  }
  return true;
}
