// Runs the scheduler against a cache of integers. A row's key is its token and its variant, so a page that is
// shared, copied or reused wrongly changes what a sequence reads. A recurrent state is a hash of its keys.
#include <string.h>

#include "host/sample/scheduler.h"
#include "tests/unit/check.h"

enum {
    MOST_PROMPTS = 6,
    MOST_SAMPLES = 5,
    MOST_HOMES = 3,
    TURNS = 3,
    VARIANTS = 3,
    ARRIVALS = 40,
    LONGEST_PART = 40,
    MOST_TOKENS = 2 * TURNS * LONGEST_PART
};

typedef struct {
    Prompt prompt; // first, so that a sequence leads to its group
    Sequence sequences[MOST_SAMPLES];
    int32_t tokens[MOST_TOKENS];
    int32_t outcomes[MOST_SAMPLES][LONGEST_PART]; // what each sequence will draw
    History *history;                             // of its first sequence
    int lengths[MOST_SAMPLES];                    // after which it stops
} Group;

typedef struct {
    Scheduler scheduler;
    int pages;
    int32_t *cache; // [homes, pages * PAGE_ROWS]
    bool is_pipelined, never_drafts;
    ARRAY(Sequence *) unread; // the picks of the step in flight
    size_t rows_run;
    int states;       // of a home
    uint64_t *hashes; // [homes, states]
    CacheSize size;
    int32_t *window_cache; // [homes, window_pages * PAGE_ROWS]
} Bench;

// With a window, `states` counts shares of its pages.
static void bench_open(Bench *bench, int homes, CacheSize size) {
    int pages = size.pages, states = recurrent_states(size);
    *bench =
        (Bench){{.limits = {.prefill_rows = draw(1, 80), .running = draw(1, 12)}, .is_shared = draw(0, 1)},
                pages,
                NEW(int32_t, (size_t)homes * pages * PAGE_ROWS),
                draw(0, 1)};
    bench->states = states;
    bench->hashes = NEW(uint64_t, (size_t)homes * states);
    bench->size = size;
    bench->window_cache = NEW(int32_t, (size_t)homes * window_pages(size) * PAGE_ROWS);
    scheduler_reset(&bench->scheduler, homes, size);
}

static void bench_close(Bench *bench) {
    scheduler_forget_all(&bench->scheduler);
    for (int i = 0; i < bench->scheduler.home_count; i++)
        CHECK(bench->scheduler.homes[i].pool.free_count == bench->pages &&
              bench->scheduler.homes[i].states.free_count == bench->states &&
              bench->scheduler.homes[i].window.pool.free_count == window_pages(bench->size));
    scheduler_free(&bench->scheduler);
    free(bench->cache);
    free(bench->hashes);
    free(bench->window_cache);
    free(bench->unread.items);
}

static int32_t *key_at(const Bench *bench, int home, int32_t row) {
    return &bench->cache[home * bench->pages * PAGE_ROWS + row];
}

static int32_t true_token(const Sequence *sequence, int position) {
    const Group *group = (const Group *)sequence->prompt;
    int index = position - group->prompt.length;
    return index < 0 ? group->tokens[position] : group->outcomes[sequence - group->sequences][index];
}

static int32_t key_of(int32_t token, const Sequence *sequence) {
    return token * VARIANTS + (int32_t)sequence->prompt->variant;
}

// Appends its next token, and those after it as far as its drafts were right.
static void read_pick(Sequence *sequence) {
    const Group *group = (const Group *)sequence->prompt;
    sequence->pending--;
    for (int i = 0; !sequence->stopped; i++, sequence->cached++) {
        int32_t token = true_token(sequence, sequence_known(sequence));
        ARRAY_PUSH(sequence->tokens, token);
        sequence->stopped = (int)sequence->tokens.count == group->lengths[sequence - group->sequences];
        if (i == sequence->draft_count || sequence->drafts[i] != token) break;
    }
    sequence->draft_count = 0;
}

