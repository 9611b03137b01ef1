// Checks the collectives on values whose results are known.
#pragma once

#include "host/dist/collectives.h"
#include "host/dist/communicator.h"

// Among the ranks that give the same `color`. Every rank calls it, and gets the first failure of any.
bool check_collectives(Backend *backend, int color, Error *error);

extern const char *const COLLECTIVE_NAMES[]; // by CollectiveKind, and then NULL

// The slowest rank's time for one collective among all ranks, of a bf16 tensor of `bytes` in all.
bool time_collective(double *seconds, Backend *backend, CollectiveKind kind, size_t bytes, Error *error);
