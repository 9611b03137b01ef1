// Sampling from the model with the live adapter.
#pragma once

#include "host/sample/scheduler.h"
#include "host/sample/stops.h"
#include "host/train/adapter.h"

typedef struct {
    int n, max_tokens;
    Choice choice; // its temperature, top_k and top_p
    const int32_t *allowed;
    int allowed_count; // 0 for every id
    Stops stops;
    uint64_t seed;
} SampleOptions;

typedef struct {
    const int32_t *tokens; // at least one, and fewer than the model's positions
    int length;
} PromptTokens;

// Its KV cache outlasts a call, until the adapter changes or something else needs the workspace.
typedef struct {
    Model *model;
    Adapter *adapter; // NULL for the base
    PagePool pool;
    LayerCache *caches;
    uint64_t epoch;
} Sampler;

Sampler *sampler_create(Model *model, Adapter *adapter);
void sampler_free(Sampler *sampler);

// Fills in `requests`, which are zeroed: the `n` of the first prompt, then those of the next. A request's
// draws depend on the seed and on its place in that list alone.
bool sampler_run(Sampler *sampler, Request *requests, const PromptTokens *prompts, int prompt_count,
                 const SampleOptions *options, Error *error);

size_t cache_bytes_per_token(const Model *model); // on one rank

void request_free(Request *request);
