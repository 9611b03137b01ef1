// The order in which a recurrent block takes a pass's rows, gathered in host memory.
#pragma once

#include "host/device/device.h"
#include "kernels/delta_net.h"

// Empty when zeroed.
typedef struct {
    ARRAY(ScanRun) runs;
    ARRAY(int32_t) run_of_chunk, previous;
    size_t chain; // the index of the latest chain's first run
    int branch_points;
} ScanPlan;

// Adds the next rows, from `position` on. They follow the token in row `previous`, or if that is negative,
// start a chain.
void scan_add_run(ScanPlan *plan, int position, int rows, int32_t previous, int32_t from, int32_t to);

// Adds rows that are packed as a trie. A shared prefix runs once, and keeps its state for each branch.
void scan_add_trie(ScanPlan *plan, const int32_t *positions, const int32_t *viewers_end, int rows);

Scan scan_upload(const ScanPlan *plan, Device *device, const Layout *layout);
void scan_clear(ScanPlan *plan);
void scan_free(ScanPlan *plan);
