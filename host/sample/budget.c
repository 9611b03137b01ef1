#include "host/sample/budget.h"

#include "host/dist/world.h"
#include "host/model/exchange.h"
#include "host/model/stack.h"
#include "host/sample/cache.h"
#include "host/sample/runner.h"

enum { STEP_SHARE = 4 }; // where memory is short, the steps get one part in this many

// A replica's homes share its steps. Each may prefill twice its part, since they seldom all do at once.
static StepLimits limits_for(const Device *device, const Load *load) {
    size_t most_rows = device->batch_rows / MAX(load->homes, 2);
    return (StepLimits){steady_rows((int)MIN(load->prefill_rows, most_rows)),
                        device->head_rows / load->homes};
}

// Sizes for `count` rows, of which `decoding` read all their pages. The others count one, as padding has.
static Rows largest_rows(size_t count, size_t decoding, int max_rows, int max_keys) {
    Rows rows = {.page_shift = PAGE_SHIFT, .max_rows = max_rows, .max_keys = max_keys};
    rows.tokens.count = rows.positions.count = rows.segment_of_row.count = rows.segments.count = count;
    rows.pages.count = decoding * pages_for(max_keys) + count;
    return rows;
}

// The rows of a step in which up to `places` sequences decode, with their drafts.
static int decoding_rows(const Load *load, size_t places, size_t *drafts) {
    size_t running = MIN(load->sequences, places);
    *drafts = load->with_drafts ? MIN(running * MOST_DRAFTS, places) : 0;
    return steady_rows((int)(running + *drafts));
}

// Sizes for that many rows of a replica, of which each home has `home_rows`.
static StepRows largest_step_rows(const Budget *budget, RowShape shape, int decoding, int home_decoding,
                                  int max_rows) {
    StepRows step = {largest_rows(shape.rows, budget->homes > 1 ? 0 : decoding, max_rows, shape.max_keys)};
    step.cache_rows.count = step.sources.count = shape.rows;
    if (recurrent_states(budget->size))
        step.scan.runs.count = step.scan.run_of_chunk.count = step.scan.previous.count = shape.rows;
    if (budget->size.window) step.window.segments.count = step.window.cache_rows.count = shape.rows;
    step.window.pages.count = (size_t)shape.rows * window_share(budget->size.window);
    if (budget->homes == 1) return step;
    step.home = largest_rows(shape.home_rows, home_decoding, max_rows, shape.max_keys);
    step.row_of_slot.count = (size_t)budget->homes * shape.home_rows;
    step.slot_of_row.count = shape.rows;
    return step;
}

static void add_mtp(Batch *batch, const Mesh *mesh, const Load *load, const Budget *budget, int most_rows) {
    int home_rows = steady_rows((int)MIN(load->sequences, (size_t)budget->limits.running));
    int rows = steady_rows((int)MIN(load->sequences, (size_t)budget->homes * budget->limits.running));
    RowShape shape = {PAD_EQUAL, stack_padded_rows(mesh, MIN(rows, most_rows)), batch->shape.rows.max_keys,
                      home_rows};
    batch->shape.with_mtp = true;
    batch->shape.mtp_drafts = MOST_MTP_DRAFTS;
    batch->shape.drafting = shape;
    batch->next_tokens.count = batch->next_sources.count = batch->shape.rows.rows;
    batch->state_rows.count = batch->drafting_rows.count = batch->draft_choices.count = shape.rows;
    for (DraftPass *pass = batch->passes; pass < batch->passes + COUNT_OF(batch->passes); pass++)
        *pass =
            (DraftPass){largest_step_rows(budget, shape, shape.rows, home_rows, 1), {.count = shape.rows}};
}

// The largest batch within the budget and `most_rows`. It has sizes and no contents.
static Batch largest_batch(const Model *model, const Load *load, const Budget *budget, int most_rows) {
    const Mesh *mesh = &model->mesh;
    size_t homes = budget->homes, places = homes * budget->limits.running, drafts;
    int home_decoding = decoding_rows(load, budget->limits.running, &drafts),
        decoding = stack_padded_rows(mesh, decoding_rows(load, places, &drafts));
    Batch batch = {.allowed.words.count = load->allowed_words};
    batch.shape.draws =
        (int)MAX((size_t)decoding, MIN(load->sequences, places + homes * load->largest_group) + drafts);
    batch.shape.with_likeliest = load->with_likeliest;
    batch.draw_rows.count = first_draft_slot(batch.shape) - 1;
    batch.copy_from.count = MIN(load->sequences, (size_t)budget->limits.running) * (PAGE_ROWS - 1);

    int prefill = budget->limits.prefill_rows;
    batch.shape.rows = (RowShape){
        PAD_EQUAL, stack_padded_rows(mesh, MIN(decoding + (int)homes * prefill, most_rows)),
        steady_keys((int)MIN(load->keys, (size_t)budget->size.pages * PAGE_ROWS)), home_decoding + prefill};
    batch.rows = largest_step_rows(budget, batch.shape.rows, decoding, home_decoding, prefill);
    if (load->with_drafts && model->mtp.stack.count) add_mtp(&batch, mesh, load, budget, most_rows);
    return batch;
}

