// Continuous batching: decides which rows each step of sampling runs. It touches no device.
//
// A prompt is prefilled once, in chunks, and its last row gives the first token of all its requests. A
// request then waits for a place and for the pages of its longest outcome, so it is never pre-empted. It
// shares the prompt's full pages, and copies the last one if that is partly filled. Full pages are published,
// so a later prompt skips whatever prefix the pool still holds: an episode's earlier turns, or a system
// prompt.
#pragma once

#include "host/model/rows.h"
#include "host/sample/pages.h"

enum { STEADY_ROWS = 8, STEADY_KEYS = 256 }; // what a padded step's sizes are multiples of

typedef struct Prompt Prompt;

typedef struct {
    ARRAY(int32_t) tokens; // the completion
    ARRAY(float) logp;
    bool stopped;

    Prompt *prompt;
    int32_t *pages;
} Request;

struct Prompt {
    const int32_t *tokens;
    int length;
    int max_tokens; // of a completion; at least 1
    ARRAY(Request *) requests;

    int waiting; // requests that still need its pages
    int prefilled;
    Prefix prefix; // of the full pages among those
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

typedef struct {
    StepLimits limits;
    PagePool *pool;
    Prompt *prompts;
    int prompt_count, next_prompt;
    int spare_pages; // kept free when admitting a prompt, so that some request can always run
    ARRAY(Request *) waiting, running;
    size_t next_waiting;
    Step step;
} Scheduler;

// Enough pages to run one request at a time, and to run `running` at once.
int scheduler_least_pages(const Prompt *prompts, int count);
int scheduler_most_pages(const Prompt *prompts, int count, int running);

// The pool must have scheduler_least_pages, all free, and does again once every request is done.
Scheduler scheduler_create(Prompt *prompts, int count, PagePool *pool, StepLimits limits);
void scheduler_free(Scheduler *scheduler);

// Fills in the next step, or returns false when all are done. Before calling again, append each drawn token
// to its request, and set `stopped` where it ends one.
bool scheduler_next(Scheduler *scheduler);

// Adds rows of no request until the step has `rows`. Their keys go to one more page, after the pool's.
void scheduler_pad(Scheduler *scheduler, int rows);
