// An order: prompts to complete with one adapter and one set of options. It owns copies of all it was given.
#pragma once

#include "host/adapter/adapter.h"
#include "host/model/head.h"
#include "host/sample/scheduler.h"
#include "host/sample/stops.h"

typedef struct {
    int n, max_tokens;
    Choice choice; // its temperature, top_k and top_p
    const int32_t *allowed;
    int allowed_count; // 0 for every id
    Stops stops;       // with a share in the tokenizer
    uint64_t seed;
    bool with_likeliest; // each draw also reports the likeliest token
} SampleOptions;

typedef struct {
    const int32_t *tokens; // at least one, and fewer than the model's positions
    int length;
} PromptTokens;

typedef struct {
    int64_t id;
    Adapter *adapter; // NULL for the base
    Choice choice;
    AllowedSets allowed; // none or one
    Stops stops;
    uint64_t seed;
    bool with_likeliest;

    Request *requests; // the `n` of the first prompt, then those of the next
    Prompt *prompts;   // the distinct ones
    int request_count, prompt_count;
    int first_own, own_count; // this replica's run of the prompts

    int unfinished; // requests, over all replicas
    size_t drawn;   // tokens, likewise
    bool is_scheduled;
    int64_t last_turn; // of its adapter, or before it came
} Order;

// A freed adapter's address can come back, but filling the new one ends the device's epoch, and the cache
// with it. So does any change to an adapter.
static inline uint64_t adapter_variant(const Adapter *adapter) {
    return (uintptr_t)adapter;
}

// `replica` chooses this replica's prompts.
Order *order_create(const Model *model, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                    const SampleOptions *options, Share replica);
void order_free(Order *order);

// How to draw the request's next token, which depends on the seed and on its place in the order alone.
Choice order_choice(const Order *order, const Request *request);