static void read_step(Bench *bench) {
    for (size_t i = 0; i < bench->unread.count; i++) read_pick(bench->unread.items[i]);
    bench->unread.count = 0;
}

static void make_drafts(Bench *bench, uint64_t variant) {
    read_step(bench);
    for (size_t i = 0; i < bench->scheduler.prompts.count; i++) {
        const Prompt *prompt = bench->scheduler.prompts.items[i];
        for (size_t at = 0; prompt->variant == variant && at < prompt->running.count; at++) {
            Sequence *sequence = prompt->running.items[at];
            if (!sequence_can_draft(sequence)) continue;
            sequence->draft_count = draw(0, MIN(MOST_DRAFTS, sequence_left(sequence) - 1));
            for (int j = 0; j < sequence->draft_count; j++)
                sequence->drafts[j] = true_token(sequence, sequence_known(sequence) + j) + (draw(0, 4) == 0);
        }
    }
}

// These are the bounds that the sampler's dry run relies on.
static void check_sizes(const Scheduler *s, int home) {
    int chunks = 0, rows = 0, drafts = 0, picks = 0, copies = 0;
    for (const Chunk *chunk = s->step.chunks.items; chunk < ARRAY_END(s->step.chunks); chunk++) {
        if (chunk->sequence->home != home) continue;
        chunks++;
        rows += chunk->count;
        drafts += chunk->sequence->draft_count;
    }
    for (size_t i = 0; i < s->step.picks.count; i++)
        picks += s->step.chunks.items[s->step.picks.items[i].chunk].sequence->home == home;
    for (size_t i = 0; i < s->step.copies.count; i++) copies += s->step.copies.items[i].home == home;
    CHECK(chunks <= s->limits.running && rows <= chunks + s->limits.prefill_rows &&
          drafts <= s->limits.running);
    CHECK(picks <= s->limits.running + MOST_SAMPLES && copies <= chunks * (PAGE_ROWS - 1));
}

// Settled keys may be read while the step's own are being stored.
static void check_settled(Bench *bench, const Step *step) {
    const Chunk *first = step->chunks.items, *last = ARRAY_END(step->chunks);
    for (const Chunk *chunk = first; chunk < last; chunk++)
        for (int at = chunk->first; at < chunk->first + chunk_rows(chunk); at++)
            *key_at(bench, chunk->sequence->home, sequence_cache_row(chunk->sequence, at)) = INT32_MIN;
    for (const Chunk *chunk = first; chunk < last; chunk++)
        for (int at = 0; at < chunk->settled; at++)
            CHECK(*key_at(bench, chunk->sequence->home, sequence_cache_row(chunk->sequence, at)) !=
                  INT32_MIN);
}

static void write_keys(Bench *bench, const Step *step) {
    const Copy *copies = step->copies.items;
    int32_t *copied = NEW(int32_t, step->copies.count);
    for (size_t i = 0; i < step->copies.count; i++)
        copied[i] = *key_at(bench, copies[i].home, copies[i].from);
    for (size_t i = 0; i < step->copies.count; i++) *key_at(bench, copies[i].home, copies[i].to) = copied[i];
    free(copied);
    check_settled(bench, step);
    for (const Chunk *chunk = step->chunks.items; chunk < ARRAY_END(step->chunks); chunk++) {
        const Sequence *sequence = chunk->sequence;
        int end = chunk->first + chunk->count;
        for (int at = chunk->first; at < end + sequence->draft_count; at++)
            *key_at(bench, sequence->home, sequence_cache_row(sequence, at)) =
                key_of(at < end ? true_token(sequence, at) : sequence->drafts[at - end], sequence);
        bench->rows_run += chunk->count;
    }
}

// Whether a chunk writes a state that another reads or writes. They may run in any order.
static bool has_race(const Chunk *writer, const Chunk *other) {
    const States *own = &writer->sequence->states, *others = &other->sequence->states;
    bool meets = false;
    for (int i = 0; writer != other && i <= writer->drafts; i++)
        for (int j = 0; j <= other->drafts; j++)
            meets |= own->written[i] == others->present || own->written[i] == others->written[j];
    return meets && writer->sequence->home == other->sequence->home;
}

