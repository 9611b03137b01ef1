// Runs the scheduler's steps on the device, over a KV cache that it keeps in the workspace. Every rank makes
// each call.
#pragma once

#include "host/adapter/adapter.h"
#include "host/model/head.h"
#include "host/sample/scheduler.h"

// Bounds on the work that the steps to come are drawn from. They are the same on every rank.
typedef struct {
    size_t prompts, prompt_rows, requests;
    size_t most_requests, keys; // of one prompt, and of one request
    size_t allowed_words;       // of all the sets
    bool with_likeliest;
    int least_pages, most_pages;
    bool may_grow;      // later loads are likely to be larger
    const char *remedy; // for a lack of memory
    ARRAY(const Adapter *) adapters;
} Load;

// What the launches of a step depend on. Steps of one shape differ only in what they upload.
typedef struct {
    size_t rows, segments, pages, copies, draws, allowed_words, max_rows, max_keys;
    const Adapter *adapter;
} StepShape;

typedef struct {
    Model *model;
    PagePool pool;
    Tensor *states; // for each of Model.states
    uint64_t epoch; // in which the cache was made
    StepShape shape;
    int repeats; // of that shape, in a row

    // The caller gives a choice for each of a step's draw rows, and gets a score.
    ARRAY(Choice) choices;
    AllowedSets allowed;
    Score *scores;
} Runner;

Runner runner_create(Model *model);
void runner_free(Runner *runner);

StepLimits runner_best_limits(const Runner *runner);

// Whether the cache is still there: an adapter's change, or any other use of the workspace, ends it.
bool runner_has_cache(const Runner *runner);
bool runner_can_carry(Runner *runner, const Load *load, StepLimits limits); // with that cache

// Keeps the cache or makes a new one, and lowers the limits if memory is short. All pages must be free.
bool runner_prepare(Runner *runner, const Load *load, StepLimits *limits, Error *error);

// The scores are there after the next device_wait.
void runner_run(Runner *runner, const Step *step, const Adapter *adapter);
