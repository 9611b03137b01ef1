// Chooses each step's drafts. A step draws from every drafted row as plain decoding would, and keeps the
// draws up to the first that differs from its draft, so drafts change the speed and never the samples.
//
// Under "auto", a draft is made if its measured chance is worth its measured cost, within the limits of
// draft_costs.h. Until drafts from siblings promise to pay, the table follows only the first few sequences,
// as scouts.
#pragma once

#include "host/sample/draft_costs.h"
#include "host/sample/ngrams.h"
#include "host/sample/scheduler.h"

typedef struct {
    Sequence *sequence;
    Drafts drafts[DRAFTERS]; // the MTP layer's have only their chances
} Candidate;

// Empty when zeroed.
typedef struct {
    Ngrams ngrams;
    float promise;         // what its drafts would lately have added to the speed, by the scouts
    int promise_sequences; // in the latest step that they judged

    Tally mtp[MOST_MTP_DRAFTS]; // of each draft, where those before it were right
    int64_t mtp_step;           // counts the steps that ran the MTP layer, and any other loss of its states

    DraftCosts costs;
    bool is_drafting; // in the latest step that was read
    double upkeep;    // seconds since then
    int lookups;      // likewise
    ARRAY(Candidate) candidates;
} Speculation;

void speculation_free(Speculation *speculation);

// Whether the variant's next step is likely to have drafts. They need the tokens of the step in flight.
bool speculation_is_due(Speculation *speculation, const Scheduler *scheduler, uint64_t variant);

// Gives the variant's running sequences their drafts. No step may be in flight.
void speculation_draft(Speculation *speculation, const Scheduler *scheduler, uint64_t variant);

// After a step: notes each sequence that it gave `count` tokens, while that still has its drafts. Then learns
// the tokens. Both add to the step's timing, which then lacks only its seconds.
void speculation_note(Speculation *speculation, Timing *timing, Sequence *sequence, int count);
void speculation_learn(Speculation *speculation, Timing *timing, const Scheduler *scheduler);
