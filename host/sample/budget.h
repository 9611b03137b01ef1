// Divides the workspace between the KV cache and the steps' activations, by dry runs. Every rank makes each
// call, and gets the same answer.
#pragma once

#include "host/sample/load.h"
#include "host/sample/scheduler.h"

// Empty when zeroed.
typedef struct {
    StepLimits limits;
    int homes; // of a replica
    CacheSize size;
    int slots;    // of a rank's report
    size_t bytes; // of workspace
    bool is_all;  // it takes all the memory, which is less than the load wanted
} Budget;

// Fits the budget to another load, if the same cache and the present workspace can carry that.
bool budget_keep(Budget *budget, Model *model, const Load *load);

bool budget_make(Budget *budget, Model *model, const Load *load, Error *error);
