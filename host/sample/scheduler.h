// Continuous batching: decides which rows each step of sampling runs. It touches no device.
//
// A prompt's first sequence prefills it, in chunks, and its last row gives the first token of them all. The
// others then fork: they share the prompt's full pages, and copy the last one if that is partly filled. Full
// pages are published, so a sequence skips whatever prefix the pool still holds, such as a system prompt. An
// episode's History holds on to its earlier turns' pages, and gives them up as soon as any sequence lacks
// one.
//
// A recurrent model's sequences can only start from a snapshot of its state; see states.h. Likewise with a
// sliding window; see window.h.
//
// A sequence takes pages as it grows. When they run out, the latest in the queue is pre-empted, and later
// computes again whatever keys it has lost.
//
// The cache has one part, or home, for each set of ranks that keeps keys of its own. Prompts come and go
// between steps. A step runs one variant of the model, and no page serves two.
#pragma once

#include "host/sample/window.h"

// What one home may put in a step.
typedef struct {
    int prefill_rows;
    int running; // sequences; their drafts may be as many again
} StepLimits;

// Consecutive positions of one sequence. Its drafts' rows follow them.
typedef struct {
    Sequence *sequence;
    int first, count, drafts;
    int settled; // leading positions that no chunk of this step stores
} Chunk;

static inline int chunk_rows(const Chunk *chunk) {
    return chunk->count + chunk->drafts;
}

// The sequence draws its next token from the chunk's last row, and one more from each draft's row.
typedef struct {
    Sequence *sequence;
    int chunk;
} Pick;

typedef struct {
    int home;
    int32_t from, to; // rows of the cache
} Copy;

// A prompt's chunks are adjacent, and so are a chunk's picks. The copies come before the pass, and all are
// read before any is written.
typedef struct {
    ARRAY(Chunk) chunks;
    ARRAY(Pick) picks;
    ARRAY(Copy) copies;
} Step;

typedef struct {
    PagePool pool, states;
    Window window;
    int running;
    // Of the step being built:
    int prefill_room, draft_room, picks;
    int headroom;     // pages that the running sequences will soon take
    int64_t load;     // their positions, and those of the siblings that will join them
    int spare_states; // free, beyond one for each running sequence
} Home;

// Empty when zeroed.
typedef struct {
    StepLimits limits;
    bool is_shared; // among several requests, of which short ones then pass long prefills and large groups
    Home *homes;
    int home_count;

    ARRAY(History *) histories; // by the caller's number; NULL where there is none

    ARRAY(Prompt *) prompts; // by ticket
    int64_t ticket;          // the highest that has started
    int paused;              // steps since a long prefill had one
    int too_long;            // the length of a sequence that no home can hold, or 0
    int64_t preemptions;     // so far
    Step step;
} Scheduler;

// Lets go of every prompt, and starts again with an empty cache of that size in each home.
void scheduler_reset(Scheduler *scheduler, int homes, CacheSize size);
void scheduler_free(Scheduler *scheduler);

History *scheduler_history(Scheduler *scheduler, int number); // a new one is empty
void scheduler_forget(Scheduler *scheduler, int number);      // that history, which no sequence may have
void scheduler_forget_all(Scheduler *scheduler);

// Adds a request's prompts, which take turns with those of the other requests. A sequence that has tokens
// already goes on after them.
void scheduler_add(Scheduler *scheduler, Prompt *prompts, int count);

// Lets go of the sequences that have no token left to draw, and of prompts that have no others, so that they
// can be freed. To abort a sequence, set `stopped` first.
void scheduler_drop_finished(Scheduler *scheduler);

// Fills in the variant's next step, or returns false if it has none now. While a sequence has tokens left,
// some variant has one, unless `too_long` is set. Each pick adds one to its sequence's `pending`. At most one
// earlier step may be unread, and that one has no drafts.
bool scheduler_next(Scheduler *scheduler, uint64_t variant);