static void advance_states(Bench *bench, const Step *step) {
    const Chunk *first = step->chunks.items, *last = first + step->chunks.count;
    for (const Chunk *chunk = first; chunk < last; chunk++) {
        for (const Chunk *other = first; other < last; other++) CHECK(!has_race(chunk, other));
        const Sequence *sequence = chunk->sequence;
        uint64_t *hashes = bench->hashes + (size_t)sequence->home * bench->states, hash = 0;
        for (int at = 0, end = chunk->first + chunk->count; at < end + chunk->drafts; at++) {
            if (at == chunk->first)
                CHECK(hash == (sequence->states.present < 0 ? 0 : hashes[sequence->states.present]));
            hash = 1000003 * hash + 1 +
                   key_of(at < end ? true_token(sequence, at) : sequence->drafts[at - end], sequence);
            if (at >= end - 1) hashes[sequence->states.written[at - (end - 1)]] = hash;
        }
    }
}

static int32_t *window_key_at(const Bench *bench, const Sequence *sequence, int position) {
    int page = position / PAGE_ROWS - sequence->window.first;
    CHECK(page >= 0 && page < (int)sequence->window.pages.count);
    return &bench->window_cache[sequence->home * window_pages(bench->size) * PAGE_ROWS +
                                window_cache_row(sequence, position)];
}

// Every row stores its key, and then finds those of its window.
static void run_windows(const Bench *bench, const Step *step) {
    for (int reads = 0; reads < 2; reads++) {
        for (const Chunk *chunk = step->chunks.items; chunk < ARRAY_END(step->chunks); chunk++) {
            const Sequence *sequence = chunk->sequence;
            int end = chunk->first + chunk->count,
                first = reads ? MAX(chunk->first + 1 - bench->size.window, 0) : chunk->first;
            for (int at = first; at < end + chunk->drafts; at++) {
                int32_t token = at < end ? true_token(sequence, at) : sequence->drafts[at - end];
                int32_t key = key_of(token, sequence) * MOST_TOKENS + at;
                if (!reads) *window_key_at(bench, sequence, at) = key;
                CHECK(*window_key_at(bench, sequence, at) == key);
            }
        }
    }
}

// Returns false if the variant has no step.
static bool run_step(Bench *bench, uint64_t variant) {
    const Step *step = &bench->scheduler.step;
    bool has_drafts = draw(0, 5) == 0 && !bench->never_drafts, had_step = bench->unread.count;
    if (has_drafts) make_drafts(bench, variant);
    if (!scheduler_next(&bench->scheduler, variant)) {
        CHECK(step->copies.count == 0 && !bench->scheduler.too_long); // they would be lost
        read_step(bench);
        return had_step;
    }
    for (int home = 0; home < bench->scheduler.home_count; home++) check_sizes(&bench->scheduler, home);
    write_keys(bench, step);
    if (bench->states) advance_states(bench, step);
    if (bench->size.window) run_windows(bench, step);
    for (const Pick *pick = step->picks.items; pick < ARRAY_END(step->picks); pick++) {
        const Chunk *chunk = &step->chunks.items[pick->chunk];
        CHECK(sequence_length(pick->sequence) == chunk->first + chunk->count + 1);
        CHECK(sequence_left(pick->sequence) >= 0 && pick->sequence->prompt->variant == variant);
        for (int at = 0; at < chunk->first + chunk->count; at++)
            CHECK(*key_at(bench, chunk->sequence->home, sequence_cache_row(chunk->sequence, at)) ==
                  key_of(true_token(pick->sequence, at), pick->sequence));
    }
    read_step(bench);
    for (size_t i = 0; i < step->picks.count; i++) ARRAY_PUSH(bench->unread, step->picks.items[i].sequence);
    if (has_drafts || !bench->is_pipelined) read_step(bench);
    return true;
}

