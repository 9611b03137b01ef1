// The sampling engine. Orders join and leave between slices of steps, and those of one adapter share each
// step. Every rank makes each call.
//
// The KV cache outlasts the orders, until an adapter changes or something else needs the workspace. If that
// happens to orders in progress, their keys are computed again and they go on.
#pragma once

#include "host/sample/order.h"
#include "host/sample/runner.h"

typedef enum { GOES_ON, STOPPED, AT_LENGTH, NOT_FINITE } Ending;

typedef struct {
    int64_t order;
    int32_t request; // its place in the order
    Ending ending;
    int32_t token, likeliest;
    float logp, likeliest_logp;
} Draw;

// What a server promises about its orders, so that it can size the cache once.
typedef struct {
    int context; // tokens of a prompt and its completion
    int n;       // requests of a prompt
    int cache_tokens;
} Reservation;

typedef struct {
    Runner runner;
    Scheduler scheduler;
    Reservation reservation; // without one, the cache is fitted to the orders at hand
    ARRAY(Order *) orders;   // by rising id
    int64_t last_id;
    int rotation;        // spreads small orders over the replicas
    int64_t turns, turn; // how many have ended, and an order whose adapter has the present one
    int turn_steps;
    ARRAY(Draw) draws;
} Sampler;

Sampler *sampler_create(Model *model);
void sampler_free(Sampler *sampler);

bool sampler_reserve(Sampler *sampler, Reservation reservation, Error *error); // before any order

// Returns the order's id, or 0 if it exceeds the reservation. It is gone once all its requests have ended.
int64_t sampler_submit(Sampler *sampler, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                       const SampleOptions *options, Error *error);

void sampler_abort(Sampler *sampler, int64_t id); // it may be gone already
void sampler_abort_all(Sampler *sampler);
void sampler_flush(Sampler *sampler); // forgets the cache

// Runs steps for about that long, or until none is left, and leaves what they drew in `draws`. A
// failure aborts every order.
bool sampler_advance(Sampler *sampler, double seconds, Error *error);
