// The job's ranks, and small exchanges between their host memories. With one rank these cost nothing.
// Every rank must make the same calls in the same order. If a rank dies or stalls, the job ends.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "host/base/error.h"

int world_size(void);
int world_rank(void);
int world_local_rank(void); // among this node's ranks
int world_local_size(void);

// Every rank's bytes, in rank order, to be freed. `sizes`, [world_size], gets their sizes unless it is NULL.
void *world_gather(const void *bytes, size_t size, size_t *sizes);

void *world_gather_on_first(const void *bytes, size_t size); // the same, but the other ranks get NULL

// For one background thread at a time, whatever the main threads are doing. Rank 0 gets every rank's bytes in
// `all`, and the others don't wait. False if a rank is gone.
bool world_gather_in_background(void *all, const void *own, size_t size);

void world_broadcast(void *bytes, size_t size);      // from rank 0, in place
void world_pass(int rank, void *bytes, size_t size); // likewise, to that rank alone

int64_t world_max(int64_t value);

// Whether every rank is `ok`. If not, `error` becomes that of the first that isn't, on all of them.
bool world_agree(bool ok, Error *error);

// Remote calls: rank 0 sends a message, every rank acts on it, and all end it with world_end_call, which
// works like world_agree.
void world_send_call(const void *message, size_t size);
void *world_receive_call(size_t *size); // to be freed; NULL when the job is over
bool world_end_call(bool ok, Error *error);
