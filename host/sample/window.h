// The keys of layers with a sliding window, which a PagePool of their own holds. It touches no device.
//
// A sequence holds only the pages that its next rows can see, and returns the others. So it can start only at
// a page's end whose window is still published. It publishes the windows where others are likely to start: at
// the end of its prompt, where it left the prefix of an earlier sequence, and where it closes.
//
// Each running sequence is sure of window_share pages, and a prefill borrows the rest for one step.
// A model without such layers has an empty pool, and then these do nothing.
#pragma once

#include "host/sample/sequence.h"

// Empty when zeroed.
typedef struct {
    int size; // of the window, in positions
    PagePool pool;
    int spare; // in the step being built: pages beyond the running sequences' shares
} Window;

// Follows sequence_open, and takes the sequence back to the latest place whose window is there.
void window_open(Sequence *sequence, Window *window, PagePool *pages);

// Before a step, returns the pages that its rows can no longer see.
void window_slide(Sequence *sequence, Window *window);

// How many of these rows there are pages for. It is never fewer than a page's.
int window_limit_rows(const Sequence *sequence, const Window *window, int rows);

// Takes the pages for the rows that it has been given from `first` on, and for its drafts. It follows
// sequence_publish.
void window_advance(Sequence *sequence, Window *window, const PagePool *pages, int first);

// Comes between sequence_publish and sequence_close.
void window_close(Sequence *sequence, Window *window, const PagePool *pages);

// The page of a position that it holds, and then those of the later ones.
static inline const int32_t *window_pages_from(const Sequence *sequence, int position) {
    return sequence->window.pages.items + (position / PAGE_ROWS - sequence->window.first);
}

static inline int32_t window_cache_row(const Sequence *sequence, int position) {
    return *window_pages_from(sequence, position) * PAGE_ROWS + position % PAGE_ROWS;
}
