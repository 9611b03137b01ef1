#include "host/sample/states.h"

void states_open(Sequence *sequence, PagePool *states, PagePool *pages) {
    if (!states->count) return;
    int kept = sequence->published;
    while (kept && page_find(states, sequence_prefix(sequence, pages, kept)) < 0) kept--;
    sequence_rewind(sequence, pages, kept);
    sequence->states = (States){.present = kept ? page_find(states, sequence->prefix) : -1};
    if (kept) pages_share(states, &sequence->states.present, 1);
}

// The prompt's last row must run again to give logits, so it comes after.
static int fork_position(const Sequence *sequence) {
    return (sequence->prompt->length - 1) / PAGE_ROWS * PAGE_ROWS;
}

int states_limit_rows(const Sequence *sequence, const PagePool *states, int rows) {
    int to_fork = fork_position(sequence) - sequence->cached;
    return states->count && to_fork > 0 ? MIN(rows, to_fork) : rows;
}

static bool is_at_page_end(const Sequence *sequence) {
    return sequence->states.present >= 0 && sequence->cached == sequence->published * PAGE_ROWS;
}

// Past its prompt, a snapshot replaces the sequence's last, and so evicts no other's.
static void leave_snapshot(Sequence *sequence, PagePool *states) {
    States *own = &sequence->states;
    if (states->pages[own->present].published) return;
    if (own->has_snapshot) page_withdraw(states, own->snapshot);
    page_publish(states, own->present, sequence->prefix);
    own->has_snapshot = sequence->cached > fork_position(sequence);
    own->snapshot = sequence->prefix;
}

void states_advance(Sequence *sequence, PagePool *states, int rows, int *spare) {
    if (!states->count) return;
    States *own = &sequence->states;
    if (is_at_page_end(sequence) && states->free_count &&
        (*spare > 0 || sequence->cached == fork_position(sequence)))
        leave_snapshot(sequence, states);
    const Page *present = own->present < 0 ? NULL : &states->pages[own->present];
    bool is_in_place = present && present->owners == 1 && !present->published;
    own->written[0] = is_in_place ? own->present : page_take(states);
    if (is_in_place) pages_share(states, own->written, 1);

    sequence->draft_count = MIN(sequence->draft_count, MIN(MAX(*spare, 0), states->free_count));
    *spare -= sequence->draft_count;
    for (int i = 1; i <= sequence->draft_count; i++) own->written[i] = page_take(states);
    own->written_count = 1 + sequence->draft_count;
    own->written_at = sequence->cached + rows;
}

// The state that a step reads is held until now, so that no other sequence writes it in the same step.
void states_settle(Sequence *sequence, PagePool *states) {
    States *own = &sequence->states;
    if (!own->written_count) return;
    int32_t next = own->written[sequence->cached - own->written_at];
    pages_share(states, &next, 1);
    pages_return(states, own->written, own->written_count);
    pages_return(states, &own->present, own->present >= 0);
    own->present = next;
    own->written_count = 0;
}

void states_close(Sequence *sequence, PagePool *states) {
    if (!states->count) return;
    states_settle(sequence, states);
    if (is_at_page_end(sequence)) leave_snapshot(sequence, states);
    pages_return(states, &sequence->states.present, sequence->states.present >= 0);
}
