// Runs the scheduler against a cache of integers. A row's key is a hash of its whole prefix, so a page that
// is shared, copied or reused wrongly shows as a broken chain.
#include "host/sample/scheduler.h"
#include "tests/unit/check.h"

enum { MOST_PROMPTS = 6, MOST_SAMPLES = 5, MOST_TOKENS = 50 };

static uint64_t hash_of(const Request *request) {
    uint64_t hash = 0;
    for (int i = 0; i < request->prompt->length; i++) hash = noise_bits(hash, request->prompt->tokens[i]);
    for (size_t i = 0; i < request->tokens.count; i++) hash = noise_bits(hash, request->tokens.items[i]);
    return hash;
}

static void run_step(const Step *step, int32_t *cache) {
    int32_t *copied = NEW(int32_t, step->copy_from.count);
    for (size_t i = 0; i < step->copy_from.count; i++) copied[i] = cache[step->copy_from.items[i]];
    for (size_t i = 0; i < step->copy_to.count; i++) cache[step->copy_to.items[i]] = copied[i];
    free(copied);
    const Rows *rows = &step->rows;
    for (size_t row = 0; row < rows->tokens.count; row++)
        cache[step->cache_rows.items[row]] = rows->tokens.items[row];

    Layout layout = {.page_shift = rows->page_shift, .pages = rows->pages.items};
    for (size_t i = 0; i < step->drawing.count; i++) {
        int row = step->draw_rows.items[i],
            first_page = rows->segments.items[rows->segment_of_row.items[row]].first_page;
        uint64_t hash = 0;
        for (int position = 0; position <= rows->positions.items[row]; position++)
            hash = noise_bits(hash, cache[layout_key_row(&layout, first_page, position)]);
        Request *request = step->drawing.items[i];
        CHECK(hash == hash_of(request));
        ARRAY_PUSH(request->tokens, draw(0, 1000000));
        request->stopped = draw(0, 15) == 0;
    }
}

static void test_schedule(void) {
    int32_t tokens[MOST_PROMPTS][MOST_TOKENS];
    Request requests[MOST_PROMPTS][MOST_SAMPLES] = {0};
    Prompt prompts[MOST_PROMPTS];
    int count = draw(1, MOST_PROMPTS);
    size_t rows_needed = 0, rows_run = 0;
    for (int p = 0; p < count; p++) {
        for (int i = 0; i < MOST_TOKENS; i++) tokens[p][i] = draw(0, 1000000);
        prompts[p] = (Prompt){tokens[p], draw(1, MOST_TOKENS), draw(1, 40)};
        for (int i = draw(1, MOST_SAMPLES); i-- > 0;) {
            requests[p][i].prompt = &prompts[p];
            ARRAY_PUSH(prompts[p].requests, &requests[p][i]);
        }
    }
    Capacity capacity = {.prefill_rows = draw(1, 80), .running = draw(1, 12)};
    capacity.pages = scheduler_least_pages(prompts, count) + (draw(0, 1) ? draw(0, 20) : 0);
    int32_t *cache = NEW(int32_t, (size_t)capacity.pages * PAGE_ROWS);
    Scheduler scheduler = scheduler_create(prompts, count, capacity);
    while (scheduler_next(&scheduler)) {
        CHECK(scheduler.step.rows.tokens.count <= (size_t)capacity.prefill_rows + capacity.running);
        rows_run += scheduler.step.rows.tokens.count;
        run_step(&scheduler.step, cache);
    }
    CHECK(scheduler.pool.free_count == capacity.pages);
    scheduler_free(&scheduler);

    for (int p = 0; p < count; p++) {
        rows_needed += prompts[p].length;
        for (Request *r = requests[p]; r < requests[p] + prompts[p].requests.count; r++) {
            CHECK(r->stopped || (int)r->tokens.count == prompts[p].max_tokens);
            rows_needed += r->tokens.count - 1;
            free(r->tokens.items);
        }
        free(prompts[p].requests.items);
    }
    CHECK(rows_run == rows_needed); // one prefill for each prompt
    free(cache);
}

int main(void) {
    for (int i = 0; i < 2000; i++) test_schedule();
    return check_status();
}
