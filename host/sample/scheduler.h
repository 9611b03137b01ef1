// Continuous batching: decides which rows each step of sampling runs. It touches no device.
//
// A prompt is prefilled once, in chunks, and its last row gives the first token of all its requests. A
// request then waits for a place and for the pages of its longest outcome, so it is never pre-empted. It
// shares the prompt's full pages, and copies the last one if that is partly filled. Full pages are published,
// so a later prompt skips whatever prefix the pool still holds: an episode's earlier turns, or a system
// prompt.
//
// Prompts come and go between steps. Each belongs to a variant of the model, that is, an adapter. A step runs
// one variant, and no page serves two.
#pragma once

#include "host/model/rows.h"
#include "host/sample/pages.h"

enum { STEADY_ROWS = 8, STEADY_KEYS = 256 }; // what a padded step's sizes are multiples of

typedef struct Prompt Prompt;

typedef struct {
    ARRAY(int32_t) tokens; // the completion
    bool stopped;
    Prompt *prompt;

    int32_t *pages;
    int cached; // how many of the tokens have their keys in those
} Request;

struct Prompt {
    const int32_t *tokens;
    int length;
    int max_tokens; // of a completion; at least 1
    uint64_t variant;
    void *owner; // the caller's
    ARRAY(Request *) requests;

    int overtaken; // times, in the queue
    int waiting;   // requests that still need its pages
    int prefilled;
    Prefix prefix; // of the variant, and the full pages among those
    int32_t *pages;
};

typedef struct {
    int prefill_rows; // in a step
    int running;      // requests that decode at once
    bool steady;      // pad decoding steps, so that their shape seldom changes
} StepLimits;

typedef struct {
    Rows rows;
    ARRAY(int32_t) cache_rows;
    ARRAY(int32_t) copy_from, copy_to; // cache rows to copy before the pass
    // A token is drawn for each of these requests, from the row beside it. Padding adds rows to the list.
    ARRAY(Request *) drawing;
    ARRAY(int32_t) draw_rows;
} Step;

static inline bool request_is_finished(const Request *request) {
    return request->stopped || (int)request->tokens.count == request->prompt->max_tokens;
}

// Empty when zeroed. Set the limits and the pool only while it is empty.
typedef struct {
    StepLimits limits;
    PagePool *pool;
    ARRAY(Prompt *) queue; // not yet prefilled; only the first may hold pages
    ARRAY(Request *) waiting, running;
    size_t next_waiting;
    Step step;
} Scheduler;

// Enough pages to run one request at a time, and to run `running` at once.
int scheduler_least_pages(Prompt *const *prompts, size_t count);
int scheduler_most_pages(Prompt *const *prompts, size_t count, int running);

// The pool's size must be at least the prompt's scheduler_least_pages. A request that has tokens already goes
// on after them.
void scheduler_add(Scheduler *scheduler, Prompt *prompt);

// Lets go of the requests that are finished, and of prompts that have no others, so that they can be freed.
// To abort a request, set `stopped` first.
void scheduler_sweep(Scheduler *scheduler);

// Lets go of everything, which leaves all pages free.
void scheduler_clear(Scheduler *scheduler);
void scheduler_free(Scheduler *scheduler);

// Fills in the variant's next step, or returns false if it has none now. While a request is unfinished, some
// variant has one. Before any other call, append each drawn token to its request, and set `stopped` where it
// ends one.
bool scheduler_next(Scheduler *scheduler, uint64_t variant);

// Adds rows of no request until the step has `rows`. Their keys go to one more page, after the pool's.
void scheduler_pad(Scheduler *scheduler, int rows);