// Sets the budget's slots and bytes, and returns the bytes. Few rows may need more than many, since the ranks
// don't divide them.
static size_t measure(Budget *budget, Model *model, const Load *load) {
    Batch batches[] = {largest_batch(model, load, budget, INT32_MAX),
                       largest_batch(model, load, budget, FEW_ROWS)};
    budget->slots = MAX(budget->slots, report_slots(batches->shape));
    size_t bytes = 0;
    for (size_t i = 0; i < load->adapters.count; i++) {
        for (const Batch *batch = batches; batch < batches + (model->mesh.sizes.tp > 1 ? 2 : 1); batch++) {
            size_t own = runner_dry_run(model, budget->size, budget->slots, batch, load->adapters.items[i]);
            bytes = MAX(bytes, own);
        }
    }
    return budget->bytes = world_max((int64_t)bytes);
}

// Where not everything fits, states and pages each get the same part of what they would likely use.
static int states_in_room(const Model *model, const Load *load, size_t room) {
    if (!load->states) return 0;
    double state = (double)cache_state_bytes(model),
           page = (double)model_state_bytes(model, STATE_PER_TOKEN) * PAGE_ROWS;
    double left = (double)room * (STEP_SHARE - 1) / STEP_SHARE - page * load->least_pages;
    double part = MIN(1, left / (state * load->states + page * (double)load->likely_pages));
    return (int)MAX(2, part * load->states);
}

// A budget that has all the memory is worth making again only if it would then divide it very differently.
static bool lacks_states(const Budget *budget, Model *model, const Load *load) {
    if (budget->size.states >= load->states) return false;
    return !budget->is_all ||
           2 * budget->size.states < states_in_room(model, load, workspace_room(&model->device));
}

bool budget_keep(Budget *budget, Model *model, const Load *load) {
    Budget kept = *budget;
    if (kept.homes != load->homes ||
        kept.size.pages < MAX(load->least_pages, kept.is_all ? 0 : load->most_pages) ||
        lacks_states(budget, model, load))
        return false;
    if (!kept.is_all) kept.limits = limits_for(&model->device, load);
    if (world_max(measure(&kept, model, load) > model->device.workspace_bytes)) return false;
    *budget = kept;
    return true;
}

static Budget measured(Model *model, const Load *load, StepLimits limits, int pages, int states) {
    Budget budget = {limits, load->homes, {pages, states, model->window}};
    measure(&budget, model, load);
    return budget;
}

// With next to no cache. Steps count their runs' scratch space only if there is a state.
static size_t step_bytes(Model *model, const Load *load, StepLimits limits) {
    return measured(model, load, limits, 1, MIN(load->states, 1)).bytes;
}

// Shrinks the steps until they leave most of the room to the cache, then gives the cache what it can use.
static bool fit_in_room(Budget *budget, Model *model, const Load *load, int most_pages, Error *error) {
    size_t room = workspace_room(&model->device);
    StepLimits limits = limits_for(&model->device, load);
    int states = states_in_room(model, load, room);
    for (; limits.prefill_rows > 1; limits.prefill_rows /= 2) {
        if (step_bytes(model, load, limits) <= room / STEP_SHARE &&
            measured(model, load, limits, load->least_pages, states).bytes <= room)
            break;
        limits.running = MIN(limits.running, limits.prefill_rows / 2);
    }
    Budget fitting = measured(model, load, limits, load->least_pages, states);
    if (fitting.bytes > room)
        return FAIL(error, "out of %s memory: sampling needs %.3g GiB and %.3g GiB are free; %s",
                    model->device.backend->name, GIB(fitting.bytes), GIB(room), load->remedy);
    for (int too_many = most_pages + 1; too_many - fitting.size.pages > 1;) {
        Budget middle =
            measured(model, load, limits, fitting.size.pages + (too_many - fitting.size.pages) / 2, states);
        if (middle.bytes <= room)
            fitting = middle;
        else
            too_many = middle.size.pages;
    }
    *budget = fitting;
    budget->is_all = true;
    return true;
}

// A load that may grow gets twice what it needs, where that fits, so that it seldom loses the cache.
bool budget_make(Budget *budget, Model *model, const Load *load, Error *error) {
    enum { MOST_PAGES = INT32_MAX / PAGE_ROWS / 2 };
    int pages = MIN(MAX(load->most_pages, load->least_pages), MOST_PAGES);
    for (int scale = load->may_grow ? 2 : 1; scale > 0; scale--) {
        Budget roomy =
            measured(model, load, limits_for(&model->device, load), scale * pages, scale * load->states);
        if (scale > 1) roomy.bytes += step_bytes(model, load, roomy.limits);
        if (!workspace_fits(&model->device, roomy.bytes)) continue;
        *budget = roomy;
        return true;
    }
    if (load_borrow(load)) return budget_make(budget, model, load, error);
    return fit_in_room(budget, model, load, (load->may_grow ? 2 : 1) * pages, error);
}
