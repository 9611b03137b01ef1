// Makes several processes one job. Rank 0 has three links to each other rank: for calls and exchanges, for
// background work (both world.c), and for the watchdog (watch.c). The job ends when rank 0 exits.
#pragma once

#include "host/dist/link.h"

enum { MAX_RANKS = 4096, JOIN_SECONDS = 120 };

typedef struct {
    int links[CHANNEL_COUNT];
    Caller caller;
} Peer;

typedef struct {
    int size, rank;
    int local_size, local_rank; // on this node
    double timeout;             // the seconds that a rank waits for the others
    int launcher;               // the process of mpirun or Slurm that started this one, or 0
    Peer *peers;                // by rank; the other ranks have only rank 0
} Job;

extern Job job; // only job.c writes it

static inline bool job_spans_nodes(void) {
    return job.local_size < job.size;
}

// Joins the job that this process was started as a part of, if any: by qhost, mpirun or srun.
bool job_join(Error *error);

// Makes this process rank 0 of `size` on this node. `device` is "cpu", "cuda", or NULL for the best.
bool job_launch(int size, const char *device, Error *error);
