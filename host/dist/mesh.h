// How the ranks share one model. With one rank, every group has size 1 and its collectives do nothing.
//
// `tp` neighbouring ranks are a replica: they split attention, the dense MLPs and the vocabulary, and have
// sequences of their own. `ep * etp` neighbouring ranks are an expert-parallel group, with one copy of the
// experts. The larger of the two holds a whole number of the smaller: either several replicas send their rows
// to one group, or several groups divide one replica's rows.
#pragma once

#include "host/dist/communicator.h"

enum { NODE_GPUS = 8 }; // as layouts assume

typedef struct {
    int ranks, tp, ep, etp;
    int kv;         // a replica's ranks that divide the cache's tokens: 1, tp, or 0 to choose for each load
    int key_copies; // neighbouring ranks that hold one key head, where tp exceeds those; or else 0
} Parallel;

// One of `count` equal parts.
typedef struct {
    int index, count;
} Share;

typedef enum {
    GROUP_TENSOR,          // a replica's ranks
    GROUP_EXPERT_PARALLEL, // one rank of each replica in this expert-parallel group
    GROUP_ALL,             // the last five hold equal copies of: an unsplit matrix,
    GROUP_DATA,            // a tensor-parallel slice,
    GROUP_EXPERT_HOLDERS,  // an expert's unsplit factor,
    GROUP_EXPERT_DATA,     // a slice of an expert,
    GROUP_KEY_HOLDERS,     // and a key head, where there are key_copies
    GROUP_KINDS
} GroupKind;

typedef struct {
    Share place;
    int color;
    Communicator *communicator; // NULL in a group of one, and in a stand-in
} MeshGroup;

typedef struct {
    Parallel sizes;
    MeshGroup groups[GROUP_KINDS];
    Share experts, expert_slice;
    Share expert_rows; // this expert-parallel group's share of its replicas' rows
    Share rows;        // of its replica's, between blocks
    Share sequences;   // this replica's
} Mesh;

bool parallel_check(Parallel sizes, Error *error);

Mesh mesh_place(Parallel sizes, int rank);

// One rank's share of the work, with no other rank. It has the first rank's weights, and the last rank's
// rows, which have the most keys. Its numbers mean nothing.
Mesh mesh_stand_in(Parallel sizes);

// How many communicators a rank opens: groups with the same members share one.
int mesh_communicators(Parallel sizes);

bool mesh_connect(Mesh *mesh, Backend *backend, Error *error); // every rank calls it
void mesh_disconnect(Mesh *mesh);

// Where a share of `total` items starts.
static inline int share_start(Share share, int total) {
    return (int)((int64_t)total * share.index / share.count);
}

static inline int share_size(Share share, int total) {
    return share_start((Share){share.index + 1, share.count}, total) - share_start(share, total);
}