static void group_fill(Group *group, int length, int samples, int max_tokens, uint64_t variant) {
    group->prompt = (Prompt){group->tokens, length, max_tokens, variant};
    for (int i = 0; i < samples; i++) {
        group->sequences[i] = (Sequence){&group->prompt, i ? NULL : group->history};
        group->lengths[i] = max_tokens;
        for (int at = 0; at < max_tokens; at++) group->outcomes[i][at] = draw(0, 3) ? 0 : draw(0, 1000000);
        ARRAY_PUSH(group->prompt.sequences, &group->sequences[i]);
    }
}

// Lengthens the group's prompt, and gives it new sequences, of which some stop early.
static void group_start(Group *group, uint64_t variant) {
    int length = group->prompt.length;
    for (int i = draw(1, LONGEST_PART); i > 0; i--) group->tokens[length++] = draw(0, 30) == 0; // often alike
    group_fill(group, length, draw(1, MOST_SAMPLES), draw(1, LONGEST_PART), variant);
    for (int i = 0; i < MOST_SAMPLES; i++)
        if (draw(0, 1)) group->lengths[i] = draw(1, group->prompt.max_tokens);
}

static bool group_is_finished(const Group *group) {
    for (size_t i = 0; i < group->prompt.sequences.count; i++)
        if (!group->sequences[i].stopped || group->sequences[i].pending) return false;
    return true;
}

static void group_end(Group *group) {
    CHECK(group_is_finished(group));
    for (size_t i = 0; i < group->prompt.sequences.count; i++) free(group->sequences[i].tokens.items);
    free(group->prompt.sequences.items);
    free(group->prompt.running.items);
    free(group->prompt.waiting.items);
}

// Each turn's prompt is the last one, its first completion and an observation. With room, no full page of a
// prompt is computed twice.
static void test_episodes(bool roomy, bool has_states, int window) {
    Group groups[MOST_PROMPTS] = {0};
    int count = draw(1, MOST_PROMPTS);
    Bench bench;
    bench_open(&bench, roomy ? 1 : draw(1, MOST_HOMES),
               (CacheSize){roomy ? 2000 : pages_for(MOST_TOKENS) + draw(0, 20),
                           !has_states ? 0
                           : roomy     ? 1000
                                       : draw(2, 20),
                           window});
    // Drafts may pass a page's end without a snapshot, and a sequence may withdraw that of its double.
    bench.never_drafts = roomy && bench.states;
    for (int i = 0; i < count; i++)
        groups[i].history = draw(0, 2) ? scheduler_history(&bench.scheduler, i) : NULL;
    for (size_t turn = 0, reusable = 0; turn < TURNS; turn++) {
        for (Group *group = groups; group < groups + count; group++) {
            group_start(group, 0);
            if (bench.never_drafts) group->outcomes[0][0] = 2000000 + (int32_t)(group - groups);
            scheduler_add(&bench.scheduler, &group->prompt, 1);
        }
        size_t most_rows = bench.rows_run - reusable;
        while (run_step(&bench, 0)) continue;
        reusable = 0;
        for (Group *group = groups; group < groups + count; group++) {
            most_rows +=
                group->prompt.length + (group->prompt.sequences.count - 1) * (PAGE_ROWS - !has_states);
            for (size_t i = 0; i < group->prompt.sequences.count; i++)
                most_rows += group->sequences[i].tokens.count - !bench.is_pipelined;
            for (size_t i = 0; i < group->sequences->tokens.count; i++)
                group->tokens[group->prompt.length++] = group->sequences->tokens.items[i];
            reusable += (size_t)(group->prompt.length - 1) / PAGE_ROWS * PAGE_ROWS;
            group_end(group);
        }
        CHECK(!roomy || bench.rows_run <= most_rows);
    }
    bench_close(&bench);
}

