#include "host/sample/sampler.h"

#include <math.h>

#include "host/base/clock.h"
#include "host/dist/world.h"

enum { TURN_STEPS = 16 }; // of one adapter while others wait

Sampler *sampler_create(Model *model, bool is_pipelined) {
    Sampler *sampler = NEW(Sampler, 1);
    sampler->runner = runner_create(model, is_pipelined || model->device.backend->ops->start_download);
    sampler->speculation.costs.mtp_layer =
        (float)model->mtp.stack.count / (float)(model->trunk.count + model->mtp.stack.count);
    return sampler;
}

void sampler_free(Sampler *sampler) {
    sampler_abort_all(sampler);
    sampler_flush(sampler);
    scheduler_free(&sampler->scheduler);
    speculation_free(&sampler->speculation);
    batch_free(&sampler->batch);
    runner_free(&sampler->runner);
    for (size_t i = 0; i < COUNT_OF(sampler->unread); i++) {
        free(sampler->unread[i].queued.reports);
        free(sampler->unread[i].awaited.items);
    }
    free(sampler->uncarried.items);
    free(sampler->requests.items);
    free(sampler->draws.items);
    free(sampler);
}

int64_t sampler_submit(Sampler *sampler, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                       const SampleOptions *options, Error *error) {
    bool has_mtp = sampler->runner.model->mtp.stack.count > 0;
    if (options->speculate == SPECULATE_MTP && !has_mtp) {
        error_set(
            error,
            "speculate = \"mtp\" needs a model that was loaded with an MTP layer, and this one has none");
        return 0;
    }
    Request *request = request_create(sampler->runner.model, adapter, prompts, prompt_count, options);
    if (!reservation_holds(sampler->reservation, request)) {
        request_free(request);
        error_set(error, "the sampler is sized for %d completions of a prompt, and %d tokens of each",
                  sampler->reservation.n, sampler->reservation.context);
        return 0;
    }
    bool with_mtp = request->speculate == SPECULATE_MTP || (request->speculate == SPECULATE_AUTO && has_mtp &&
                                                            !sampler->speculation.costs.is_mtp_off);
    for (int i = 0; i < request->prompt_count; i++) request->prompts[i].with_mtp = with_mtp;
    for (int i = 0; i < prompt_count; i++) sampler->prompt_tokens += prompts[i].length;
    request->id = ++sampler->last_id;
    request->last_turn = sampler->turns;
    ARRAY_PUSH(sampler->requests, request);
    return request->id;
}

static int compare_id(const void *id, const void *request) {
    int64_t wanted = *(const int64_t *)id, found = (*(Request *const *)request)->id;
    return (wanted > found) - (wanted < found);
}

static Request *find_request(const Sampler *sampler, int64_t id) {
    if (!sampler->requests.count) return NULL;
    Request **found = bsearch(&id, sampler->requests.items, sampler->requests.count,
                              ARRAY_ITEM_SIZE(sampler->requests), compare_id);
    return found ? *found : NULL;
}

static void free_ended_requests(Sampler *sampler) {
    scheduler_drop_finished(&sampler->scheduler);
    for (const Unread *step = sampler->unread; step < sampler->unread + sampler->unread_count; step++)
        for (size_t i = 0; i < step->awaited.count; i++) {
            Sequence **sequence = &step->awaited.items[i].sequence;
            if (*sequence && !(*sequence)->prompt->request->unfinished) *sequence = NULL;
        }
    size_t kept = 0;
    for (size_t i = 0; i < sampler->requests.count; i++) {
        Request *request = sampler->requests.items[i];
        if (request->unfinished)
            sampler->requests.items[kept++] = request;
        else
            request_free(request);
    }
    sampler->requests.count = kept;
}

static void stop_request(Request *request) {
    for (int i = 0; i < request->sequence_count; i++) request->sequences[i].stopped = true;
    request->unfinished = 0;
}

void sampler_abort(Sampler *sampler, int64_t id) {
    Request *request = find_request(sampler, id);
    if (request) stop_request(request);
    free_ended_requests(sampler);
}

void sampler_abort_all(Sampler *sampler) {
    for (size_t i = 0; i < sampler->requests.count; i++) stop_request(sampler->requests.items[i]);
    free_ended_requests(sampler);
    scheduler_forget_all(&sampler->scheduler);
}

