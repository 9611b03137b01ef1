// A sequence's recurrent state, which a second PagePool holds, one to a page. It touches no device.
//
// A state can't be wound back, so a sequence leaves snapshots where its pages of keys end: at its prompt's
// last full page, for its siblings, and at its own latest, for a later turn or for itself after pre-emption.
// A snapshot is only a state that is published and no longer written, so it costs no copy.
//
// A model without recurrent blocks has an empty pool, and then these do nothing.
#pragma once

#include "host/sample/sequence.h"

// Follows sequence_open, and takes the sequence back to its latest snapshot, or to its start.
void states_open(Sequence *sequence, PagePool *states, PagePool *pages);

// How many of these rows can run before the sequence has to stop for its prompt's snapshot.
int states_limit_rows(const Sequence *sequence, const PagePool *states, int rows);

// Takes the states that its next rows will write, and one for each draft; it drops the drafts that there are
// none for. One must be free if it has just opened. `spare` counts those that nothing needs.
void states_advance(Sequence *sequence, PagePool *states, int rows, int *spare);

// After a step, keeps the state that follows the last accepted draft, and returns the others.
void states_settle(Sequence *sequence, PagePool *states);

// Comes between sequence_publish and sequence_close.
void states_close(Sequence *sequence, PagePool *states);