// Returns how often a page changed hands in an episode that adds 20 tokens a turn.
static int64_t page_moves_of_episode(int turns, int homes, int states) {
    enum { OBSERVED = 17, DRAWN = 3 };
    static Group group;
    Bench bench;
    bench_open(&bench, homes, (CacheSize){100, states});
    bench.never_drafts = true;
    group.history = scheduler_history(&bench.scheduler, 0);
    for (int turn = 0, length = 0; turn < turns; turn++, length += DRAWN) {
        for (int i = 0; i < OBSERVED; i++) group.tokens[length++] = draw(0, 1000);
        group_fill(&group, length, 1, DRAWN, 0);
        scheduler_add(&bench.scheduler, &group.prompt, 1);
        while (run_step(&bench, 0)) continue;
        memcpy(group.tokens + length, group.outcomes[0], DRAWN * sizeof *group.tokens);
        group_end(&group);
    }
    int64_t moves = 0;
    for (int i = 0; i < homes; i++) moves += bench.scheduler.homes[i].pool.moves;
    bench_close(&bench);
    return moves;
}

// Every four turns fill five pages, and later ones cost what earlier ones did.
static void test_turns_cost_the_same(int homes, int states) {
    int64_t four = page_moves_of_episode(4, homes, states), eight = page_moves_of_episode(8, homes, states);
    CHECK(eight > four && page_moves_of_episode(12, homes, states) - eight == eight - four);
}

static void lose_cache(Bench *bench, Group *const *live, int count) {
    for (; bench->unread.count; bench->unread.count--)
        bench->unread.items[bench->unread.count - 1]->pending--;
    int homes = bench->scheduler.home_count;
    scheduler_reset(&bench->scheduler, homes, bench->size);
    memset(bench->window_cache, -1, sizeof(int32_t) * homes * window_pages(bench->size) * PAGE_ROWS);
    memset(bench->hashes, -1, sizeof(uint64_t) * homes * bench->states);
    memset(bench->cache, -1, sizeof(int32_t) * homes * bench->pages * PAGE_ROWS);
    for (int i = 0; i < count; i++) scheduler_add(&bench->scheduler, &live[i]->prompt, 1);
}

