// Collectives over device memory: NCCL between GPUs, and MPI between CPU ranks. They run in order with the
// back end's operations. A failure or a stall ends the job.
#pragma once

#include "host/base/error.h"
#include "kernels/backend.h"

typedef struct Communicator Communicator;

// What this rank has sent to the others, if each byte takes the shortest way.
typedef struct {
    int64_t collectives, bytes;
} Sent;

// Joins the ranks that give the same `color`, in rank order. Every rank of the job calls it.
Communicator *communicator_open(Backend *backend, int color, Error *error);
void communicator_close(Communicator *communicator); // waits for no other rank; NULL is allowed

Sent communicator_sent(const Communicator *communicator); // NULL is allowed; a graph's replays don't count

// NCCL allocates gigabytes of buffers at the first all-to-all. This runs one now, before the workspace has
// taken that memory. Every rank of the job calls it.
bool communicator_connect_pairs(Communicator *communicator, Error *error);

// `count` is each rank's share, in values of `type`, which is F32 or BF16.
void communicator_all_reduce(Communicator *communicator, void *values, size_t count, DType type);
void communicator_all_gather(Communicator *communicator, void *out, const void *in, size_t count, DType type);
void communicator_reduce_scatter(Communicator *communicator, void *out, const void *in, size_t count,
                                 DType type);
// Part i of `out` is this rank's part of rank i's `in`. The two don't overlap.
void communicator_all_to_all(Communicator *communicator, void *out, const void *in, size_t count, DType type);
