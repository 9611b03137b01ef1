#include "host/sample/sampler.h"

#include "host/base/name_map.h"
#include "host/dist/world.h"
#include "host/model/decoder.h"
#include "host/model/head.h"
#include "kernels/numbers.h"

// What the launches of a step depend on. Steps of one shape differ only in what they upload.
typedef struct {
    size_t rows, segments, pages, copies, draws, max_rows, max_keys;
} StepShape;

// One call of sampler_run.
typedef struct {
    Sampler *sampler;
    Device *device;
    const SampleOptions *options;
    const Request *requests;
    Prompt *prompts; // the distinct ones
    int prompt_count;
    Prompt *own; // this replica's run of them
    int own_count;
    AllowedSets allowed;
    ARRAY(Choice) choices;
    Score *scores;
    StepShape shape;
    int repeats; // of that shape, in a row
} Call;

Sampler *sampler_create(Model *model, Adapter *adapter) {
    Sampler *sampler = NEW(Sampler, 1);
    *sampler = (Sampler){model_retain(model), adapter ? adapter_retain(adapter) : NULL,
                         .caches = NEW(LayerCache, model->config.layers)};
    return sampler;
}

void sampler_free(Sampler *sampler) {
    page_pool_free(&sampler->pool);
    free(sampler->caches);
    if (sampler->adapter) adapter_release(sampler->adapter);
    model_release(sampler->model);
    free(sampler);
}

static void merge_equal_prompts(Call *call, Request *requests, const PromptTokens *given, int count) {
    NameMap seen = {0};
    for (int i = 0; i < count; i++) {
        const char *key = (const char *)given[i].tokens;
        size_t size = given[i].length * sizeof(int32_t);
        int index = name_map_get(&seen, key, size);
        if (index < 0) {
            index = call->prompt_count++;
            name_map_put(&seen, key, size, index);
            int room = call->sampler->model->config.max_positions - given[i].length;
            call->prompts[index] =
                (Prompt){given[i].tokens, given[i].length, MIN(call->options->max_tokens, room)};
        }
        for (int sample = 0; sample < call->options->n; sample++, requests++) {
            requests->prompt = &call->prompts[index];
            ARRAY_PUSH(requests->prompt->requests, requests);
        }
    }
    name_map_free(&seen);
    Share share = call->sampler->model->mesh.sequences;
    call->own = call->prompts + share_start(share, call->prompt_count);
    call->own_count = share_size(share, call->prompt_count);
}

static int key_cols(const Model *model) {
    const ModelConfig *c = &model->config;
    return c->attention == ATTENTION_MLA ? c->mla.latent + c->rope_cols
                                         : 2 * c->gqa.key_heads / model->mesh.sizes.tp * c->rope_cols;
}

size_t cache_bytes_per_token(const Model *model) {
    size_t cols = 0;
    for (int layer = 0; layer < model->config.layers; layer++)
        cols += key_cols(model) + (model->config.indexer.runs_in[layer] ? model->config.indexer.cols : 0);
    return cols * dtype_size(model->device.backend->activation_type);
}

// The cache is the first thing in the workspace, so the same number of pages always lands in the same place.
static void take_caches(const Call *call, int pages) {
    const ModelConfig *c = &call->sampler->model->config;
    Pass pass = {call->sampler->model, call->device};
    int rows = (pages + 1) * PAGE_ROWS; // a page more, for padding
    for (int layer = 0; layer < c->layers; layer++) {
        LayerCache *cache = &call->sampler->caches[layer];
        cache->keys = pass_tensor(&pass, KEPT, rows, 1, key_cols(pass.model));
        if (c->indexer.runs_in[layer]) cache->index_keys = pass_tensor(&pass, KEPT, rows, 1, c->indexer.cols);
    }
}

