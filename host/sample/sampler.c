#include "host/sample/sampler.h"

#include "host/base/name_map.h"
#include "host/model/decoder.h"
#include "host/model/head.h"
#include "kernels/numbers.h"

typedef struct {
    Model *model;
    const Lora *loras;
    const SampleOptions *options;
    const Request *requests;
    Prompt *prompts; // the distinct ones
    int prompt_count;
    AllowedSets allowed;
    LayerCache *caches;
    ARRAY(Choice) choices;
    Score *scores;
} Sampler;

static void merge_equal_prompts(Sampler *s, Request *requests, const PromptTokens *given, int count) {
    NameMap seen = {0};
    for (int i = 0; i < count; i++) {
        const char *key = (const char *)given[i].tokens;
        size_t size = given[i].length * sizeof(int32_t);
        int index = name_map_get(&seen, key, size);
        if (index < 0) {
            index = s->prompt_count++;
            name_map_put(&seen, key, size, index);
            int max_tokens = MIN(s->options->max_tokens, s->model->config.max_positions - given[i].length);
            s->prompts[index] = (Prompt){given[i].tokens, given[i].length, max_tokens};
        }
        for (int sample = 0; sample < s->options->n; sample++, requests++) {
            requests->prompt = &s->prompts[index];
            ARRAY_PUSH(requests->prompt->requests, requests);
        }
    }
    name_map_free(&seen);
}

