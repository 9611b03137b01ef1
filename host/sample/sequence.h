// A prompt, its samples, and the pages of the KV cache that a sample holds. It touches no device.
#pragma once

#include "host/sample/history.h"
#include "host/sample/tally.h"

enum { MOST_DRAFTS = 7, MOST_MTP_DRAFTS = 5 }; // of a sequence, in one step

typedef enum { DRAFTER_SIBLINGS, DRAFTER_MTP, DRAFTERS } Drafter;

typedef struct Prompt Prompt;
typedef struct Request Request;

// A sequence's places in the pool of recurrent states, which states.h looks after.
typedef struct {
    int32_t present;                  // before the latest step's rows, until that is settled; -1 at the start
    int32_t written[1 + MOST_DRAFTS]; // after those rows, and after each draft
    int written_count, written_at;    // the first follows that many positions
    bool has_snapshot;
    Prefix snapshot; // its latest past the prompt
} States;

// A sequence's pages of a sliding window, which window.h looks after.
typedef struct {
    PageList pages;
    int first;  // the index of the first of them, among all the sequence's
    int branch; // how many pages of its other keys were there when it opened
} WindowPages;

// A position counts through the prompt and on into the completion.
typedef struct {
    Prompt *prompt;
    History *history;      // of its episode, or NULL
    ARRAY(int32_t) tokens; // the completion, as far as the host has read it
    int pending;           // further tokens that queued steps are drawing
    int32_t slot;          // of the last of those, among the scores on the device
    int32_t last_draw;     // its place among the sampler's draws, if it is of this slice
    bool stopped;

    // Guesses at the tokens after the last, which the next step checks. The MTP layer's are made in that
    // step.
    Drafter drafter;
    int32_t drafts[MOST_DRAFTS];
    int draft_count;
    int32_t draft_slot; // of the first of the MTP layer's
    int64_t state_step; // which left the state that they start from, or 0
    int32_t state_row;  // among that step's draws
    Tally mtp;          // of its drafts from that layer
    int learned;        // of its tokens, by the table of n-grams
    int latest_tokens;  // that the last step to be read gave it
    int accepted;       // drafts, so far

    // While it runs:
    int home;
    PageList pages;
    int cached;    // positions whose keys are in those, once the queued steps have run
    int published; // pages
    Prefix prefix; // of those
    States states;
    WindowPages window;
} Sequence;

struct Prompt {
    const int32_t *tokens;
    int length;
    int max_tokens;   // of a completion; at least 1
    uint64_t variant; // of the model, that is, the adapter
    uint64_t hash;    // of its tokens
    Request *request;
    bool with_mtp; // its pages hold the MTP layer's keys too
    int learned;   // positions, by the table of n-grams
    ARRAY(Sequence *) sequences;

    // The scheduler's:
    ARRAY(Sequence *) running, waiting; // the last of `waiting` is the next to run
    int64_t ticket;                     // its place in the queue
    bool is_blocked;                    // for lack of pages or of a place, with no sequence running
};

static inline int sequence_known(const Sequence *sequence) {
    return sequence->prompt->length + (int)sequence->tokens.count;
}

static inline int sequence_length(const Sequence *sequence) {
    return sequence_known(sequence) + sequence->pending;
}

// The tokens that it may still draw.
static inline int sequence_left(const Sequence *sequence) {
    const Prompt *prompt = sequence->prompt;
    return sequence->stopped ? 0 : prompt->max_tokens - (sequence_length(sequence) - prompt->length);
}

// Whether it runs, has only its last token's row to run, and has tokens left beyond the next.
static inline bool sequence_can_draft(const Sequence *sequence) {
    return sequence->tokens.count && sequence->cached == sequence_length(sequence) - 1 &&
           sequence_left(sequence) > 1;
}

// `position` is below sequence_known.
static inline int32_t sequence_token(const Sequence *sequence, int position) {
    const Prompt *prompt = sequence->prompt;
    return position < prompt->length ? prompt->tokens[position]
                                     : sequence->tokens.items[position - prompt->length];
}

static inline int32_t sequence_cache_row(const Sequence *sequence, int position) {
    return sequence->pages.items[position / PAGE_ROWS] * PAGE_ROWS + position % PAGE_ROWS;
}

// The prefix that its first `pages` end. It must have published them.
Prefix sequence_prefix(const Sequence *sequence, const PagePool *pool, int pages);

// Takes the full pages that are there already: its history's, the prompt's from `sibling` unless that is
// NULL, and then any that are published. The last position is never among them, since its row must run to
// give logits.
void sequence_open(Sequence *sequence, PagePool *pool, const Sequence *sibling);

// Follows sequence_open, and gives up all but its first `pages`.
void sequence_rewind(Sequence *sequence, PagePool *pool, int pages);

// Takes the pages for that many positions. Enough must be free.
void sequence_grow(Sequence *sequence, PagePool *pool, int positions);

// Lets other sequences find the pages that have filled up.
void sequence_publish(Sequence *sequence, PagePool *pool);

// Publishes its pages, and returns them. Its history takes over the prompt's, unless it holds others.
void sequence_close(Sequence *sequence, PagePool *pool);
