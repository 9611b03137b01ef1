#include "host/sample/runner.h"

#include <string.h>

#include "host/dist/world.h"
#include "host/model/stack.h"

Runner runner_create(Model *model) {
    return (Runner){model_retain(model), .states = NEW(Tensor, model->states.count)};
}

void runner_free(Runner *runner) {
    page_pool_free(&runner->pool);
    free(runner->states);
    free(runner->choices.items);
    free(runner->allowed.words.items);
    free(runner->scores);
    model_release(runner->model);
}

// The cache is the first thing in the workspace, so the same number of pages always lands in the same place.
static void take_caches(const Runner *runner, int pages) {
    Pass pass = {runner->model, &runner->model->device};
    int rows = (pages + 1) * PAGE_ROWS; // a page more, for padding
    for (size_t i = 0; i < pass.model->states.count; i++)
        runner->states[i] = pass_tensor(&pass, KEPT, rows, 1, pass.model->states.items[i].cols);
}

static void copy_cache_rows(const Pass *pass, const Step *step) {
    Device *device = pass->device;
    const int32_t *from = UPLOAD_ARRAY(device, step->copy_from), *to = UPLOAD_ARRAY(device, step->copy_to);
    for (size_t i = 0; i < pass->model->states.count; i++) {
        Tensor cache = pass->states[i];
        Mark mark = device->top;
        Tensor rows = pass_tensor(pass, TEMPORARY, (int)step->copy_from.count, 1, cache.cols);
        RUN(device, gather_rows, rows, cache, from);
        RUN(device, scatter_rows, cache, rows, to);
        workspace_return(device, TEMPORARY, mark);
    }
}

static bool can_replay(const Model *model) {
    return model->device.backend->ops->record && model->mesh.sizes.ranks == 1;
}

StepLimits runner_best_limits(const Runner *runner) {
    const Device *device = &runner->model->device;
    return (StepLimits){device->batch_rows / 2, device->head_rows, .steady = can_replay(runner->model)};
}

// Where the back end can, a shape's second step in a row is recorded, and it and the later ones are replays.
static void run_model(Runner *runner, Pass *pass, const Targets *targets, StepShape shape) {
    Backend *backend = pass->device->backend;
    int repeats = 0;
    if (can_replay(runner->model) && !pass->device->rehearsing) {
        repeats = memcmp(&shape, &runner->shape, sizeof shape) == 0 ? MIN(runner->repeats + 1, 2) : 0;
        runner->repeats = repeats;
        runner->shape = shape;
    }
    if (repeats == 1) backend->ops->record(backend);
    if (repeats <= 1) head_sample(pass, targets, stack_forward(pass, &pass->model->trunk, NULL));
    if (repeats >= 1) backend->ops->replay(backend);
}

static void run_step(Runner *runner, const Step *step, const Adapter *adapter, const AllowedSets *allowed) {
    Device *device = &runner->model->device;
    const Rows *rows = &step->rows;
    Mark mark = device->top;
    Pass pass = {runner->model, device, adapter ? adapter->loras : NULL, .states = runner->states};
    if (step->copy_from.count) copy_cache_rows(&pass, step);
    rows_upload(rows, &pass);
    pass.cache_rows = UPLOAD_ARRAY(device, step->cache_rows);
    Targets targets = targets_upload(device, (int)step->draw_rows.count, step->draw_rows.items,
                                     runner->choices.items, allowed);
    run_model(runner, &pass, &targets,
              (StepShape){rows->tokens.count, rows->segments.count, rows->pages.count, step->copy_from.count,
                          step->draw_rows.count, allowed->words.count, rows->max_rows, rows->max_keys,
                          adapter});
    if (targets.count) RUN(device, download, runner->scores, targets.scores, targets.count * sizeof(Score));
    workspace_return(device, KEPT, mark);
}

void runner_run(Runner *runner, const Step *step, const Adapter *adapter) {
    runner->scores = memory_resize(runner->scores, runner->choices.count, sizeof(Score));
    run_step(runner, step, adapter, &runner->allowed);
}