static void record_draw(Sampler *sampler, Sequence *sequence, Score drawn, Score likeliest) {
    Request *request = sequence->prompt->request;
    bool is_finite =
        isfinite(drawn.logp) && drawn.token >= 0 && drawn.token < sampler->runner.model->config.vocabulary;
    ARRAY_PUSH(sequence->tokens, drawn.token);
    int count = (int)sequence->tokens.count;
    Ending ending = !is_finite                                                      ? NOT_FINITE
                    : stops_reached(&request->stops, sequence->tokens.items, count) ? STOPPED
                    : count == sequence->prompt->max_tokens                         ? AT_LENGTH
                                                                                    : GOES_ON;
    sequence->stopped = ending != GOES_ON;
    request->unfinished -= sequence->stopped;
    int32_t index = (int32_t)(sequence - request->sequences), place = (int32_t)sampler->draws.count;
    Draw *last = sequence->last_draw < place ? &sampler->draws.items[sequence->last_draw] : NULL;
    bool follows = last && last->request == request->id && last->sequence == index;
    if (follows) last->next = place;
    sequence->last_draw = place;
    ARRAY_PUSH(sampler->draws, (Draw){request->id, index, ending, drawn.token, likeliest.token, drawn.logp,
                                      likeliest.logp, count, 0, follows, request->with_likeliest});
}

// Keeps the draws up to the first that differs from its draft. Later steps overwrite the rejected rows' keys.
static void record_draws(Sampler *sampler, Sequence *sequence, Unread *step, int32_t slot) {
    const QueuedStep *queued = &step->queued;
    const Score *scores = queued->reports + slot;
    for (int i = 0; sequence->drafter == DRAFTER_MTP && i < sequence->draft_count; i++)
        sequence->drafts[i] = queued->reports[sequence->draft_slot + i * queued->shape.drafting.rows].token;
    int count = 0, to_likeliest = queued->shape.with_likeliest ? queued->shape.draws : 0;
    for (int i = 0; !sequence->stopped; i++) {
        record_draw(sampler, sequence, scores[i], scores[i + to_likeliest]);
        count++;
        if (sequence->stopped || i == sequence->draft_count || scores[i].token != sequence->drafts[i]) break;
        sampler->draws.items[sampler->draws.count - 1].was_drafted = true;
        sequence->cached++;
    }
    sequence->state_row = slot % report_slots(queued->shape) - 1 + count - 1;
    speculation_note(&sampler->speculation, &step->timing, sequence, count);
    sequence->draft_count = 0;
}

// A step's time counts once a later step has carried rank 0's to every rank.
static void time_step(Sampler *sampler, Unread *step) {
    step->carried.lap = step->queued.lap;
    if (step->carried.sequences) draft_costs_add(&sampler->speculation.costs, step->carried);
    speculation_learn(&sampler->speculation, &step->timing, &sampler->scheduler);
    double now = clock_seconds();
    sampler->step_seconds = step->timing.lap.seconds = (float)(now - sampler->read_at);
    sampler->read_at = now;
    ARRAY_PUSH(sampler->uncarried, step->timing);
}

static void carry_timing(Sampler *sampler, Unread *step) {
    Timing *oldest = sampler->uncarried.items;
    step->carried = sampler->uncarried.count ? *oldest : (Timing){0};
    step->queued.lap = step->carried.lap;
    if (sampler->uncarried.count) memmove(oldest, oldest + 1, --sampler->uncarried.count * sizeof *oldest);
}

// Reads the oldest step in flight, and returns whether the slice is over. A rank that fails keeps in step
// with the others until they have heard that it wants to end the slice.
static bool read_step(Sampler *sampler, Error *error) {
    Unread step = sampler->unread[0];
    Error failure;
    if (!runner_wait(&sampler->runner, &step.queued, &failure) && !sampler->has_failed) {
        sampler->has_failed = true;
        sampler->slice.deadline = 0;
        *error = failure;
    }
    sampler->unread[0] = sampler->unread[1];
    sampler->unread[1] = step;
    sampler->unread_count--;
    for (const Awaited *a = step.awaited.items; a < ARRAY_END(step.awaited); a++) {
        const Sequence *later = ARRAY_END(step.awaited) - a > 8 ? a[8].sequence : NULL;
        if (later) __builtin_prefetch(ARRAY_END(later->tokens), 1); // each list is in a page of its own
        if (!a->sequence) continue;
        a->sequence->pending--;
        record_draws(sampler, a->sequence, &step, a->slot);
    }
    StepShape shape = step.queued.shape;
    for (int i = 0; i < shape.mtp_drafts; i++)
        sampler->mtp_drafts[i] = step.queued.reports[first_draft_slot(shape) + i * shape.drafting.rows];
    sampler->mtp_draft_count = shape.mtp_drafts;
    time_step(sampler, &step);
    return runner_is_late(&sampler->runner, &step.queued, sampler->slice);
}