static void copy_cache_rows(const Pass *pass, const Step *step) {
    Device *device = pass->device;
    const int32_t *from = UPLOAD_ARRAY(device, step->copy_from), *to = UPLOAD_ARRAY(device, step->copy_to);
    for (int i = 0; i < 2 * pass->model->config.layers; i++) {
        Tensor cache = i % 2 ? pass->caches[i / 2].index_keys : pass->caches[i / 2].keys;
        if (!tensor_present(cache)) continue;
        Mark mark = device->top;
        Tensor rows = pass_tensor(pass, TEMPORARY, (int)step->copy_from.count, 1, cache.cols);
        RUN(device, gather_rows, rows, cache, from);
        RUN(device, scatter_rows, cache, rows, to);
        workspace_return(device, TEMPORARY, mark);
    }
}

static bool can_replay(const Call *call) {
    return call->device->backend->ops->record && call->sampler->model->mesh.sizes.ranks == 1;
}

// Where the back end can, a shape's second step in a row is recorded, and it and the later ones are replays.
static void run_model(Call *call, Pass *pass, const Targets *targets, const Step *step) {
    const Rows *rows = &step->rows;
    StepShape shape = {rows->tokens.count,    rows->segments.count, rows->pages.count, step->copy_from.count,
                       step->draw_rows.count, rows->max_rows,       rows->max_keys};
    Backend *backend = call->device->backend;
    bool replayable = can_replay(call) && !call->device->rehearsing;
    call->repeats = replayable && memcmp(&shape, &call->shape, sizeof shape) == 0 ? call->repeats + 1 : 0;
    if (replayable) call->shape = shape;
    if (call->repeats == 1) backend->ops->record(backend);
    if (call->repeats <= 1) head_sample(pass, targets, decoder_forward(pass, NULL));
    if (call->repeats >= 1) backend->ops->replay(backend);
}

// Leaves the draws in call->scores.
static void run_step(Call *call, const Step *step) {
    const Sampler *sampler = call->sampler;
    Device *device = call->device;
    Mark mark = device->top;
    Pass pass = {sampler->model, device, sampler->adapter ? sampler->adapter->loras : NULL,
                 .caches = sampler->caches};
    if (step->copy_from.count) copy_cache_rows(&pass, step);
    rows_upload(&step->rows, &pass);
    pass.cache_rows = UPLOAD_ARRAY(device, step->cache_rows);
    Targets targets = targets_upload(device, (int)step->draw_rows.count, step->draw_rows.items,
                                     call->choices.items, &call->allowed);
    run_model(call, &pass, &targets, step);
    if (targets.count) RUN(device, download, call->scores, targets.scores, targets.count * sizeof(Score));
    workspace_return(device, KEPT, mark);
}

// The largest step within the limits. It has sizes and no contents, so it can only be rehearsed.
static Step largest_step(const Call *call, StepLimits limits) {
    size_t prompt_rows = 0, requests = 0, most_requests = 0, keys = 0;
    for (const Prompt *prompt = call->prompts; prompt < call->prompts + call->prompt_count; prompt++) {
        prompt_rows += prompt->length;
        requests += prompt->requests.count;
        most_requests = MAX(most_requests, prompt->requests.count);
        keys = MAX(keys, (size_t)prompt->length + prompt->max_tokens - 1);
    }
    size_t running = round_up(MIN(requests, (size_t)limits.running), limits.steady ? STEADY_ROWS : 1);
    Step step = {.rows.max_keys = (int)round_up(keys, limits.steady ? STEADY_KEYS : 1)};
    Rows *rows = &step.rows;
    rows->tokens.count = running + MIN(prompt_rows, (size_t)limits.prefill_rows);
    rows->positions.count = rows->segment_of_row.count = step.cache_rows.count = rows->tokens.count;
    size_t sequences = running + MIN(call->prompt_count, limits.prefill_rows);
    rows->segments.count = rows->tokens.count; // a row of padding is a segment, with one page
    rows->pages.count = sequences * pages_for(rows->max_keys) + rows->tokens.count;
    step.copy_from.count = step.copy_to.count = running * (PAGE_ROWS - 1);
    step.draw_rows.count = running + most_requests;
    return step;
}

