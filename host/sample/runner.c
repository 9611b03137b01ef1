#include "host/sample/runner.h"

#include "host/base/clock.h"
#include "host/dist/world.h"
#include "host/sample/cache.h"

Runner runner_create(Model *model, bool is_pipelined) {
    return (Runner){model_retain(model), is_pipelined};
}

void runner_free(Runner *runner) {
    graphs_clear(&runner->graphs, runner->model->device.backend);
    free(runner->memory.cache);
    model_release(runner->model);
}

// NULL for a rank that is alone, as a stand-in is.
static Communicator *all_ranks(const Runner *runner) {
    return runner->model->mesh.groups[GROUP_ALL].communicator;
}

static int reporting_ranks(const Runner *runner) {
    return all_ranks(runner) ? runner->model->mesh.sizes.ranks : 1;
}

// The cache comes first, so that the same number of pages always lands in the same place.
static void take_memory(Runner *runner, CacheSize size, int slots) {
    Model *model = runner->model;
    Device *device = &model->device;
    StepMemory *memory = &runner->memory;
    size_t bytes = slots * sizeof(Score);
    free(memory->cache);
    device->top = (Mark){0};
    memory->cache = cache_take(model, size);
    memory->report = memory->reports = workspace_take(device, KEPT, bytes);
    if (all_ranks(runner)) memory->reports = workspace_take(device, KEPT, reporting_ranks(runner) * bytes);
    if (model->mtp.stack.count)
        memory->mtp_states = pass_tensor(&(Pass){model, device}, KEPT, slots, 1, model->config.hidden);
}

void runner_place(Runner *runner, CacheSize size, int slots) {
    Device *device = &runner->model->device;
    Placement was = runner->placement;
    if (world_max(was.workspace != device->workspace || was.workspace_bytes != device->workspace_bytes ||
                  was.size.pages != size.pages || was.size.states != size.states || was.slots != slots))
        graphs_clear(&runner->graphs, device->backend);
    runner->placement = (Placement){device->workspace, device->workspace_bytes, size, slots};
    take_memory(runner, size, slots);
}

size_t runner_dry_run(Model *model, CacheSize size, int slots, const Batch *batch, const Adapter *adapter) {
    Runner runner = {model};
    dry_run_begin(&model->device);
    take_memory(&runner, size, slots);
    Passes passes = passes_upload(model, &runner.memory, batch, adapter);
    passes_run(&passes, &runner.memory);
    free(runner.memory.cache);
    return dry_run_end(&model->device);
}

// Fills in slot 0 of this rank's report. Its token is the slice's number if this rank's deadline has passed,
// and its floats carry the lap.
static void write_note(const Runner *runner, TimeSlice slice, Lap lap) {
    Score note = {clock_seconds() >= slice.deadline ? slice.number : 0, lap.seconds, lap.upkeep};
    if (all_ranks(runner)) RUN(&runner->model->device, upload, runner->memory.report, &note, sizeof note);
}

// Gathering only moves bytes, so they travel as F32.
static void all_gather_reports(const Runner *runner, StepShape shape) {
    size_t count = report_slots(shape) * sizeof(Score) / sizeof(float);
    if (all_ranks(runner))
        communicator_all_gather(all_ranks(runner), runner->memory.reports, runner->memory.report, count,
                                DTYPE_F32);
}

// A shape's first step runs plainly, which loads its kernels. The second is captured, on every rank at once.
static bool find_graph(Runner *runner, Graph **graph, QueuedStep *queued, Passes *passes, Error *error) {
    Backend *backend = runner->model->device.backend;
    StepShape shape = queued->shape;
    queued->is_typical = !backend->ops->begin_capture;
    if (shape.rows.padding != PAD_STEADY || !backend->ops->begin_capture) return true;
    ShapeGraph *known = graphs_visit(&runner->graphs, backend, shape);
    queued->is_typical = known->graph;
    if (!known->graph && known->steps > 1) {
        backend->ops->begin_capture(backend);
        passes_run(passes, &runner->memory);
        all_gather_reports(runner, shape);
        const char *failure = backend->ops->end_capture(backend, &known->graph);
        if (!world_agree(!failure || FAIL(error, "%s: %s", backend->name, failure), error)) {
            graphs_clear(&runner->graphs, backend);
            return false;
        }
    }
    *graph = known->graph;
    return true;
}

static void start_download(const Runner *runner, QueuedStep *queued) {
    Device *device = &runner->model->device;
    size_t slots = (size_t)reporting_ranks(runner) * report_slots(queued->shape);
    queued->reports = memory_resize(queued->reports, slots, sizeof(Score));
    if (device->backend->ops->start_download)
        queued->download = device->backend->ops->start_download(device->backend, runner->memory.reports,
                                                                slots * sizeof(Score));
    if (!queued->download)
        RUN(device, download, queued->reports, runner->memory.reports, slots * sizeof(Score));
}

bool runner_launch(Runner *runner, QueuedStep *queued, const Batch *batch, const Adapter *adapter,
                   TimeSlice slice, Error *error) {
    Device *device = &runner->model->device;
    Mark mark = device->top;
    Passes passes = passes_upload(runner->model, &runner->memory, batch, adapter);
    Graph *graph = NULL;
    queued->shape = batch->shape;
    bool ok = find_graph(runner, &graph, queued, &passes, error);
    if (graph) {
        write_note(runner, slice, queued->lap);
        RUN(device, launch_graph, graph);
    } else if (ok) {
        passes_run(&passes, &runner->memory);
        write_note(runner, slice, queued->lap);
        all_gather_reports(runner, batch->shape);
    }
    runner->steps++;
    if (ok) start_download(runner, queued);
    workspace_return(device, KEPT, mark);
    return ok;
}

bool runner_wait(Runner *runner, QueuedStep *queued, Error *error) {
    Backend *backend = runner->model->device.backend;
    const char *failure = queued->download
                              ? backend->ops->finish_download(backend, queued->reports, queued->download)
                              : backend->ops->wait(backend);
    queued->download = NULL;
    if (all_ranks(runner) && queued->reports)
        queued->lap = (Lap){queued->reports->logp, queued->reports->entropy};
    return !failure || FAIL(error, "%s: %s", backend->name, failure);
}

bool runner_is_late(const Runner *runner, const QueuedStep *finished, TimeSlice slice) {
    if (!all_ranks(runner)) return clock_seconds() >= slice.deadline;
    for (size_t rank = 0; rank < (size_t)reporting_ranks(runner); rank++)
        if (finished->reports[rank * report_slots(finished->shape)].token == slice.number) return true;
    return false;
}
