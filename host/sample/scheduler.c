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

Scheduler scheduler_create(Prompt *prompts, int count, Capacity capacity) {
    return (Scheduler){
        .capacity = capacity,
        .pool = page_pool_create(capacity.pages),
        .prompts = prompts,
        .prompt_count = count,
        .spare_pages = most_own_pages(prompts, count),
        .step.rows.page_shift = PAGE_SHIFT,
    };
}

void scheduler_free(Scheduler *s) {
    for (int i = 0; i < s->prompt_count; i++) free(s->prompts[i].pages);
    for (size_t i = 0; i < s->running.count; i++) free(s->running.items[i]->pages);
    page_pool_free(&s->pool);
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
    if (--prompt->waiting == 0) pages_return(&s->pool, prompt->pages, pages_for(prompt->length));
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
            pages_return(&s->pool, request->pages,
                         shared_pages(request->prompt) + own_pages(request->prompt));
            free(request->pages);
            request->pages = NULL;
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
    pages_share(&s->pool, request->pages, shared);
    pages_take(&s->pool, request->pages + shared, own_pages(prompt));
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

static void draw_from_last_row(Step *step, Request *request) {
    ARRAY_PUSH(step->drawing, request);
    ARRAY_PUSH(step->draw_rows, (int32_t)step->rows.tokens.count - 1);
}

// A new prompt starts only while the requests that are ready don't already fill the places.
static bool admit_prompt(Scheduler *s, Prompt *prompt) {
    int pages = pages_for(prompt->length);
    bool crowded = s->next_waiting < s->waiting.count || s->step.drawing.count >= (size_t)s->capacity.running;
    if (crowded || s->pool.free_count < pages + s->spare_pages) return false;
    prompt->pages = NEW(int32_t, pages);
    prompt->waiting = (int)prompt->requests.count;
    pages_take(&s->pool, prompt->pages, pages);
    return true;
}

static void add_prefill(Scheduler *s) {
    for (int room = s->capacity.prefill_rows; room && s->next_prompt < s->prompt_count;) {
        Prompt *prompt = &s->prompts[s->next_prompt];
        if (!prompt->pages && !admit_prompt(s, prompt)) return;
        int count = MIN(room, prompt->length - prompt->prefilled);
        add_rows(&s->step, prompt->tokens + prompt->prefilled, count, prompt->prefilled, prompt->pages);
        prompt->prefilled += count;
        room -= count;
        if (prompt->prefilled < prompt->length) return;
        for (size_t i = 0; i < prompt->requests.count; i++)
            draw_from_last_row(&s->step, prompt->requests.items[i]);
        s->next_prompt++;
    }
}

bool scheduler_next(Scheduler *s) {
    Step *step = &s->step;
    settle_step(s);
    rows_clear(&step->rows);
    step->cache_rows.count = step->copy_from.count = step->copy_to.count = step->drawing.count =
        step->draw_rows.count = 0;

    for (; s->next_waiting < s->waiting.count && s->running.count < (size_t)s->capacity.running;
         s->next_waiting++) {
        Request *request = s->waiting.items[s->next_waiting];
        if (s->pool.free_count < own_pages(request->prompt)) break;
        admit_request(s, request);
    }
    for (size_t i = 0; i < s->running.count; i++) {
        Request *request = s->running.items[i];
        int latest = (int)request->tokens.count - 1;
        add_rows(step, &request->tokens.items[latest], 1, request->prompt->length + latest, request->pages);
        draw_from_last_row(step, request);
    }
    add_prefill(s);
    return step->rows.tokens.count > 0;
}