static void take_caches(Sampler *s, int pages) {
    const ModelConfig *c = &s->model->config;
    Pass pass = {s->model, &s->model->device};
    int cols =
        c->attention == ATTENTION_MLA ? c->mla.latent + c->rope_cols : 2 * c->gqa.key_heads * c->rope_cols;
    for (int layer = 0; layer < c->layers; layer++) {
        s->caches[layer].keys = pass_tensor(&pass, KEPT, pages * PAGE_ROWS, 1, cols);
        if (c->indexer.runs_in[layer])
            s->caches[layer].index_keys = pass_tensor(&pass, KEPT, pages * PAGE_ROWS, 1, c->indexer.cols);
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

// Leaves the draws in s->scores.
static void run_step(Sampler *s, const Step *step) {
    Device *device = &s->model->device;
    Mark mark = device->top;
    Pass pass = {s->model, device, s->loras, .caches = s->caches};
    if (step->copy_from.count) copy_cache_rows(&pass, step);
    rows_upload(&step->rows, &pass);
    pass.cache_rows = UPLOAD_ARRAY(device, step->cache_rows);
    Targets targets = targets_upload(device, (int)step->draw_rows.count, step->draw_rows.items,
                                     s->choices.items, &s->allowed);
    head_sample(&pass, &targets, decoder_forward(&pass, NULL));
    if (targets.count) RUN(device, download, s->scores, targets.scores, targets.count * sizeof(Score));
    workspace_return(device, KEPT, mark);
}

// The largest step within a capacity. It has sizes and no contents, so it can only be rehearsed.
static Step largest_step(const Sampler *s, Capacity capacity) {
    size_t prompt_rows = 0, requests = 0, most_requests = 0;
    Step step = {0};
    for (const Prompt *prompt = s->prompts; prompt < s->prompts + s->prompt_count; prompt++) {
        prompt_rows += prompt->length;
        requests += prompt->requests.count;
        most_requests = MAX(most_requests, prompt->requests.count);
        step.rows.max_keys = MAX(step.rows.max_keys, prompt->length + prompt->max_tokens - 1);
    }
    size_t running = MIN(requests, (size_t)capacity.running);
    step.rows.tokens.count = step.rows.positions.count = step.rows.segment_of_row.count =
        step.cache_rows.count = running + MIN(prompt_rows, (size_t)capacity.prefill_rows);
    step.rows.segments.count = running + MIN(s->prompt_count, capacity.prefill_rows);
    step.rows.pages.count = step.rows.segments.count * pages_for(step.rows.max_keys);
    step.copy_from.count = step.copy_to.count = running * (PAGE_ROWS - 1);
    step.draw_rows.count = MIN(requests, running + most_requests);
    return step;
}

static size_t bytes_for(Sampler *s, Capacity capacity) {
    Step step = largest_step(s, capacity);
    workspace_rehearse(&s->model->device);
    take_caches(s, capacity.pages);
    run_step(s, &step);
    return workspace_rehearsed(&s->model->device);
}

// Shrinks the steps until they leave half of the memory to the cache, then gives the cache what it can use.
static bool choose_capacity(Sampler *s, Capacity *chosen, Error *error) {
    Device *device = &s->model->device;
    int prompts = s->prompt_count, least = scheduler_least_pages(s->prompts, prompts);
    Capacity c = {.prefill_rows = device->batch_rows / 2, .running = device->head_rows};
    c.pages = scheduler_most_pages(s->prompts, prompts, c.running);
    if (!workspace_fits(device, bytes_for(s, c))) {
        size_t room = workspace_room(device);
        for (c.pages = least; c.prefill_rows > 1 && bytes_for(s, c) > room / 2; c.prefill_rows /= 2)
            c.running = MIN(c.running, c.prefill_rows / 2);
        if (bytes_for(s, c) > room)
            return FAIL(error,
                        "out of %s memory: sampling needs %.3g GiB and %.3g GiB are free; lower max_tokens "
                        "or shorten the prompts",
                        device->backend->name, GIB(bytes_for(s, c)), GIB(room));
        for (int too_many = scheduler_most_pages(s->prompts, prompts, c.running) + 1;
             too_many - c.pages > 1;) {
            Capacity more = c;
            more.pages += (too_many - c.pages) / 2;
            *(bytes_for(s, more) <= room ? &c.pages : &too_many) = more.pages;
        }
    }
    *chosen = c;
    return workspace_begin(device, bytes_for(s, c), "sampling", error);
}

static void prepare_draws(Sampler *s, const Step *step) {
    s->choices.count = 0;
    for (size_t i = 0; i < step->drawing.count; i++) {
        const Request *request = step->drawing.items[i];
        uint64_t bits =
            noise_bits(noise_bits(s->options->seed, request - s->requests), request->tokens.count);
        Choice choice = s->options->choice;
        choice.allowed_set = s->options->allowed_count ? 0 : -1;
        choice.uniform = (float)(bits >> 40) * 0x1p-24f;
        ARRAY_PUSH(s->choices, choice);
    }
    s->scores = memory_resize(s->scores, s->choices.count, sizeof(Score));
}

static bool record_draws(const Sampler *s, const Step *step, Error *error) {
    for (size_t i = 0; i < step->drawing.count; i++) {
        Request *request = step->drawing.items[i];
        if (!isfinite(s->scores[i].logp)) return FAIL(error, "the model's logits aren't finite");
        ARRAY_PUSH(request->tokens, s->scores[i].token);
        ARRAY_PUSH(request->logp, s->scores[i].logp);
        request->stopped =
            stops_reached(&s->options->stops, request->tokens.items, (int)request->tokens.count);
    }
    return true;
}

static bool run_requests(Sampler *s, Error *error) {
    Capacity capacity;
    if (!choose_capacity(s, &capacity, error)) return false;
    take_caches(s, capacity.pages);
    Scheduler scheduler = scheduler_create(s->prompts, s->prompt_count, capacity);
    bool healthy = true;
    while (healthy && scheduler_next(&scheduler)) {
        prepare_draws(s, &scheduler.step);
        run_step(s, &scheduler.step);
        healthy = device_wait(&s->model->device, error) && record_draws(s, &scheduler.step, error);
    }
    scheduler_free(&scheduler);
    return healthy;
}

bool sample_completions(Request *requests, Model *model, const Adapter *adapter, const PromptTokens *prompts,
                        int prompt_count, const SampleOptions *options, Error *error) {
    if (!prompt_count) return true;
    Sampler s = {model,    adapter ? adapter->loras : NULL, options,
                 requests, NEW(Prompt, prompt_count),       .caches = NEW(LayerCache, model->config.layers)};
    merge_equal_prompts(&s, requests, prompts, prompt_count);
    if (options->allowed_count)
        allowed_sets_add(&s.allowed, model->config.vocabulary, options->allowed, options->allowed_count);
    bool sampled = run_requests(&s, error);
    for (int i = 0; i < s.prompt_count; i++) free(s.prompts[i].requests.items);
    free(s.prompts);
    free(s.allowed.words.items);
    free(s.caches);
    free(s.choices.items);
    free(s.scores);
    return sampled;
}

void request_free(Request *request) {
    free(request->tokens.items);
    free(request->logp.items);
}
