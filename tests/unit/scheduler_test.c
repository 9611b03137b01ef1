// Runs the scheduler against a cache of integers. A row's key is its token, so a page that is shared,
// copied or reused wrongly changes what a request reads.
#include "host/sample/scheduler.h"
#include "tests/unit/check.h"

enum {
    MOST_PROMPTS = 6,
    MOST_SAMPLES = 5,
    TURNS = 3,
    LONGEST_PART = 40,
    MOST_TOKENS = 2 * TURNS * LONGEST_PART
};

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

// Returns the rows that the pool's published pages saved.
static size_t run_turn(Prompt *prompts, int count, PagePool *pool, int32_t *cache) {
    StepLimits limits = {.prefill_rows = draw(1, 80), .running = draw(1, 12), .steady = draw(0, 1)};
    Scheduler scheduler = scheduler_create(prompts, count, pool, limits);
    size_t rows_run = 0, rows_needed = 0;
    while (scheduler_next(&scheduler)) {
        const Step *step = &scheduler.step;
        rows_run += step->rows.tokens.count - (step->draw_rows.count - step->drawing.count);
        CHECK(step->rows.tokens.count <= limits.prefill_rows + round_up(limits.running, STEADY_ROWS));
        run_step(step, cache);
    }
    CHECK(pool->free_count == pool->count);
    scheduler_free(&scheduler);
    for (const Prompt *prompt = prompts; prompt < prompts + count; prompt++) {
        rows_needed += prompt->length;
        for (size_t i = 0; i < prompt->requests.count; i++) {
            const Request *request = prompt->requests.items[i];
            CHECK(request->stopped || (int)request->tokens.count == prompt->max_tokens);
            rows_needed += request->tokens.count - 1;
        }
    }
    CHECK(rows_run <= rows_needed); // at most one prefill for each prompt
    return rows_needed - rows_run;
}

// Each turn's prompt is the last one, its first completion and an observation.
static void test_episodes(bool roomy) {
    int32_t tokens[MOST_PROMPTS][MOST_TOKENS];
    int count = draw(1, MOST_PROMPTS), lengths[MOST_PROMPTS] = {0};
    PagePool pool = page_pool_create(roomy ? 2000 : pages_for(MOST_TOKENS) + draw(2, 20));
    int32_t *cache = NEW(int32_t, (size_t)(pool.count + 1) * PAGE_ROWS);
    for (size_t turn = 0, reusable = 0; turn < TURNS; turn++) {
        Request requests[MOST_PROMPTS][MOST_SAMPLES] = {0};
        Prompt prompts[MOST_PROMPTS];
        for (int p = 0; p < count; p++) {
            for (int i = draw(1, LONGEST_PART); i > 0; i--)
                tokens[p][lengths[p]++] = draw(0, 30) == 0; // often alike
            prompts[p] = (Prompt){tokens[p], lengths[p], draw(1, LONGEST_PART)};
            for (int i = 0, samples = draw(1, MOST_SAMPLES); i < samples; i++) {
                requests[p][i].prompt = &prompts[p];
                ARRAY_PUSH(prompts[p].requests, &requests[p][i]);
            }
        }
        size_t saved = run_turn(prompts, count, &pool, cache);
        CHECK(!roomy || saved >= reusable);
        reusable = 0;
        for (int p = 0; p < count; p++) {
            for (size_t i = 0; i < requests[p]->tokens.count; i++)
                tokens[p][lengths[p]++] = requests[p]->tokens.items[i];
            reusable += (size_t)(lengths[p] - 1) / PAGE_ROWS * PAGE_ROWS;
            for (int i = 0; i < MOST_SAMPLES; i++) free(requests[p][i].tokens.items);
            free(prompts[p].requests.items);
        }
    }
    page_pool_free(&pool);
    free(cache);
}

int main(void) {
    for (int i = 0; i < 1000; i++) test_episodes(i % 2);
    return check_status();
}
