#include "host/sample/sampler.h"

#include <math.h>
#include <string.h>

#include "host/base/clock.h"
#include "host/dist/world.h"

enum { TURN_STEPS = 16 }; // of one adapter while others wait; a replay pays off only in a run of steps

Sampler *sampler_create(Model *model) {
    Sampler *sampler = NEW(Sampler, 1);
    sampler->runner = runner_create(model);
    sampler->scheduler.pool = &sampler->runner.pool;
    return sampler;
}

void sampler_free(Sampler *sampler) {
    sampler_abort_all(sampler);
    scheduler_free(&sampler->scheduler);
    runner_free(&sampler->runner);
    free(sampler->orders.items);
    free(sampler->draws.items);
    free(sampler);
}

static bool is_reserved(const Sampler *sampler) {
    return sampler->reservation.context > 0;
}

static bool is_within(const Order *order, Reservation reservation) {
    for (const Prompt *prompt = order->prompts; prompt < order->prompts + order->prompt_count; prompt++)
        if (prompt->length + prompt->max_tokens > reservation.context ||
            prompt->requests.count > (size_t)reservation.n)
            return false;
    return true;
}

int64_t sampler_submit(Sampler *sampler, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                       const SampleOptions *options, Error *error) {
    Share replica = sampler->runner.model->mesh.sequences;
    sampler->rotation = sampler->orders.count ? (sampler->rotation + 1) % replica.count : 0;
    replica.index = (replica.index + sampler->rotation) % replica.count;
    Order *order = order_create(sampler->runner.model, adapter, prompts, prompt_count, options, replica);
    if (is_reserved(sampler) && !is_within(order, sampler->reservation)) {
        order_free(order);
        error_set(error, "the sampler is sized for %d completions of a prompt, and %d tokens of each",
                  sampler->reservation.n, sampler->reservation.context);
        return 0;
    }
    order->id = ++sampler->last_id;
    order->last_turn = sampler->turns;
    ARRAY_PUSH(sampler->orders, order);
    return order->id;
}

static int compare_id(const void *id, const void *order) {
    int64_t wanted = *(const int64_t *)id, found = (*(Order *const *)order)->id;
    return (wanted > found) - (wanted < found);
}

static Order *find_order(const Sampler *sampler, int64_t id) {
    if (!sampler->orders.count) return NULL;
    Order **found = bsearch(&id, sampler->orders.items, sampler->orders.count,
                            ARRAY_ITEM_SIZE(sampler->orders), compare_id);
    return found ? *found : NULL;
}

static void free_ended_orders(Sampler *sampler) {
    size_t kept = 0;
    for (size_t i = 0; i < sampler->orders.count; i++) {
        Order *order = sampler->orders.items[i];
        if (order->unfinished) {
            sampler->orders.items[kept++] = order;
            continue;
        }
        if (kept == i) scheduler_sweep(&sampler->scheduler);
        order_free(order);
    }
    sampler->orders.count = kept;
}

static void stop_order(Order *order) {
    for (int i = 0; i < order->request_count; i++) order->requests[i].stopped = true;
    order->unfinished = 0;
}

void sampler_abort(Sampler *sampler, int64_t id) {
    Order *order = find_order(sampler, id);
    if (order) stop_order(order);
    free_ended_orders(sampler);
}

void sampler_abort_all(Sampler *sampler) {
    for (size_t i = 0; i < sampler->orders.count; i++) stop_order(sampler->orders.items[i]);
    free_ended_orders(sampler);
}

static void unschedule_orders(Sampler *sampler) {
    scheduler_clear(&sampler->scheduler);
    for (size_t i = 0; i < sampler->orders.count; i++) sampler->orders.items[i]->is_scheduled = false;
}

void sampler_flush(Sampler *sampler) {
    unschedule_orders(sampler);
    page_pool_free(&sampler->runner.pool);
}

static Load load_of_reservation(const Sampler *sampler) {
    Reservation reservation = sampler->reservation;
    StepLimits best = runner_best_limits(&sampler->runner);
    size_t prompts = best.running + 1; // that a step can draw for
    return (Load){prompts,
                  best.prefill_rows,
                  best.running,
                  reservation.n,
                  reservation.context,
                  .allowed_words = prompts * (sampler->runner.model->config.vocabulary / 32 + 1),
                  .with_likeliest = true,
                  .least_pages = pages_for(reservation.context) + 1,
                  .most_pages = pages_for(reservation.cache_tokens),
                  .remedy = "lower context="};
}

