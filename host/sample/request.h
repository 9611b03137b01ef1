// A request: prompts to complete with one adapter and one set of options. It copies all but the histories.
#pragma once

#include "host/adapter/adapter.h"
#include "host/model/head.h"
#include "host/sample/sequence.h"
#include "host/sample/stops.h"

// The named drafters come last.
typedef enum { SPECULATE_NEVER, SPECULATE_AUTO, SPECULATE_SIBLINGS, SPECULATE_MTP } Speculate;

typedef struct {
    int n, max_tokens;
    Choice choice; // its temperature, top_k and top_p
    const int32_t *allowed;
    int allowed_count; // 0 for every id
    Stops stops;       // with a share in the tokenizer
    uint64_t seed;
    bool with_likeliest; // each draw also reports the likeliest token
    Speculate speculate;
    int most_drafts; // of a drafter that is named; 0 for its usual number
} SampleOptions;

typedef struct {
    const int32_t *tokens; // with the history's, at least one, and fewer than the model's positions
    int length;
    History *history; // that these tokens follow, or NULL. If one prompt of a request has one, all do.
} PromptTokens;

struct Request {
    int64_t id;
    Adapter *adapter;    // NULL for the base
    Choice choice;       // its `allowed_set` indexes the sets of the step being built
    AllowedSets allowed; // none or one
    Stops stops;
    uint64_t seed;
    bool with_likeliest;
    Speculate speculate; // SPECULATE_NEVER where drafts can't help
    int most_drafts;

    Sequence *sequences; // the `n` of the first prompt, then those of the next
    Prompt *prompts;     // the distinct ones
    int sequence_count, prompt_count;

    int unfinished; // sequences
    bool is_scheduled;
    int64_t last_turn; // the last turn that its adapter had, or the turn count when it came
};

// A change to an adapter ends the device's epoch, and the cache with it.
static inline uint64_t adapter_variant(const Adapter *adapter) {
    return adapter ? adapter->serial : 0;
}

Request *request_create(const Model *model, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                        const SampleOptions *options);
void request_free(Request *request);

// How to draw token `index` of a completion. It depends on the seed, the sequence's place in its request and
// `index` alone, so neither the schedule nor a draft can change a sample.
Choice request_choice(const Sequence *sequence, int index);
