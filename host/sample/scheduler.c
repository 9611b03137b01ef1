#include "host/sample/scheduler.h"

#include <string.h>

enum { MOST_OVERTAKEN = 64 };

static int shared_pages(const Prompt *prompt) {
    return prompt->length / PAGE_ROWS;
}

// The pages that a request adds to its prompt's full ones. Its last token never enters the cache.
static int own_pages(const Prompt *prompt) {
    return prompt->max_tokens > 1 ? pages_for(prompt->length + prompt->max_tokens - 1) - shared_pages(prompt)
                                  : 0;
}

static int most_own_pages(Prompt *const *prompts, size_t count) {
    int most = 0;
    for (size_t i = 0; i < count; i++) most = MAX(most, own_pages(prompts[i]));
    return most;
}

int scheduler_least_pages(Prompt *const *prompts, size_t count) {
    int longest = 0;
    for (size_t i = 0; i < count; i++) longest = MAX(longest, prompts[i]->length);
    return pages_for(longest) + most_own_pages(prompts, count);
}

int scheduler_most_pages(Prompt *const *prompts, size_t count, int running) {
    int64_t pages = 0, requests = 0;
    for (size_t i = 0; i < count; i++) {
        pages += pages_for(prompts[i]->length);
        requests += (int64_t)prompts[i]->requests.count;
    }
    pages += MIN(requests, running) * most_own_pages(prompts, count);
    return (int)MIN(pages, INT32_MAX / PAGE_ROWS);
}

// Behind the last of its variant, so that they share steps, unless that keeps another waiting too long.
static size_t place_in_queue(const Scheduler *s, uint64_t variant) {
    for (size_t place = s->queue.count; place > 0; place--) {
        const Prompt *before = s->queue.items[place - 1];
        if (before->variant == variant) return place;
        if (before->overtaken == MOST_OVERTAKEN) break;
    }
    return s->queue.count;
}

void scheduler_add(Scheduler *s, Prompt *prompt) {
    prompt->overtaken = prompt->prefilled = 0;
    prompt->prefix = prefix_root(prompt->variant);
    size_t place = place_in_queue(s, prompt->variant);
    ARRAY_PUSH(s->queue, prompt);
    for (size_t i = s->queue.count - 1; i > place; i--) {
        s->queue.items[i] = s->queue.items[i - 1];
        s->queue.items[i]->overtaken++;
    }
    s->queue.items[place] = prompt;
}

static int32_t cache_row(const int32_t *pages, int position) {
    return pages[position / PAGE_ROWS] * PAGE_ROWS + position % PAGE_ROWS;
}

static void release_prompt(Scheduler *s, Prompt *prompt) {
    if (prompt->pages) pages_return(s->pool, prompt->pages, pages_for(prompt->length));
    free(prompt->pages);
    prompt->pages = NULL;
}

static void leave_prompt(Scheduler *s, Prompt *prompt) {
    if (--prompt->waiting == 0) release_prompt(s, prompt);
}