// Gives the scheduler an empty cache, and no requests. A step in flight is forgotten, and will run again.
static void reset_cache(Sampler *sampler, int homes, CacheSize size) {
    for (; sampler->unread_count; sampler->unread_count--) {
        Unread *step = &sampler->unread[sampler->unread_count - 1];
        runner_wait(&sampler->runner, &step->queued, &(Error){0});
        for (size_t i = 0; i < step->awaited.count; i++)
            if (step->awaited.items[i].sequence) step->awaited.items[i].sequence->pending--;
    }
    scheduler_reset(&sampler->scheduler, homes, size);
    for (size_t i = 0; i < sampler->requests.count; i++) sampler->requests.items[i]->is_scheduled = false;
}

void sampler_flush(Sampler *sampler) {
    reset_cache(sampler, 0, (CacheSize){0});
}

// An adapter's change, or any other use of the workspace, ends the cache.
static bool has_cache(const Sampler *sampler) {
    return !world_max(!sampler->scheduler.home_count ||
                      sampler->epoch != sampler->runner.model->device.epoch);
}

// Makes sure of a cache, and of room for the steps.
static bool fit_memory(Sampler *sampler, bool is_cached, Error *error) {
    Model *model = sampler->runner.model;
    Budget *budget = &sampler->budget;
    int homes = is_cached ? budget->homes : 1; // a divided cache stays so while it lasts
    Load load = load_of(model, homes, sampler->reservation, sampler->requests.items, sampler->requests.count);
    load_add_waiting_episodes(&load, model, sampler->scheduler.histories.items,
                              sampler->scheduler.histories.count);
    budget->is_all &= is_cached; // more memory may be free by now
    bool is_kept = budget_keep(budget, model, &load),
         ok = is_kept || budget_make(budget, model, &load, error);
    free(load.adapters.items);
    if (!ok) return false;
    if (is_kept && is_cached) {
        // The reports and the MTP layer's states are about to move.
        bool moves = budget->slots != sampler->runner.placement.slots;
        if (moves && sampler->unread_count) read_step(sampler, error);
        sampler->speculation.mtp_step += moves;
    } else {
        reset_cache(sampler, model->mesh.sequences.count * budget->homes, budget->size);
        if (!world_agree(workspace_begin(&model->device, budget->bytes, "sampling", error), error))
            return false;
        sampler->epoch = model->device.epoch;
    }
    runner_place(&sampler->runner, budget->size, budget->slots);
    sampler->scheduler.limits = budget->limits;
    return true;
}

bool sampler_reserve(Sampler *sampler, Reservation reservation, Error *error) {
    sampler_flush(sampler);
    sampler->reservation = reservation;
    sampler->budget = (Budget){0};
    if (fit_memory(sampler, false, error)) return true;
    sampler_flush(sampler);
    return false;
}

static bool schedule_requests(Sampler *sampler, Error *error) {
    bool is_cached = has_cache(sampler);
    sampler->scheduler.is_shared = sampler->requests.count > 1 || sampler->reservation.context;
    if (is_cached && sampler->requests.items[sampler->requests.count - 1]->is_scheduled) return true;
    if (!fit_memory(sampler, is_cached, error)) return false;
    for (size_t i = 0; i < sampler->requests.count; i++) {
        Request *request = sampler->requests.items[i];
        if (!request->is_scheduled)
            scheduler_add(&sampler->scheduler, request->prompts, request->prompt_count);
        request->is_scheduled = true;
    }
    return true;
}

// The turn goes to the adapter that has waited longest.
static const Request *next_turn(Sampler *sampler) {
    const Request *chosen = sampler->requests.items[0];
    for (size_t i = 1; i < sampler->requests.count; i++)
        if (sampler->requests.items[i]->last_turn < chosen->last_turn) chosen = sampler->requests.items[i];
    sampler->turn = chosen->id;
    sampler->turn_steps = 0;
    return chosen;
}

static void end_turn(Sampler *sampler, const Adapter *adapter) {
    sampler->turns++;
    sampler->turn = 0;
    for (size_t i = 0; i < sampler->requests.count; i++)
        if (sampler->requests.items[i]->adapter == adapter)
            sampler->requests.items[i]->last_turn = sampler->turns;
}

static const Request *present_turn(Sampler *sampler) {
    const Request *request = find_request(sampler, sampler->turn);
    return request ? request : next_turn(sampler);
}

// Has the scheduler fill in a step, and returns a request with its adapter. NULL if no adapter has one now.
static const Request *schedule_step(Sampler *sampler) {
    Scheduler *scheduler = &sampler->scheduler;
    for (int64_t first_turn = sampler->turns;;) {
        const Request *request = present_turn(sampler);
        if (request->last_turn > first_turn) return NULL;
        uint64_t variant = adapter_variant(request->adapter);
        if (!sampler->unread_count) speculation_draft(&sampler->speculation, scheduler, variant);
        bool has_step = scheduler_next(scheduler, variant);
        if (!has_step || !scheduler->paused || ++sampler->turn_steps == TURN_STEPS)
            end_turn(sampler, request->adapter);
        if (has_step) return request;
    }
}

