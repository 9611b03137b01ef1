#include "host/sample/scheduler.h"

#include <string.h>

static int shared_pages(const Prompt *prompt) {
    return prompt->length / PAGE_ROWS;
}

// The pages that a request adds to its prompt's full ones. Its last token never enters the cache.
static int own_pages(const Prompt *prompt) {
    return prompt->max_tokens > 1 ? pages_for(prompt->length + prompt->max_tokens - 1) - shared_pages(prompt)
                                  : 0;
}

static int most_own_pages(const Prompt *prompts, int count) {
    int most = 0;
    for (int i = 0; i < count; i++) most = MAX(most, own_pages(&prompts[i]));
    return most;
}

int scheduler_least_pages(const Prompt *prompts, int count) {
    int longest = 0;
    for (int i = 0; i < count; i++) longest = MAX(longest, prompts[i].length);
    return pages_for(longest) + most_own_pages(prompts, count);
}

int scheduler_most_pages(const Prompt *prompts, int count, int running) {
    int64_t pages = 0, requests = 0;
    for (int i = 0; i < count; i++) {
        pages += pages_for(prompts[i].length);
        requests += (int64_t)prompts[i].requests.count;
    }
    pages += MIN(requests, running) * most_own_pages(prompts, count);
    return (int)MIN(pages, INT32_MAX / PAGE_ROWS);
}

Scheduler scheduler_create(Prompt *prompts, int count, PagePool *pool, StepLimits limits) {
    return (Scheduler){
        .limits = limits,
        .pool = pool,
        .prompts = prompts,
        .prompt_count = count,
        .spare_pages = most_own_pages(prompts, count),
        .step.rows.page_shift = PAGE_SHIFT,
    };
}

void scheduler_free(Scheduler *s) {
    for (int i = 0; i < s->prompt_count; i++) free(s->prompts[i].pages);
    for (size_t i = 0; i < s->running.count; i++) free(s->running.items[i]->pages);
    free(s->waiting.items);
    free(s->running.items);
    rows_free(&s->step.rows);
    free(s->step.cache_rows.items);
    free(s->step.copy_from.items);
    free(s->step.copy_to.items);
    free(s->step.drawing.items);
    free(s->step.draw_rows.items);
}

static bool is_finished(const Request *request) {
    return request->stopped || (int)request->tokens.count == request->prompt->max_tokens;
}

static int32_t cache_row(const int32_t *pages, int position) {
    return pages[position / PAGE_ROWS] * PAGE_ROWS + position % PAGE_ROWS;
}

static void leave_prompt(Scheduler *s, Prompt *prompt) {
    if (--prompt->waiting == 0) pages_return(s->pool, prompt->pages, pages_for(prompt->length));
}

static void retire_request(Scheduler *s, Request *request) {
    const Prompt *prompt = request->prompt;
    Prefix prefix = prompt->prefix;
    int cached = prompt->length + (int)request->tokens.count - 1;
    for (int page = shared_pages(prompt); page < cached / PAGE_ROWS; page++) {
        int32_t tokens[PAGE_ROWS];
        for (int i = 0, position = page * PAGE_ROWS; i < PAGE_ROWS; i++, position++)
            tokens[i] = position < prompt->length ? prompt->tokens[position]
                                                  : request->tokens.items[position - prompt->length];
        prefix = prefix_extend(prefix, tokens);
        page_publish(s->pool, request->pages[page], prefix);
    }
    pages_return(s->pool, request->pages, shared_pages(prompt) + own_pages(prompt));
    free(request->pages);
    request->pages = NULL;
}

// Frees what the latest step finished, and queues the requests that just got their first token.
static void settle_step(Scheduler *s) {
    s->running.count = 0;
    for (size_t i = 0; i < s->step.drawing.count; i++) {
        Request *request = s->step.drawing.items[i];
        if (!is_finished(request) && request->pages) {
            ARRAY_PUSH(s->running, request);
        } else if (!is_finished(request)) {
            ARRAY_PUSH(s->waiting, request);
        } else if (request->pages) {
            retire_request(s, request);
        } else {
            leave_prompt(s, request->prompt);
        }
    }
}

// A page that this frees may be taken again within the step. That is safe, because a step reads all its
// copies before it writes any.
static void admit_request(Scheduler *s, Request *request) {
    Prompt *prompt = request->prompt;
    int shared = shared_pages(prompt);
    request->pages = NEW(int32_t, shared + own_pages(prompt));
    memcpy(request->pages, prompt->pages, shared * sizeof *request->pages);
    pages_share(s->pool, request->pages, shared);
    pages_take(s->pool, request->pages + shared, own_pages(prompt));
    for (int position = shared * PAGE_ROWS; position < prompt->length; position++) {
        ARRAY_PUSH(s->step.copy_from, cache_row(prompt->pages, position));
        ARRAY_PUSH(s->step.copy_to, cache_row(request->pages, position));
    }
    leave_prompt(s, prompt);
    ARRAY_PUSH(s->running, request);
}