static void retire_request(Scheduler *s, Request *request) {
    const Prompt *prompt = request->prompt;
    Prefix prefix = prompt->prefix;
    int cached = prompt->length + request->cached;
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

static void retire_running(Scheduler *s, bool all) {
    size_t kept = 0;
    for (size_t i = 0; i < s->running.count; i++) {
        Request *request = s->running.items[i];
        if (all || request_is_finished(request))
            retire_request(s, request);
        else
            s->running.items[kept++] = request;
    }
    s->running.count = kept;
}

static bool is_wanted(const Prompt *prompt) {
    for (size_t i = 0; i < prompt->requests.count; i++)
        if (!request_is_finished(prompt->requests.items[i])) return true;
    return false;
}

static void let_go(Scheduler *s, bool all) {
    retire_running(s, all);
    size_t kept = 0;
    for (size_t i = s->next_waiting; i < s->waiting.count; i++) {
        Request *request = s->waiting.items[i];
        if (all || request_is_finished(request))
            leave_prompt(s, request->prompt);
        else
            s->waiting.items[kept++] = request;
    }
    s->waiting.count = kept;
    s->next_waiting = kept = 0;
    for (size_t i = 0; i < s->queue.count; i++) {
        Prompt *prompt = s->queue.items[i];
        if (all || !is_wanted(prompt))
            release_prompt(s, prompt);
        else
            s->queue.items[kept++] = prompt;
    }
    s->queue.count = kept;
}

void scheduler_sweep(Scheduler *s) {
    let_go(s, false);
}

void scheduler_clear(Scheduler *s) {
    let_go(s, true);
}

void scheduler_free(Scheduler *s) {
    scheduler_clear(s);
    free(s->queue.items);
    free(s->waiting.items);
    free(s->running.items);
    rows_free(&s->step.rows);
    free(s->step.cache_rows.items);
    free(s->step.copy_from.items);
    free(s->step.copy_to.items);
    free(s->step.drawing.items);
    free(s->step.draw_rows.items);
}

// A page that this frees may be taken again within the step. That is safe, because a step reads all its
// copies before it writes any.
static void admit_request(Scheduler *s, Request *request) {
    Prompt *prompt = request->prompt;
    int shared = shared_pages(prompt);
    request->cached = 0;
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

static void admit_requests(Scheduler *s, uint64_t variant) {
    for (; s->next_waiting < s->waiting.count; s->next_waiting++) {
        Request *request = s->waiting.items[s->next_waiting];
        if (request_is_finished(request)) {
            leave_prompt(s, request->prompt);
            continue;
        }
        if (request->prompt->variant != variant || s->running.count >= (size_t)s->limits.running ||
            s->pool->free_count < own_pages(request->prompt))
            return;
        admit_request(s, request);
    }
    s->waiting.count = s->next_waiting = 0;
}

static void add_rows(Step *step, const int32_t *tokens, int count, int first_position, const int32_t *pages) {
    rows_add_segment(&step->rows, tokens, count, first_position, pages);
    for (int i = 0; i < count; i++) ARRAY_PUSH(step->cache_rows, cache_row(pages, first_position + i));
}

static void draw_from_last_row(Step *step, Request *request) {
    ARRAY_PUSH(step->drawing, request);
    ARRAY_PUSH(step->draw_rows, (int32_t)step->rows.tokens.count - 1);
}

// A request has one row to run, unless it was added with tokens. The others come out of `room`.
static void add_decoding(Step *step, Request *request, int *room) {
    int behind = MIN((int)request->tokens.count - 1 - request->cached, *room);
    add_rows(step, request->tokens.items + request->cached, behind + 1,
             request->prompt->length + request->cached, request->pages);
    request->cached += behind + 1;
    *room -= behind;
    if (request->cached == (int)request->tokens.count) draw_from_last_row(step, request);
}

// It leaves `spare_pages` free, so that a request of each prompt that holds pages can always run.
static bool admit_prompt(Scheduler *s, Prompt *prompt, int spare_pages) {
    int pages = pages_for(prompt->length);
    if (s->pool->free_count < pages + spare_pages) return false;
    prompt->pages = NEW(int32_t, pages);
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

static void start_requests(Scheduler *s, Prompt *prompt) {
    prompt->waiting = (int)prompt->requests.count;
    for (size_t i = 0; i < prompt->requests.count; i++) {
        Request *request = prompt->requests.items[i];
        if (!request->tokens.count && !request->stopped) draw_from_last_row(&s->step, request);
        ARRAY_PUSH(s->waiting, request);
    }
}

// A new prompt starts only while the requests that are ready don't already fill the places.
static void add_prefill(Scheduler *s, uint64_t variant, int *room) {
    bool is_backed_up = s->waiting.count > 0;
    size_t done = 0;
    for (int spare_pages = 0; *room && done < s->queue.count; done++) {
        Prompt *prompt = s->queue.items[done];
        if (prompt->variant != variant) break;
        spare_pages = MAX(spare_pages, own_pages(prompt));
        bool crowded = is_backed_up || s->running.count + s->waiting.count >= (size_t)s->limits.running;
        if (!prompt->pages && (crowded || !admit_prompt(s, prompt, spare_pages))) break;
        int count = MIN(*room, prompt->length - prompt->prefilled);
        add_chunk(s, prompt, count);
        *room -= count;
        if (prompt->prefilled < prompt->length) break;
        start_requests(s, prompt);
    }
    s->queue.count -= done;
    if (done) memmove(s->queue.items, s->queue.items + done, s->queue.count * ARRAY_ITEM_SIZE(s->queue));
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

bool scheduler_next(Scheduler *s, uint64_t variant) {
    Step *step = &s->step;
    rows_clear(&step->rows);
    step->rows.page_shift = PAGE_SHIFT;
    step->cache_rows.count = step->copy_from.count = step->copy_to.count = step->drawing.count =
        step->draw_rows.count = 0;

    retire_running(s, false);
    admit_requests(s, variant);
    int room = s->limits.prefill_rows;
    for (size_t i = 0; i < s->running.count; i++)
        if (s->running.items[i]->prompt->variant == variant) add_decoding(step, s->running.items[i], &room);
    add_prefill(s, variant, &room);
    if (s->limits.steady && room == s->limits.prefill_rows && step->drawing.count == step->rows.tokens.count)
        steady_shape(s);
    return step->rows.tokens.count > 0;
}