static void note_picks(Sampler *sampler, Unread *unread) {
    const Step *step = &sampler->scheduler.step;
    StepShape shape = sampler->batch.shape;
    sampler->speculation.mtp_step += shape.with_mtp;
    unread->awaited.count = 0;
    Timing *timing = &unread->timing;
    *timing = (Timing){shape.variant,
                       (int)step->chunks.count,
                       .drafter = shape.mtp_drafts ? DRAFTER_MTP : DRAFTER_SIBLINGS,
                       .is_decoding = step->picks.count == step->chunks.count,
                       .is_stalled = sampler->runner.is_pipelined && sampler->unread_count == 1,
                       .with_mtp = shape.with_mtp};
    Speculate highest_mode = SPECULATE_NEVER;
    for (const Chunk *chunk = step->chunks.items; chunk < ARRAY_END(step->chunks); chunk++) {
        highest_mode = MAX(highest_mode, chunk->sequence->prompt->request->speculate);
        timing->drafts += chunk->drafts;
        timing->is_decoding &= chunk->count == 1;
    }
    timing->is_auto = highest_mode == SPECULATE_AUTO;
    for (const Pick *pick = step->picks.items; pick < ARRAY_END(step->picks); pick++) {
        const Chunk *chunk = &step->chunks.items[pick->chunk];
        ARRAY_PUSH(unread->awaited, (Awaited){pick->sequence, pick->sequence->slot});
        if (pick->sequence == chunk->sequence) pick->sequence->state_step = sampler->speculation.mtp_step;
    }
}

static bool queue_step(Sampler *sampler, const Adapter *adapter, Error *error) {
    Runner *runner = &sampler->runner;
    Homes homes = {&runner->model->mesh, sampler->budget.homes, sampler->budget.size.pages,
                   sampler->budget.size};
    Unread *unread = &sampler->unread[sampler->unread_count++];
    batch_fill(&sampler->batch, &sampler->scheduler.step, runner->model, homes, runner->is_pipelined);
    note_picks(sampler, unread);
    sampler->rows += sampler->batch.shape.rows.rows;
    carry_timing(sampler, unread);
    bool ok = runner_launch(runner, &unread->queued, &sampler->batch, adapter, sampler->slice, error);
    unread->timing.is_typical = unread->queued.is_typical;
    sampler->unread[0].timing.is_typical &= unread->queued.is_typical; // since this launch delays its reading
    return ok;
}

// Whether the next step can be queued before the one in flight is read.
static bool can_look_ahead(Sampler *sampler) {
    return sampler->runner.is_pipelined && sampler->unread_count == 1 && !sampler->unread->timing.drafts &&
           !speculation_is_due(&sampler->speculation, &sampler->scheduler,
                               adapter_variant(present_turn(sampler)->adapter));
}

static bool refuse_too_long(const Sampler *sampler, Error *error) {
    const Model *model = sampler->runner.model;
    int tokens = sampler->budget.size.pages * PAGE_ROWS;
    return FAIL(
        error,
        "out of %s memory: sampling needs a cache of over %d tokens (%.3g GiB) for one sequence; lower "
        "max_tokens or shorten the prompts",
        model->device.backend->name, tokens, GIB(tokens * model_state_bytes(model, STATE_PER_TOKEN)));
}

// The caller's time between slices counts as far as a step in flight could have hidden it.
static void resume_clock(Sampler *sampler) {
    double away = clock_seconds() - sampler->left_at;
    sampler->read_at += away - (sampler->runner.is_pipelined ? MIN(away, sampler->step_seconds) : 0);
}

static bool run_slice(Sampler *sampler, Error *error) {
    resume_clock(sampler);
    for (bool is_over = false; !is_over;) {
        const Request *request =
            !sampler->unread_count || can_look_ahead(sampler) ? schedule_step(sampler) : NULL;
        if (sampler->scheduler.too_long) return refuse_too_long(sampler, error);
        if (!request)
            is_over = !sampler->unread_count || read_step(sampler, error);
        else if (!queue_step(sampler, request->adapter, error))
            return false;
    }
    sampler->left_at = clock_seconds();
    return world_agree(!sampler->has_failed, error);
}

bool sampler_advance(Sampler *sampler, double seconds, Error *error) {
    sampler->draws.count = 0;
    if (!sampler->requests.count) return true;
    sampler->slice = (TimeSlice){sampler->slice.number % INT32_MAX + 1, clock_seconds() + seconds};
    sampler->has_failed = false;
    if (schedule_requests(sampler, error) && run_slice(sampler, error)) {
        free_ended_requests(sampler);
        return true;
    }
    sampler_abort_all(sampler);
    sampler_flush(sampler);
    return false;
}
