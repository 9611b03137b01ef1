// What speculation costs under "auto", and how much more it may spend.
//
// A step's baseline is the time that plain decoding would have taken for its tokens. Any time beyond that is
// a debt: for the n-gram table, drafts' rows, a step that couldn't be queued ahead, or a new CUDA graph.
// Gains and a small share of all time repay it, and at its limit "auto" stops drafting. So a wrong forecast
// costs little more than that share. Scouts, the few sequences that the table follows to see whether drafting
// would pay, have a debt of their own.
//
// It reads no clock. Every rank gives it rank 0's times, so they all choose alike.
#pragma once

#include "host/sample/sequence.h"

typedef struct {
    float seconds; // since the step before was read
    float upkeep;  // the part of those that went into the table and into choosing drafts
} Lap;

typedef struct {
    uint64_t variant;
    int sequences, drafts;
    Drafter drafter;
    bool is_auto;     // for some of its sequences, and none names a drafter
    bool is_decoding; // with no prefill
    bool is_typical;  // it met no new shape
    bool is_stalled;  // a pipelined device had no other step to run while it was prepared
    bool with_mtp;

    // Once it has been read:
    int accepted;        // drafts
    int lead;            // the most drafts that a sequence which ends here has had accepted
    int running;         // sequences that go on
    int lookups;         // in the table
    bool is_table_whole; // it was kept for all sequences, and not just for scouts
    Lap lap;
} Timing;

// Sums for a least-squares line: the share y that drafts add to a step's time, against the share x that they
// add to its rows.
typedef struct {
    float count, x, xx, y, xy;
} CostFit;

enum { BATCH_SIZES = 16 }; // by log2 of the sequences in a step

// Empty when zeroed, except for `mtp_layer`. Debts are in seconds.
typedef struct {
    struct {
        uint64_t variant;
        int sequences, age, count;
        bool is_held_up;
        float latest[3], seconds; // and their median
    } plain;                      // a step without drafts that was queued ahead
    struct {
        CostFit fits[DRAFTERS];
        float gain; // seconds, lately, by drafts in shapes that had been met
    } sizes[BATCH_SIZES];
    float gain, upkeep, lookups; // lately, at all sizes

    // A batch ends with its last sequence, so only the drafts that hurried that one spared it whole steps.
    struct {
        float mean_steps;                     // that a sequence has been spared since the last prefill
        float claimed_steps, claimed_seconds; // that the batch was expected to be spared
        int steps;                            // that plain decoding would still take for the ended sequences
        Tally record;                         // of earlier batches: `steps` among `mean_steps`
    } spared;

    double drafting_debt, scouting_debt, mtp_debt;
    float mtp_layer; // the share of a step that keeps its cache filled, going by its share of the blocks
    bool is_mtp_off;
} DraftCosts;

// In units of a plain step's time for each sequence, in which a plain token is worth 1.
typedef struct {
    float fixed; // for each sequence, if the step has any drafts
    float draft;
    float worth; // of a draft that is accepted
} Prices;

void draft_costs_add(DraftCosts *costs, Timing timing); // in the steps' order

// Whether drafts could be judged against a recent plain step, and their debt has room.
bool draft_costs_allow(const DraftCosts *costs, uint64_t variant, int sequences);

// These two need drafts to be allowed. The second is for lookups that promise to spare that many steps.
Prices draft_costs_prices(const DraftCosts *costs, Drafter drafter, int sequences);
bool draft_costs_afford(const DraftCosts *costs, int sequences, int64_t lookups, float steps);

// What the next step may spend on finding out whether drafts would pay.
int draft_costs_scouting_lookups(const DraftCosts *costs);
