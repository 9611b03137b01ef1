// Runs the scheduler against a cache of integers. A row's key is its token and its variant, so a page that is
// shared, copied or reused wrongly changes what a request reads.
#include <string.h>

#include "host/sample/scheduler.h"
#include "tests/unit/check.h"

enum {
    MOST_PROMPTS = 6,
    MOST_SAMPLES = 5,
    TURNS = 3,
    VARIANTS = 3,
    ARRIVALS = 40,
    LONGEST_PART = 40,
    MOST_TOKENS = 2 * TURNS * LONGEST_PART
};

typedef struct {
    PagePool pool;
    Scheduler scheduler;
    int32_t *cache;
} Bench;

typedef struct {
    Prompt prompt;
    Request requests[MOST_SAMPLES];
    int32_t tokens[MOST_TOKENS];
} Group;

static StepLimits any_limits(void) {
    return (StepLimits){.prefill_rows = draw(1, 80), .running = draw(1, 12), .steady = draw(0, 1)};
}

static void bench_open(Bench *bench, int pages) {
    *bench = (Bench){
        page_pool_create(pages), {any_limits(), &bench->pool}, NEW(int32_t, (size_t)(pages + 1) * PAGE_ROWS)};
}

static void bench_close(Bench *bench) {
    scheduler_free(&bench->scheduler);
    page_pool_free(&bench->pool);
    free(bench->cache);
}

static int32_t key_of(int32_t token, uint64_t variant) {
    return token * VARIANTS + (int32_t)variant;
}

static uint64_t hash_of(const Request *request) {
    const Prompt *prompt = request->prompt;
    uint64_t hash = 0;
    for (int i = 0; i < prompt->length; i++)
        hash = noise_bits(hash, key_of(prompt->tokens[i], prompt->variant));
    for (size_t i = 0; i < request->tokens.count; i++)
        hash = noise_bits(hash, key_of(request->tokens.items[i], prompt->variant));
    return hash;
}

// Returns false if the variant has no step.
static bool run_step(Bench *bench, uint64_t variant) {
    const Step *step = &bench->scheduler.step;
    const Rows *rows = &step->rows;
    StepLimits limits = bench->scheduler.limits;
    if (!scheduler_next(&bench->scheduler, variant)) {
        CHECK(step->copy_from.count == 0); // they would be lost
        return false;
    }
    size_t running = round_up(limits.running, STEADY_ROWS);
    CHECK(rows->tokens.count <= limits.prefill_rows + running); // what the runner rehearses
    CHECK(step->draw_rows.count <= running + MOST_SAMPLES &&
          step->copy_from.count <= running * (PAGE_ROWS - 1));

    int32_t *cache = bench->cache, *copied = NEW(int32_t, step->copy_from.count);
    for (size_t i = 0; i < step->copy_from.count; i++) copied[i] = cache[step->copy_from.items[i]];
    for (size_t i = 0; i < step->copy_to.count; i++) cache[step->copy_to.items[i]] = copied[i];
    free(copied);
    for (size_t row = 0; row < rows->tokens.count; row++)
        cache[step->cache_rows.items[row]] = key_of(rows->tokens.items[row], variant);

    Layout layout = {.page_shift = rows->page_shift, .pages = rows->pages.items};
    for (size_t i = 0; i < step->drawing.count; i++) {
        int row = step->draw_rows.items[i],
            first_page = rows->segments.items[rows->segment_of_row.items[row]].first_page;
        uint64_t hash = 0;
        for (int position = 0; position <= rows->positions.items[row]; position++)
            hash = noise_bits(hash, cache[layout_key_row(&layout, first_page, position)]);
        Request *request = step->drawing.items[i];
        CHECK(hash == hash_of(request) && !request_is_finished(request));
        ARRAY_PUSH(request->tokens, draw(0, 3) ? 0 : draw(0, 1000000));
        request->stopped = draw(0, 15) == 0;
    }
    return true;
}

// Lengthens the group's prompt, and gives it new requests.
static void group_start(Group *group, uint64_t variant) {
    int length = group->prompt.length;
    for (int i = draw(1, LONGEST_PART); i > 0; i--) group->tokens[length++] = draw(0, 30) == 0; // often alike
    group->prompt = (Prompt){group->tokens, length, draw(1, LONGEST_PART), variant};
    for (int i = 0, samples = draw(1, MOST_SAMPLES); i < samples; i++) {
        group->requests[i] = (Request){.prompt = &group->prompt};
        ARRAY_PUSH(group->prompt.requests, &group->requests[i]);
    }
}

static bool group_is_finished(const Group *group) {
    for (size_t i = 0; i < group->prompt.requests.count; i++)
        if (!request_is_finished(&group->requests[i])) return false;
    return true;
}

static void group_end(Group *group) {
    CHECK(group_is_finished(group));
    for (size_t i = 0; i < group->prompt.requests.count; i++) free(group->requests[i].tokens.items);
    free(group->prompt.requests.items);
}