static size_t bytes_for(Call *call, StepLimits limits, int pages) {
    Step step = largest_step(call, limits);
    workspace_rehearse(call->device);
    take_caches(call, pages);
    run_step(call, &step);
    return world_max((int64_t)workspace_rehearsed(call->device));
}

// Shrinks the steps until they leave half of the room to the cache, then gives the cache what it can use.
static bool fit_in_room(Call *call, StepLimits *limits, int *pages, size_t room, Error *error) {
    int fitting = scheduler_least_pages(call->prompts, call->prompt_count);
    for (; limits->prefill_rows > 1 && bytes_for(call, *limits, fitting) > room / 2;
         limits->prefill_rows /= 2)
        limits->running = MIN(limits->running, limits->prefill_rows / 2);
    size_t least = bytes_for(call, *limits, fitting);
    if (least > room)
        return FAIL(error,
                    "out of %s memory: sampling needs %.3g GiB and %.3g GiB are free; lower max_tokens or "
                    "shorten the prompts",
                    call->device->backend->name, GIB(least), GIB(room));
    for (int too_many = *pages + 1; too_many - fitting > 1;) {
        int middle = fitting + (too_many - fitting) / 2;
        *(bytes_for(call, *limits, middle) <= room ? &fitting : &too_many) = middle;
    }
    *pages = fitting;
    return true;
}

// Keeps the cache of the last call if it is still valid and large enough. A new one gets twice what this call
// needs, where that fits, so that growing episodes seldom lose it.
static bool prepare_cache(Call *call, StepLimits *limits, Error *error) {
    Sampler *sampler = call->sampler;
    Device *device = call->device;
    int pages = (int)world_max(scheduler_most_pages(call->own, call->own_count, limits->running));
    pages = MAX(pages, scheduler_least_pages(call->prompts, call->prompt_count));
    size_t bytes = 2 * bytes_for(call, *limits, pages);
    bool roomy = pages < INT32_MAX / PAGE_ROWS / 2 && workspace_fits(device, bytes);
    if (!roomy) {
        if (!fit_in_room(call, limits, &pages, workspace_room(device), error)) return false;
        bytes = bytes_for(call, *limits, pages);
    }
    bool usable = sampler->epoch == device->epoch && sampler->pool.count >= pages &&
                  bytes_for(call, *limits, sampler->pool.count) <= device->workspace_bytes;
    if (!world_max(!usable)) {
        device->top = (Mark){0};
    } else {
        page_pool_free(&sampler->pool);
        if (!world_agree(workspace_begin(device, bytes, "sampling", error), error)) return false;
        sampler->pool = page_pool_create(roomy ? 2 * pages : pages);
        sampler->epoch = device->epoch;
    }
    take_caches(call, sampler->pool.count);
    return true;
}

static void prepare_draws(Call *call, const Step *step) {
    call->choices.count = 0;
    for (size_t i = 0; i < step->draw_rows.count; i++) {
        const Request *request = step->drawing.items[MIN(i, step->drawing.count - 1)];
        uint64_t bits =
            noise_bits(noise_bits(call->options->seed, request - call->requests), request->tokens.count);
        Choice choice = call->options->choice;
        choice.allowed_set = call->allowed.count - 1;
        choice.uniform = (float)(bits >> 40) * 0x1p-24f;
        ARRAY_PUSH(call->choices, choice);
    }
    call->scores = memory_resize(call->scores, call->choices.count, sizeof(Score));
}