// The largest step within the limits. It has sizes and no contents, so it can only be rehearsed.
static Step largest_step(const Load *load, StepLimits limits) {
    size_t running = round_up(MIN(load->requests, (size_t)limits.running), limits.steady ? STEADY_ROWS : 1);
    Step step = {.rows.max_keys = (int)round_up(load->keys, limits.steady ? STEADY_KEYS : 1)};
    Rows *rows = &step.rows;
    rows->tokens.count = running + MIN(load->prompt_rows, (size_t)limits.prefill_rows);
    rows->positions.count = rows->segment_of_row.count = step.cache_rows.count = rows->tokens.count;
    size_t sequences = running + MIN(load->prompts, (size_t)limits.prefill_rows);
    rows->segments.count = rows->tokens.count; // a row of padding is a segment, with one page
    rows->pages.count = sequences * pages_for(rows->max_keys) + rows->tokens.count;
    step.copy_from.count = step.copy_to.count = running * (PAGE_ROWS - 1);
    step.draw_rows.count = (running + load->most_requests) * (load->with_likeliest ? 2 : 1);
    return step;
}

static size_t bytes_for(const Runner *runner, const Load *load, StepLimits limits, int pages) {
    Device *device = &runner->model->device;
    Runner stand_in = {runner->model, .states = NEW(Tensor, runner->model->states.count)};
    Step step = largest_step(load, limits);
    workspace_rehearse(device);
    take_caches(&stand_in, pages);
    for (size_t i = 0; i < load->adapters.count; i++)
        run_step(&stand_in, &step, load->adapters.items[i],
                 &(AllowedSets){.words.count = load->allowed_words});
    free(stand_in.states);
    return world_max((int64_t)workspace_rehearsed(device));
}

// Shrinks the steps until they leave half of the room to the cache, then gives the cache what it can use.
static bool fit_in_room(const Runner *runner, const Load *load, StepLimits *limits, int *pages,
                        Error *error) {
    Device *device = &runner->model->device;
    size_t room = workspace_room(device);
    int fitting = load->least_pages;
    for (; limits->prefill_rows > 1 && bytes_for(runner, load, *limits, fitting) > room / 2;
         limits->prefill_rows /= 2)
        limits->running = MIN(limits->running, limits->prefill_rows / 2);
    size_t least = bytes_for(runner, load, *limits, fitting);
    if (least > room)
        return FAIL(error, "out of %s memory: sampling needs %.3g GiB and %.3g GiB are free; %s",
                    device->backend->name, GIB(least), GIB(room), load->remedy);
    for (int too_many = *pages + 1; too_many - fitting > 1;) {
        int middle = fitting + (too_many - fitting) / 2;
        *(bytes_for(runner, load, *limits, middle) <= room ? &fitting : &too_many) = middle;
    }
    *pages = fitting;
    return true;
}

bool runner_has_cache(const Runner *runner) {
    return !world_max(!runner->pool.count || runner->epoch != runner->model->device.epoch);
}

bool runner_can_carry(Runner *runner, const Load *load, StepLimits limits) {
    return runner_has_cache(runner) && !world_max(bytes_for(runner, load, limits, runner->pool.count) >
                                                  runner->model->device.workspace_bytes);
}

// A load that may grow gets twice what it needs, where that fits, so that growing episodes seldom lose the
// cache.
bool runner_prepare(Runner *runner, const Load *load, StepLimits *limits, Error *error) {
    Device *device = &runner->model->device;
    runner->shape = (StepShape){0};
    int pages = MAX(load->most_pages, load->least_pages), scale = load->may_grow ? 2 : 1;
    size_t bytes = scale * bytes_for(runner, load, *limits, pages);
    bool roomy = pages < INT32_MAX / PAGE_ROWS / 2 && workspace_fits(device, bytes);
    if (!roomy) {
        if (!fit_in_room(runner, load, limits, &pages, error)) return false;
        bytes = bytes_for(runner, load, *limits, pages);
    }
    if (runner_can_carry(runner, load, *limits) && runner->pool.count >= pages) {
        device->top = (Mark){0};
    } else {
        page_pool_free(&runner->pool);
        if (!world_agree(workspace_begin(device, bytes, "sampling", error), error)) return false;
        runner->pool = page_pool_create(roomy ? scale * pages : pages);
        runner->epoch = device->epoch;
    }
    take_caches(runner, runner->pool.count);
    return true;
}