// Returns the rows that the pool's published pages saved.
static size_t run_turn(Bench *bench, Group *groups, int count) {
    const Step *step = &bench->scheduler.step;
    bench->scheduler.limits = any_limits();
    for (int i = 0; i < count; i++) scheduler_add(&bench->scheduler, &groups[i].prompt);
    size_t rows_run = 0, rows_needed = 0;
    while (run_step(bench, 0))
        rows_run += step->rows.tokens.count - (step->draw_rows.count - step->drawing.count);
    CHECK(bench->pool.free_count == bench->pool.count);
    for (const Group *group = groups; group < groups + count; group++) {
        rows_needed += group->prompt.length;
        for (size_t i = 0; i < group->prompt.requests.count; i++)
            rows_needed += group->requests[i].tokens.count - 1;
    }
    CHECK(rows_run <= rows_needed); // at most one prefill for each prompt
    return rows_needed - rows_run;
}

// Each turn's prompt is the last one, its first completion and an observation.
static void test_episodes(bool roomy) {
    Group groups[MOST_PROMPTS] = {0};
    int count = draw(1, MOST_PROMPTS);
    Bench bench;
    bench_open(&bench, roomy ? 2000 : pages_for(MOST_TOKENS) + draw(2, 20));
    for (size_t turn = 0, reusable = 0; turn < TURNS; turn++) {
        for (int i = 0; i < count; i++) group_start(&groups[i], 0);
        size_t saved = run_turn(&bench, groups, count);
        CHECK(!roomy || saved >= reusable);
        reusable = 0;
        for (Group *group = groups; group < groups + count; group++) {
            for (size_t i = 0; i < group->requests->tokens.count; i++)
                group->tokens[group->prompt.length++] = group->requests->tokens.items[i];
            reusable += (size_t)(group->prompt.length - 1) / PAGE_ROWS * PAGE_ROWS;
            group_end(group);
        }
    }
    bench_close(&bench);
}

static void lose_cache(Bench *bench, Group *const *live, int count) {
    int pages = bench->pool.count;
    scheduler_clear(&bench->scheduler);
    CHECK(bench->pool.free_count == pages);
    bench_close(bench);
    bench_open(bench, pages);
    for (int i = 0; i < count; i++) scheduler_add(&bench->scheduler, &live[i]->prompt);
}

// Frees the finished groups, whose memory the scheduler must never read again. Returns how many are left.
static int end_finished(Bench *bench, Group **live, int count) {
    scheduler_sweep(&bench->scheduler);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (!group_is_finished(live[i])) {
            live[kept++] = live[i];
            continue;
        }
        group_end(live[i]);
        memset(live[i], 0xFF, sizeof *live[i]);
    }
    return kept;
}

// Prompts of several variants arrive, are aborted and lose the cache at any step, in a pool that barely fits
// one.
static void test_traffic(void) {
    static Group groups[ARRIVALS];
    Group *live[ARRIVALS];
    Bench bench;
    bench_open(&bench, pages_for(2 * LONGEST_PART) + 1 + draw(0, 1) * draw(0, 40));
    for (int arrived = 0, count = 0, pace = draw(0, 12); arrived < ARRIVALS || count;) {
        if (arrived < ARRIVALS && draw(0, pace) == 0) {
            Group *group = live[count++] = &groups[arrived++];
            group->prompt.length = 0;
            group_start(group, draw(0, VARIANTS - 1));
            scheduler_add(&bench.scheduler, &group->prompt);
        }
        if (count && draw(0, 30) == 0) {
            Group *aborted = live[draw(0, count - 1)];
            for (int i = draw(0, 1); i < MOST_SAMPLES; i++) aborted->requests[i].stopped = true;
        }
        if (draw(0, 100) == 0) lose_cache(&bench, live, count);
        count = end_finished(&bench, live, count);
        bool has_run = false;
        for (int i = 0, first = draw(0, VARIANTS - 1); i < VARIANTS && !has_run; i++)
            has_run = run_step(&bench, (first + i) % VARIANTS);
        CHECK(has_run == (count > 0));
        if (count && !has_run) break;
    }
    CHECK(bench.pool.free_count == bench.pool.count);
    bench_close(&bench);
}

// One variant's steady arrivals group themselves ahead of another's prompt, but only so many.
static void test_overtaking(void) {
    static Prompt prompts[200];
    Bench bench;
    bench_open(&bench, 1);
    for (size_t i = 0; i < COUNT_OF(prompts); i++) {
        prompts[i].variant = i == 1;
        scheduler_add(&bench.scheduler, &prompts[i]);
    }
    size_t place = 0;
    while (bench.scheduler.queue.items[place] != &prompts[1]) place++;
    CHECK(place > 1 && place < 100);
    bench_close(&bench);
}

int main(void) {
    for (int i = 0; i < 1000; i++) test_episodes(i % 2);
    for (int i = 0; i < 300; i++) test_traffic();
    test_overtaking();
    return check_status();
}
