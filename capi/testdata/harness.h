// What scenarios need if they run only against tutti, on host memory.

#pragma once

#include "scenario.h"

#include <tutti.h>

// works checks a communicator's size and rank, and a sum on it.
#define WORKS(comm, size, rank) CHECK(works(comm, size, rank))
bool works(ncclComm_t comm, int size, int rank);
// shared_id returns the ID that one process makes: for growing its parent, or without one a new one.
ncclUniqueId shared_id(const char *name, int maker, ncclComm_t parent);
