// Chooses each step's drafts. A step draws from every drafted row as plain decoding would, and keeps the
// draws up to the first that differs from its draft, so drafts change the speed and never the samples.
//
// Under "auto", a draft is made if its measured chance is worth its measured cost. All ranks go by rank 0's
// clock, so they choose alike.
#pragma once

#include "host/sample/ngrams.h"
#include "host/sample/scheduler.h"

enum { BATCH_SIZES = 16 }; // by log2 of the sequences in a step

// A step in which every sequence decoded.
typedef struct {
    int sequences, drafts;
    Drafter drafter;
    double seconds;
} Timing;

// A least-squares line through the origin: the share that drafts add to a step's time, against the share that
// they add to its rows.
typedef struct {
    float xy, xx;
} CostFit;

typedef struct {
    Sequence *sequence;
    Drafts drafts[DRAFTERS]; // the MTP layer's have only their chances
} Candidate;

// Empty when zeroed.
typedef struct {
    Ngrams ngrams;
    ARRAY(Sequence *) unlearned; // with tokens that the table has been tested on
    int idle_steps;              // in a row, in which the table's drafts would not have paid

    Tally mtp[MOST_MTP_DRAFTS]; // of each draft, where those before it were right
    int64_t mtp_step;           // counts the steps that ran the MTP layer, and any other loss of its states

    CostFit costs[DRAFTERS][BATCH_SIZES];
    ARRAY(Timing) timings; // that are not yet in the costs
    Timing plain;          // the latest without drafts that is
    int plain_sequences;   // in the latest of all without drafts
    int drafting_steps;    // since then
    ARRAY(Candidate) candidates;
} Speculation;

void speculation_free(Speculation *speculation);

// False once the MTP layer has been wrong so often that "auto" shouldn't even keep its cache filled.
bool speculation_trusts_mtp(const Speculation *speculation);

// Whether the variant's next step is likely to have drafts. They need the tokens of the step in flight.
bool speculation_is_due(Speculation *speculation, const Scheduler *scheduler, uint64_t variant);

// Gives the variant's running sequences their drafts. No step may be in flight.
void speculation_draft(Speculation *speculation, const Scheduler *scheduler, uint64_t variant);

// After a step: notes each sequence that it gave `count` tokens, while that still has its drafts. Then
// learns.
void speculation_note(Speculation *speculation, const Scheduler *scheduler, Sequence *sequence, int count);
void speculation_learn(Speculation *speculation);

void speculation_time(Speculation *speculation, Timing timing);
void speculation_all_update_costs(Speculation *speculation); // every rank calls it, between slices