static void add_rows(Step *step, const int32_t *tokens, int count, int first_position, const int32_t *pages) {
    rows_add_segment(&step->rows, tokens, count, first_position, pages);
    for (int i = 0; i < count; i++) ARRAY_PUSH(step->cache_rows, cache_row(pages, first_position + i));
}

static void add_decoding_row(Step *step, const Request *request) {
    int latest = (int)request->tokens.count - 1;
    add_rows(step, &request->tokens.items[latest], 1, request->prompt->length + latest, request->pages);
}

static void draw_from_last_row(Step *step, Request *request) {
    ARRAY_PUSH(step->drawing, request);
    ARRAY_PUSH(step->draw_rows, (int32_t)step->rows.tokens.count - 1);
}

// A new prompt starts only while the requests that are ready don't already fill the places.
static bool admit_prompt(Scheduler *s, Prompt *prompt) {
    int pages = pages_for(prompt->length);
    bool crowded = s->next_waiting < s->waiting.count || s->step.drawing.count >= (size_t)s->limits.running;
    if (crowded || s->pool->free_count < pages + s->spare_pages) return false;
    prompt->pages = NEW(int32_t, pages);
    prompt->waiting = (int)prompt->requests.count;
    int found = 0;
    for (; found < pages - 1;
         found++, prompt->prefilled += PAGE_ROWS) { // the last row always runs, to give logits
        Prefix longer = prefix_extend(prompt->prefix, prompt->tokens + prompt->prefilled);
        prompt->pages[found] = page_find(s->pool, longer);
        if (prompt->pages[found] < 0) break;
        prompt->prefix = longer;
    }
    pages_share(s->pool, prompt->pages, found);
    pages_take(s->pool, prompt->pages + found, pages - found);
    return true;
}

// Its pages can serve another prompt of the same step, since a layer stores every key before it reads any.
static void add_chunk(Scheduler *s, Prompt *prompt, int count) {
    add_rows(&s->step, prompt->tokens + prompt->prefilled, count, prompt->prefilled, prompt->pages);
    for (int64_t page = prompt->prefilled / PAGE_ROWS; page < (prompt->prefilled + count) / PAGE_ROWS;
         page++) {
        prompt->prefix = prefix_extend(prompt->prefix, prompt->tokens + page * PAGE_ROWS);
        page_publish(s->pool, prompt->pages[page], prompt->prefix);
    }
    prompt->prefilled += count;
}

static void add_prefill(Scheduler *s) {
    for (int room = s->limits.prefill_rows; room && s->next_prompt < s->prompt_count;) {
        Prompt *prompt = &s->prompts[s->next_prompt];
        if (!prompt->pages && !admit_prompt(s, prompt)) return;
        int count = MIN(room, prompt->length - prompt->prefilled);
        add_chunk(s, prompt, count);
        room -= count;
        if (prompt->prefilled < prompt->length) return;
        for (size_t i = 0; i < prompt->requests.count; i++)
            draw_from_last_row(&s->step, prompt->requests.items[i]);
        s->next_prompt++;
    }
}

void scheduler_pad(Scheduler *s, int rows) {
    const int32_t token = 0, spare_page = s->pool->count;
    while ((int)s->step.rows.tokens.count < rows) add_rows(&s->step, &token, 1, 0, &spare_page);
}

// The extra draws belong to no request.
static void steady_shape(Scheduler *s) {
    Rows *rows = &s->step.rows;
    scheduler_pad(s, (int)round_up(rows->tokens.count, STEADY_ROWS));
    while (s->step.draw_rows.count < rows->tokens.count) ARRAY_PUSH(s->step.draw_rows, 0);
    rows->max_keys = (int)round_up(rows->max_keys, STEADY_KEYS);
    while (rows->pages.count < rows->segments.count * pages_for(rows->max_keys)) ARRAY_PUSH(rows->pages, 0);
}

bool scheduler_next(Scheduler *s) {
    Step *step = &s->step;
    settle_step(s);
    rows_clear(&step->rows);
    step->cache_rows.count = step->copy_from.count = step->copy_to.count = step->drawing.count =
        step->draw_rows.count = 0;

    for (; s->next_waiting < s->waiting.count && s->running.count < (size_t)s->limits.running;
         s->next_waiting++) {
        Request *request = s->waiting.items[s->next_waiting];
        if (s->pool->free_count < own_pages(request->prompt)) break;
        admit_request(s, request);
    }
    for (size_t i = 0; i < s->running.count; i++) {
        add_decoding_row(step, s->running.items[i]);
        draw_from_last_row(step, s->running.items[i]);
    }
    add_prefill(s);
    if (s->limits.steady && step->rows.tokens.count == s->running.count) steady_shape(s);
    return step->rows.tokens.count > 0;
}
