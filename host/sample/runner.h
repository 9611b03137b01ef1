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
    int64_t steps, graph_steps; // so far
} Runner;

// A run of steps between two calls from Lua. Each rank's clock may end it, so the reports say when one has.
typedef struct {
    int32_t number; // above 0
    double deadline;
} TimeSlice;

// A step that has been queued.
typedef struct {
    StepShape shape;
    bool is_typical; // in its time: it replays an earlier graph, if the back end has any
    Lap lap;         // of an earlier step: the caller's at the launch, and rank 0's once it has landed
    Download *download;
    Score *reports; // in host memory, once it has landed
} Flight;

Runner runner_create(Model *model, bool is_pipelined);
void runner_free(Runner *runner);

// Takes the cache and the reports from the start of the workspace. No step may be in flight.
void runner_place(Runner *runner, CacheSize size, int slots);

// The workspace that the batch needs beside those, on this rank. It needs sizes and no contents.
size_t runner_dry_run(Model *model, CacheSize size, int slots, const Batch *batch, const Adapter *adapter);

// Fails on every rank or on none. Other failures show when the step lands, or at a later one.
bool runner_launch(Runner *runner, Flight *flight, const Batch *batch, const Adapter *adapter,
                   TimeSlice slice, Error *error);

// Waits for the step's reports. After a failure they are still the same on every rank, if the device works.
bool runner_land(Runner *runner, Flight *flight, Error *error);
bool runner_is_late(const Runner *runner, const Flight *landed, TimeSlice slice); // the same on every rank