static Load load_of_orders(const Sampler *sampler) {
    Load load = {.may_grow = true, .remedy = "lower max_tokens or shorten the prompts"};
    ARRAY(Prompt *) all = {0}, own = {0};
    for (size_t i = 0; i < sampler->orders.count; i++) {
        Order *order = sampler->orders.items[i];
        load.prompt_rows += order->drawn;
        load.requests += order->request_count;
        load.allowed_words += order->allowed.words.count;
        load.with_likeliest |= order->with_likeliest;
        for (Prompt *prompt = order->prompts; prompt < order->prompts + order->prompt_count; prompt++) {
            load.prompt_rows += prompt->length;
            load.most_requests = MAX(load.most_requests, prompt->requests.count);
            load.keys = MAX(load.keys, (size_t)prompt->length + prompt->max_tokens - 1);
            ARRAY_PUSH(all, prompt);
        }
        for (int at = 0; at < order->own_count; at++) ARRAY_PUSH(own, &order->prompts[order->first_own + at]);
    }
    load.prompts = all.count;
    load.least_pages = scheduler_least_pages(all.items, all.count);
    int running = runner_best_limits(&sampler->runner).running;
    load.most_pages = (int)world_max(scheduler_most_pages(own.items, own.count, running));
    free(all.items);
    free(own.items);
    return load;
}

static void add_adapter(Load *load, const Adapter *adapter) {
    for (size_t i = 0; i < load->adapters.count; i++)
        if (load->adapters.items[i] == adapter) return;
    ARRAY_PUSH(load->adapters, adapter);
}

// Makes sure of a cache and of room for the steps, and hands the scheduler the orders that it lacks.
static bool schedule_orders(Sampler *sampler, Error *error) {
    Scheduler *scheduler = &sampler->scheduler;
    Load load = is_reserved(sampler) ? load_of_reservation(sampler) : load_of_orders(sampler);
    for (size_t i = 0; i < sampler->orders.count; i++) add_adapter(&load, sampler->orders.items[i]->adapter);
    if (!sampler->orders.count) add_adapter(&load, NULL);
    bool is_ready = is_reserved(sampler) && runner_can_carry(&sampler->runner, &load, scheduler->limits);
    if (!is_ready) {
        unschedule_orders(sampler);
        StepLimits limits = runner_best_limits(&sampler->runner);
        is_ready = runner_prepare(&sampler->runner, &load, &limits, error);
        if (is_ready) scheduler->limits = limits;
    }
    free(load.adapters.items);
    for (size_t i = 0; is_ready && i < sampler->orders.count; i++) {
        Order *order = sampler->orders.items[i];
        for (int at = 0; !order->is_scheduled && at < order->own_count; at++)
            scheduler_add(scheduler, &order->prompts[order->first_own + at]);
        order->is_scheduled = true;
    }
    scheduler_sweep(scheduler);
    return is_ready;
}

bool sampler_reserve(Sampler *sampler, Reservation reservation, Error *error) {
    sampler_flush(sampler);
    sampler->reservation = reservation;
    return schedule_orders(sampler, error);
}

// The order's row among the step's allowed sets, or -1. An order's requests draw side by side.
static int add_allowed_set(AllowedSets *sets, const Order *order, const Order *previous) {
    if (!order->allowed.count) return -1;
    if (order == previous) return sets->count - 1;
    for (size_t i = 0; i < order->allowed.words.count; i++)
        ARRAY_PUSH(sets->words, order->allowed.words.items[i]);
    return sets->count++;
}

// First come the requests' draws, then the padding, then a greedy draw for each that wants the likeliest.
static void prepare_draws(Runner *runner, Step *step) {
    runner->choices.count = runner->allowed.words.count = runner->allowed.count = 0;
    const Order *previous = NULL;
    for (size_t i = 0; i < step->draw_rows.count; i++) {
        const Request *request = step->drawing.items[MIN(i, step->drawing.count - 1)];
        const Order *order = request->prompt->owner;
        Choice choice = order_choice(order, request);
        choice.allowed_set = add_allowed_set(&runner->allowed, order, previous);
        ARRAY_PUSH(runner->choices, choice);
        previous = order;
    }
    for (size_t i = 0; i < step->drawing.count; i++) {
        const Order *order = step->drawing.items[i]->prompt->owner;
        if (!order->with_likeliest) continue;
        Choice greedy = runner->choices.items[i];
        greedy.top_k = 1;
        ARRAY_PUSH(runner->choices, greedy);
        ARRAY_PUSH(step->draw_rows, step->draw_rows.items[i]);
    }
}

