#include "host/model/scan.h"

void scan_add_run(ScanPlan *plan, int position, int rows, int32_t previous, int32_t from, int32_t to) {
    int32_t first = (int32_t)plan->previous.count, at = previous < 0 ? -2 - from : previous;
    ScanRun run = {first,
                   rows,
                   from,
                   to,
                   .first_chunk = (int32_t)plan->run_of_chunk.count,
                   .offset = position % DELTA_CHUNK};
    ARRAY_PUSH(plan->previous, at);
    for (int i = 1; i < rows; i++) ARRAY_PUSH(plan->previous, first + i - 1);
    for (int slot = run.offset - 1; slot >= 0; slot--) {
        run.earlier[slot] = at;
        if (at >= 0) at = plan->previous.items[at];
    }
    for (int i = 0; i < run.offset + rows; i += DELTA_CHUNK)
        ARRAY_PUSH(plan->run_of_chunk, (int32_t)plan->runs.count);
    if (previous < 0) plan->chain = plan->runs.count;
    ARRAY_PUSH(plan->runs, run);
    plan->runs.items[plan->chain].chained++;
}

// A run goes on while its last row has just one child.
void scan_add_trie(ScanPlan *plan, const int32_t *positions, const int32_t *viewers_end, int rows) {
    struct {
        int32_t row, state;
    } *ends = memory_zeroed(rows, sizeof *ends); // of the latest run that ended at each position
    for (int first = 0, last = 0; first < rows; first = ++last) {
        while (last + 1 < viewers_end[last] && viewers_end[last + 1] == viewers_end[last]) last++;
        int32_t to = last + 1 < viewers_end[last] ? plan->branch_points++ : NO_STATE;
        int before = positions[first] - 1;
        scan_add_run(plan, positions[first], last + 1 - first, before < 0 ? -1 : ends[before].row,
                     before < 0 ? NO_STATE : ends[before].state, to);
        ends[positions[last]].row = last;
        ends[positions[last]].state = to;
    }
    free(ends);
}

Scan scan_upload(const ScanPlan *plan, Device *device, const Layout *layout) {
    Scan scan = {(int)plan->runs.count, (int)plan->run_of_chunk.count, plan->branch_points,
                 .positions = layout->positions, .viewers_end = layout->viewers_end};
    if (!scan.run_count) return scan;
    scan.runs = UPLOAD_ARRAY(device, plan->runs);
    scan.run_of_chunk = UPLOAD_ARRAY(device, plan->run_of_chunk);
    scan.previous = UPLOAD_ARRAY(device, plan->previous);
    return scan;
}

void scan_clear(ScanPlan *plan) {
    plan->runs.count = plan->run_of_chunk.count = plan->previous.count = plan->branch_points = 0;
}

void scan_free(ScanPlan *plan) {
    free(plan->runs.items);
    free(plan->run_of_chunk.items);
    free(plan->previous.items);
}
