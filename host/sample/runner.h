// Queues steps on the device, over a KV cache that it keeps in the workspace. Every rank makes each call.
//
// A step ends by gathering every rank's report, so all ranks learn all tokens without a control socket, and
// the next step takes its tokens from there before the host has seen them.
#pragma once

#include "host/sample/draft_costs.h"
#include "host/sample/graphs.h"
#include "host/sample/passes.h"

// Where the cache and the reports lie. A graph holds their addresses.
typedef struct {
    char *workspace;
    size_t workspace_bytes;
    CacheSize size;
    int slots; // of a rank's report
} Placement;

typedef struct {
    Model *model;
    bool is_pipelined; // decoding steps are steady, and one is queued before the last is read
    Placement placement;
    StepMemory memory;
    Graphs graphs;
    int64_t steps; // so far
} Runner;

// A run of steps between two calls from Lua. Each rank's clock may end it, so the reports say when one has.
typedef struct {
    int32_t number; // above 0
    double deadline;
} TimeSlice;

// A step that has been queued.
typedef struct {
    StepShape shape;
    bool is_typical; // its time is typical: it replays a graph, or the back end has none
    Lap lap;         // an earlier step's times: this rank's at the launch, and rank 0's after the wait
    Download *download;
    Score *reports; // in host memory, after runner_wait
} QueuedStep;

Runner runner_create(Model *model, bool is_pipelined);
void runner_free(Runner *runner);

// Takes the cache and the reports from the start of the workspace. No step may be in flight.
void runner_place(Runner *runner, CacheSize size, int slots);

// The workspace that the batch needs beside those, on this rank. It needs sizes and no contents.
size_t runner_dry_run(Model *model, CacheSize size, int slots, const Batch *batch, const Adapter *adapter);

// Fails on every rank or on none. Other failures show in runner_wait, for this step or a later one.
bool runner_launch(Runner *runner, QueuedStep *queued, const Batch *batch, const Adapter *adapter,
                   TimeSlice slice, Error *error);

// Waits for the step's reports. After a failure they are still the same on every rank, if the device works.
bool runner_wait(Runner *runner, QueuedStep *queued, Error *error);
// Whether the slice's deadline has passed. The answer is the same on every rank.
bool runner_is_late(const Runner *runner, const QueuedStep *finished, TimeSlice slice);