// Frees the finished groups, whose memory the scheduler must never read again. Returns how many are left.
static int end_finished(Bench *bench, Group **live, int count) {
    scheduler_drop_finished(&bench->scheduler);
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

// Prompts of several variants arrive, are aborted and lose the cache at any step, in homes that barely fit
// one.
static void test_traffic(bool has_states, int window) {
    static Group groups[ARRIVALS];
    Group *live[ARRIVALS];
    Bench bench;
    bench_open(&bench, draw(1, MOST_HOMES),
               (CacheSize){pages_for(2 * LONGEST_PART) + draw(0, 1) * draw(0, 40),
                           has_states ? draw(2, 30) : 0, window});
    for (int arrived = 0, count = 0, pace = draw(0, 12); arrived < ARRIVALS || count;) {
        if (arrived < ARRIVALS && draw(0, pace) == 0) {
            Group *group = live[count++] = &groups[arrived++];
            group->prompt.length = 0;
            group->history = draw(0, 1) ? scheduler_history(&bench.scheduler, arrived) : NULL;
            group_start(group, draw(0, VARIANTS - 1));
            scheduler_add(&bench.scheduler, &group->prompt, 1);
        }
        if (count && draw(0, 30) == 0) {
            Group *aborted = live[draw(0, count - 1)];
            for (int i = draw(0, 1); i < MOST_SAMPLES; i++) aborted->sequences[i].stopped = true;
        }
        if (draw(0, 100) == 0) lose_cache(&bench, live, count);
        count = end_finished(&bench, live, count);
        bool has_run = false;
        for (int i = 0, first = draw(0, VARIANTS - 1); i < VARIANTS && !has_run; i++)
            has_run = run_step(&bench, (first + i) % VARIANTS);
        CHECK(has_run || !count);
        if (count && !has_run) break;
    }
    bench_close(&bench);
}

// Returns the rows that run while a short request, which comes second, draws four tokens.
static size_t rows_until_short_ends(int length, int groups, StepLimits limits, int pages) {
    static Group others[MOST_PROMPTS], short_one;
    Bench bench;
    bench_open(&bench, 1, (CacheSize){pages});
    bench.scheduler.limits = limits;
    bench.scheduler.is_shared = true;
    for (int i = 0; i < groups; i++) {
        group_fill(&others[i], length, MOST_SAMPLES, LONGEST_PART, 0);
        scheduler_add(&bench.scheduler, &others[i].prompt, 1);
    }
    for (int i = 0; i < 3; i++) run_step(&bench, 0);
    size_t before = bench.rows_run;
    group_fill(&short_one, 3, 1, 4, 0);
    scheduler_add(&bench.scheduler, &short_one.prompt, 1);
    while (!group_is_finished(&short_one)) run_step(&bench, 0);
    size_t rows = bench.rows_run - before;
    while (run_step(&bench, 0)) continue;
    for (int i = 0; i < groups; i++) group_end(&others[i]);
    group_end(&short_one);
    bench_close(&bench);
    return rows;
}

static void test_short_requests_pass(void) {
    // A prefill of 15 chunks gets one at most, which is queued before the last token is read.
    CHECK(rows_until_short_ends(MOST_TOKENS, 1, (StepLimits){16, 8}, 100) <= 6 + 16);
    // Groups that want every place for 40 steps leave one.
    CHECK(rows_until_short_ends(5, 2, (StepLimits){16, 8}, 100) <= (size_t)6 * 8);
}

// Sequences that would not all fit at their longest still run together while they are short.
static void test_pages_are_taken_late(void) {
    static Group group;
    Bench bench;
    bench_open(&bench, 1, (CacheSize){2 * MOST_SAMPLES});
    bench.scheduler = (Scheduler){{16, 16}, false, bench.scheduler.homes, 1};
    group_fill(&group, 2, MOST_SAMPLES, LONGEST_PART, 0);
    scheduler_add(&bench.scheduler, &group.prompt, 1);
    size_t most_running = 0;
    while (run_step(&bench, 0)) most_running = MAX(most_running, group.prompt.running.count);
    CHECK(most_running == MOST_SAMPLES);
    group_end(&group);
    bench_close(&bench);
}

// The pool of windows is shorter than one prompt. The second prompt finds no window where it parts from the
// first, and leaves one there for the third.
static void test_windows_are_kept_where_prompts_part(void) {
    enum { COMMON = 10 * PAGE_ROWS, LENGTH = COMMON + 3 * PAGE_ROWS };
    static Group group;
    Bench bench;
    bench_open(&bench, 1, (CacheSize){100, 4, PAGE_ROWS});
    bench.scheduler.limits.prefill_rows = 2 * PAGE_ROWS;
    for (int i = 0; i < 3; i++) {
        group.tokens[COMMON] = i;
        group_fill(&group, LENGTH, 1, 1, 0);
        scheduler_add(&bench.scheduler, &group.prompt, 1);
        bench.rows_run = 0;
        while (run_step(&bench, 0)) continue;
        CHECK(bench.rows_run == (i < 2 ? LENGTH : LENGTH - COMMON));
        group_end(&group);
    }
    bench_close(&bench);
}

int main(void) {
    for (int i = 0; i < 800; i++) test_episodes(i % 2, i >= 400, 0);
    for (int i = 0; i < 400; i++) test_episodes(i % 2, true, draw(1, 50));
    for (int i = 0; i < 600; i++) test_traffic(i >= 300, 0);
    for (int i = 0; i < 300; i++) test_traffic(true, draw(1, 50));
    test_windows_are_kept_where_prompts_part();
    for (int i = 0; i < 10; i++) test_short_requests_pass();
    test_pages_are_taken_late();
    for (int homes = 1; homes <= MOST_HOMES; homes++) {
        test_turns_cost_the_same(homes, 0);
        test_turns_cost_the_same(homes, 10);
    }
    return check_status();
}