static bool record_draws(const Call *call, const Step *step, Error *error) {
    for (size_t i = 0; i < step->drawing.count; i++) {
        Request *request = step->drawing.items[i];
        if (!isfinite(call->scores[i].logp)) return FAIL(error, "the model's logits aren't finite");
        ARRAY_PUSH(request->tokens, call->scores[i].token);
        ARRAY_PUSH(request->logp, call->scores[i].logp);
        request->stopped =
            stops_reached(&call->options->stops, request->tokens.items, (int)request->tokens.count);
    }
    return true;
}

static bool run_requests(Call *call, Error *error) {
    Device *device = call->device;
    StepLimits limits = {device->batch_rows / 2, device->head_rows, .steady = can_replay(call)};
    if (!prepare_cache(call, &limits, error)) return false;
    Scheduler scheduler = scheduler_create(call->own, call->own_count, &call->sampler->pool, limits);
    const Step *step = &scheduler.step;
    bool in_step = call->sampler->model->mesh.groups[GROUP_FEED].place.count > 1, healthy = true;
    while (healthy) {
        int most_rows = (int)world_max(scheduler_next(&scheduler) ? (int64_t)step->rows.tokens.count : 0);
        if (!most_rows) break;
        if (in_step) scheduler_pad(&scheduler, most_rows); // replicas that share experts need equal rows
        prepare_draws(call, step);
        if (step->rows.tokens.count) run_step(call, step);
        healthy = world_agree(device_wait(device, error) && record_draws(call, step, error), error);
    }
    scheduler_free(&scheduler);
    if (!healthy) page_pool_free(&call->sampler->pool);
    return healthy;
}

// Gives every rank the other replicas' completions. A replica's first rank speaks for it. Replicas hold runs
// of the prompts, so the draws arrive in the order of the prompts and their requests.
static void share_completions(const Call *call) {
    typedef struct {
        int32_t token;
        float logp;
        int32_t is_last, stopped;
    } Draw;
    ARRAY(Draw) own = {0};
    bool speaks = call->sampler->model->mesh.groups[GROUP_TENSOR].place.index == 0;
    for (const Prompt *prompt = call->own; speaks && prompt < call->own + call->own_count; prompt++) {
        for (size_t i = 0; i < prompt->requests.count; i++) {
            const Request *r = prompt->requests.items[i];
            for (size_t at = 0; at < r->tokens.count; at++)
                ARRAY_PUSH(own, (Draw){r->tokens.items[at], r->logp.items[at], at + 1 == r->tokens.count,
                                       r->stopped});
        }
    }
    Draw *all = world_gather(own.items, own.count * sizeof(Draw), NULL), *next = all;
    for (const Prompt *prompt = call->prompts; prompt < call->prompts + call->prompt_count; prompt++) {
        for (size_t i = 0; i < prompt->requests.count; i++) {
            Request *r = prompt->requests.items[i];
            r->tokens.count = r->logp.count = 0;
            r->stopped = next->stopped;
            do {
                ARRAY_PUSH(r->tokens, next->token);
                ARRAY_PUSH(r->logp, next->logp);
            } while (!next++->is_last);
        }
    }
    free(own.items);
    free(all);
}

bool sampler_run(Sampler *sampler, Request *requests, const PromptTokens *prompts, int prompt_count,
                 const SampleOptions *options, Error *error) {
    if (!prompt_count) return true;
    Call call = {sampler, &sampler->model->device, options, requests, NEW(Prompt, prompt_count)};
    merge_equal_prompts(&call, requests, prompts, prompt_count);
    if (options->allowed_count)
        allowed_sets_add(&call.allowed, sampler->model->config.vocabulary, options->allowed,
                         options->allowed_count);
    bool sampled = run_requests(&call, error);
    if (sampled && sampler->model->mesh.sequences.count > 1) share_completions(&call);
    for (int i = 0; i < call.prompt_count; i++) free(call.prompts[i].requests.items);
    free(call.prompts);
    free(call.allowed.words.items);
    free(call.choices.items);
    free(call.scores);
    return sampled;
}

void request_free(Request *request) {
    free(request->tokens.items);
    free(request->logp.items);
}