static void record_draws(Sampler *sampler, const Step *step, size_t next_greedy) {
    const Score *scores = sampler->runner.scores; // NULL if nothing has been drawn on this rank
    for (size_t i = 0; i < step->drawing.count; i++) {
        Request *request = step->drawing.items[i];
        const Order *order = request->prompt->owner;
        Score drawn = scores[i], likeliest = order->with_likeliest ? scores[next_greedy++] : drawn;
        bool is_finite = isfinite(drawn.logp);
        ARRAY_PUSH(request->tokens, drawn.token);
        request->stopped =
            !is_finite || stops_reached(&order->stops, request->tokens.items, (int)request->tokens.count);
        Ending ending = !is_finite                     ? NOT_FINITE
                        : request->stopped             ? STOPPED
                        : request_is_finished(request) ? AT_LENGTH
                                                       : GOES_ON;
        ARRAY_PUSH(sampler->draws, (Draw){order->id, (int32_t)(request - order->requests), ending,
                                          drawn.token, likeliest.token, drawn.logp, likeliest.logp});
    }
}

static bool run_step(Sampler *sampler, const Adapter *adapter, int most_rows, Error *error) {
    Model *model = sampler->runner.model;
    Step *step = &sampler->scheduler.step;
    // Replicas that share experts need equal rows.
    if (model->mesh.groups[GROUP_FEED].place.count > 1) scheduler_pad(&sampler->scheduler, most_rows);
    size_t first_greedy = step->draw_rows.count;
    prepare_draws(&sampler->runner, step);
    if (step->rows.tokens.count) runner_run(&sampler->runner, step, adapter);
    if (!device_wait(&model->device, error)) return false;
    record_draws(sampler, step, first_greedy);
    return true;
}

// The turn goes to the adapter that has waited longest. All replicas agree, since they may share experts.
static const Order *next_turn(Sampler *sampler) {
    const Order *chosen = sampler->orders.items[0];
    for (size_t i = 1; i < sampler->orders.count; i++)
        if (sampler->orders.items[i]->last_turn < chosen->last_turn) chosen = sampler->orders.items[i];
    sampler->turn = chosen->id;
    sampler->turn_steps = 0;
    return chosen;
}

static void end_turn(Sampler *sampler, const Adapter *adapter) {
    sampler->turns++;
    sampler->turn = 0;
    for (size_t i = 0; i < sampler->orders.count; i++)
        if (sampler->orders.items[i]->adapter == adapter)
            sampler->orders.items[i]->last_turn = sampler->turns;
}

static bool run_slice(Sampler *sampler, double seconds, Error *error) {
    enum { GO_ON, LATE, FAILED };
    double deadline = clock_seconds() + seconds;
    for (int64_t last_busy_turn = sampler->turns;;) {
        const Order *order = find_order(sampler, sampler->turn);
        if (!order) order = next_turn(sampler);
        if (order->last_turn > last_busy_turn) return true; // no adapter has a step left
        scheduler_next(&sampler->scheduler, adapter_variant(order->adapter));
        int most_rows = (int)world_max((int64_t)sampler->scheduler.step.rows.tokens.count);
        if (!most_rows || ++sampler->turn_steps == TURN_STEPS) end_turn(sampler, order->adapter);
        if (!most_rows) continue;
        last_busy_turn = sampler->turns;
        bool ok = run_step(sampler, order->adapter, most_rows, error);
        int64_t state = world_max(!ok ? FAILED : clock_seconds() >= deadline ? LATE : GO_ON);
        if (state != GO_ON) return state == LATE || world_agree(ok, error);
    }
}

// Gives every rank the other replicas' draws. A replica's first rank speaks for it.
static void share_draws(Sampler *sampler) {
    bool speaks = sampler->runner.model->mesh.groups[GROUP_TENSOR].place.index == 0;
    size_t *sizes = NEW(size_t, world_size()), count = 0;
    Draw *all = world_gather(sampler->draws.items, speaks ? sampler->draws.count * sizeof(Draw) : 0, sizes);
    for (int rank = 0; rank < world_size(); rank++) count += sizes[rank] / sizeof(Draw);
    free(sizes);
    free(sampler->draws.items);
    sampler->draws.items = all;
    sampler->draws.count = sampler->draws.capacity = count;
}

bool sampler_advance(Sampler *sampler, double seconds, Error *error) {
    sampler->draws.count = 0;
    if (!sampler->orders.count) return true;
    bool is_ready =
        sampler->orders.items[sampler->orders.count - 1]->is_scheduled && runner_has_cache(&sampler->runner);
    if (!(is_ready || schedule_orders(sampler, error)) || !run_slice(sampler, seconds, error)) {
        sampler_abort_all(sampler);
        sampler_flush(sampler);
        return false;
    }
    if (sampler->runner.model->mesh.sequences.count > 1) share_draws(sampler);
    for (size_t i = 0; i < sampler->draws.count; i++) {
        Order *order = find_order(sampler, sampler->draws.items[i].order);
        order->drawn++;
        order->unfinished -= sampler->draws.items[i].ending != GOES_ON;
    }
    free_ended_orders(sampler);
    return true;
}
