#include "host/sample/scheduler.h"

#include <string.h>

#include "host/sample/states.h"

enum {
    PAUSE_STEPS = 7,    // that other requests get to themselves between the chunks of a long prefill
    KEPT_PLACES = 8,    // one place in this many is kept for a request that has none
    MISS_WEIGHT = 4,    // of a row to prefill, against a position of a home's load
    SNAPSHOT_SHARE = 4, // one state in this many is kept for snapshots
    GROWTH_SHARE = 8,   // a sequence should be able to grow by one part in this many before pages run out
};

static void open_on(Home *home, Sequence *sequence, const Sequence *sibling) {
    sequence_open(sequence, &home->pool, sibling);
    states_open(sequence, &home->states, &home->pool);
    window_open(sequence, &home->window, &home->pool);
}

static void close_on(Home *home, Sequence *sequence) {
    sequence_publish(sequence, &home->pool);
    states_close(sequence, &home->states);
    window_close(sequence, &home->window, &home->pool);
    sequence_close(sequence, &home->pool);
}

History *scheduler_history(Scheduler *s, int number) {
    while ((int)s->histories.count <= number) ARRAY_PUSH(s->histories, NULL);
    if (!s->histories.items[number]) s->histories.items[number] = NEW(History, 1);
    return s->histories.items[number];
}

void scheduler_forget(Scheduler *s, int number) {
    History **history = &s->histories.items[number];
    if (*history) history_clear(*history);
    free(*history);
    *history = NULL;
}

void scheduler_forget_all(Scheduler *s) {
    for (; s->histories.count; s->histories.count--) scheduler_forget(s, (int)s->histories.count - 1);
}

static void reclaim_pages(const Scheduler *s, const Home *home) {
    for (size_t i = 0; i < s->histories.count; i++) {
        History *history = s->histories.items[i];
        if (history && history->pool == &home->pool) history_return_pages(history);
    }
}

static bool has_pages(const Scheduler *s, const Home *home, int count) {
    if (count > home->pool.free_count) reclaim_pages(s, home);
    return count <= home->pool.free_count;
}

static int missing_pages(const Sequence *sequence) {
    return pages_for(sequence_length(sequence)) - (int)sequence->pages.count;
}

static void remove_running(Scheduler *s, Prompt *prompt, size_t index) {
    Sequence **place = &prompt->running.items[index];
    Home *home = &s->homes[(*place)->home];
    close_on(home, *place);
    home->running--;
    memmove(place, place + 1, (--prompt->running.count - index) * ARRAY_ITEM_SIZE(prompt->running));
}

static void drop_spent_waiting(Prompt *prompt) {
    while (prompt->waiting.count && !sequence_left(prompt->waiting.items[prompt->waiting.count - 1]))
        prompt->waiting.count--;
}

void scheduler_drop_finished(Scheduler *s) {
    size_t kept = 0;
    for (size_t i = 0; i < s->prompts.count; i++) {
        Prompt *prompt = s->prompts.items[i];
        for (size_t at = prompt->running.count; at-- > 0;)
            if (!sequence_left(prompt->running.items[at])) remove_running(s, prompt, at);
        drop_spent_waiting(prompt);
        if (prompt->running.count || prompt->waiting.count) s->prompts.items[kept++] = prompt;
    }
    s->prompts.count = kept;
}

void scheduler_reset(Scheduler *s, int homes, CacheSize size) {
    for (size_t i = 0; i < s->prompts.count; i++)
        for (Prompt *prompt = s->prompts.items[i]; prompt->running.count;)
            remove_running(s, prompt, prompt->running.count - 1);
    s->prompts.count = s->paused = s->too_long = 0;
    for (int i = 0; i < s->home_count; i++) {
        reclaim_pages(s, &s->homes[i]);
        page_pool_free(&s->homes[i].pool);
        page_pool_free(&s->homes[i].states);
        page_pool_free(&s->homes[i].window.pool);
    }
    free(s->homes);
    s->homes = NEW(Home, homes);
    s->home_count = homes;
    for (int i = 0; i < homes; i++)
        s->homes[i] = (Home){page_pool_create(size.pages), page_pool_create(recurrent_states(size)),
                             .window = {size.window, page_pool_create(window_pages(size))}};
}

void scheduler_free(Scheduler *s) {
    scheduler_reset(s, 0, (CacheSize){0});
    scheduler_forget_all(s);
    free(s->histories.items);
    free(s->homes);
    free(s->prompts.items);
    free(s->step.chunks.items);
    free(s->step.picks.items);
    free(s->step.copies.items);
}

// A request's tickets count on from the latest that has started, so merging by ticket is a round robin.
void scheduler_add(Scheduler *s, Prompt *prompts, int count) {
    size_t old = s->prompts.count;
    for (int i = 0; i < count; i++) ARRAY_PUSH(s->prompts, NULL);
    for (int i = count - 1; i >= 0; i--) {
        Prompt *prompt = &prompts[i];
        prompt->ticket = s->ticket + 1 + i;
        prompt->is_blocked = false;
        prompt->waiting.count = 0;
        for (size_t at = prompt->sequences.count; at-- > 0;)
            ARRAY_PUSH(prompt->waiting, prompt->sequences.items[at]);
        for (; old > 0 && s->prompts.items[old - 1]->ticket > prompt->ticket; old--)
            s->prompts.items[old + i] = s->prompts.items[old - 1];
        s->prompts.items[old + i] = prompt;
    }
}

// Pre-empts the home's latest sequence, among the prompts that have more than `spared` running.
static bool preempt(Scheduler *s, int home, size_t spared) {
    for (size_t i = s->prompts.count; i-- > 0;) {
        Prompt *prompt = s->prompts.items[i];
        for (size_t at = prompt->running.count; prompt->running.count > spared && at-- > 0;) {
            if (prompt->running.items[at]->home != home) continue;
            ARRAY_PUSH(prompt->waiting, prompt->running.items[at]);
            remove_running(s, prompt, at);
            s->preemptions++;
            return true;
        }
    }
    return false;
}

static void grow_running(Scheduler *s, Prompt *prompt) {
    for (size_t i = 0; i < prompt->running.count;) {
        Sequence *sequence = prompt->running.items[i];
        Home *home = &s->homes[sequence->home];
        if (has_pages(s, home, missing_pages(sequence))) {
            sequence_grow(sequence, &home->pool, sequence_length(sequence));
            i++;
        } else if (!s->is_shared || !preempt(s, sequence->home, 1)) {
            preempt(s, sequence->home, 0);
        }
    }
}

// The pages that a sequence will soon take. Its last token never enters the cache.
static int growth_of(const Sequence *sequence) {
    int length = sequence_length(sequence), drawn = length - sequence->prompt->length;
    return MIN(pages_for(length + sequence_left(sequence) - 1) - pages_for(length),
               1 + drawn / PAGE_ROWS / GROWTH_SHARE);
}

// A sequence that prefills its prompt stands for the siblings that will fork from it.
static void count_on_home(Scheduler *s, const Sequence *sequence) {
    const Prompt *prompt = sequence->prompt;
    int64_t followers = sequence->cached < prompt->length ? (int64_t)prompt->waiting.count : 0;
    s->homes[sequence->home].headroom += growth_of(sequence);
    s->homes[sequence->home].load += sequence_length(sequence) * (1 + followers);
}

static void begin_step(Scheduler *s, uint64_t variant) {
    s->step.chunks.count = s->step.picks.count = s->step.copies.count = 0;
    scheduler_drop_finished(s);
    for (size_t i = 0; i < s->prompts.count; i++)
        if (s->prompts.items[i]->variant == variant) grow_running(s, s->prompts.items[i]);
    for (Home *home = s->homes; home < s->homes + s->home_count; home++)
        *home = (Home){home->pool,    home->states,           home->window,
                       home->running, s->limits.prefill_rows, s->limits.running};
    for (size_t i = 0; i < s->prompts.count; i++)
        for (size_t at = 0; at < s->prompts.items[i]->running.count; at++) {
            Sequence *sequence = s->prompts.items[i]->running.items[at];
            states_settle(sequence, &s->homes[sequence->home].states);
            window_slide(sequence, &s->homes[sequence->home].window);
            count_on_home(s, sequence);
        }
    for (Home *home = s->homes; home < s->homes + s->home_count; home++) {
        home->spare_states = home->states.free_count - home->running;
        home->window.spare = home->window.pool.count - home->running * window_share(home->window.size);
    }
}

typedef enum {
    RUNS,
    PAUSED,  // it is a long prefill, and this step is for the others
    NO_ROOM, // in this step
    BLOCKED, // until other sequences end
} Outcome;

static bool is_long(const Scheduler *s, int rows) {
    return rows > s->limits.prefill_rows;
}

// Whether a sequence with that many rows to run can have some in this step. A single row is not a prefill.
static Outcome find_room(const Scheduler *s, const Home *home, int rows) {
    if (is_long(s, rows) && s->is_shared && s->paused < PAUSE_STEPS) return PAUSED;
    return home->picks < s->limits.running && (rows == 1 || home->prefill_room) ? RUNS : NO_ROOM;
}

static void add_pick(Scheduler *s, Home *home, Sequence *sequence) {
    ARRAY_PUSH(s->step.picks, (Pick){sequence, (int)s->step.chunks.count - 1});
    sequence->pending++;
    home->picks++;
}

// Drafts take only the pages that are free.
static void fit_drafts(Home *home, Sequence *sequence) {
    int length = sequence_length(sequence);
    int spare = ((int)sequence->pages.count + home->pool.free_count) * PAGE_ROWS - length;
    sequence->draft_count = MIN(sequence->draft_count, MIN(spare, home->draft_room));
    home->draft_room -= sequence->draft_count;
    sequence_grow(sequence, &home->pool, length + sequence->draft_count);
}

// Its pages can serve another chunk of the same step, since a layer stores every key before it reads any.
static void add_chunk(Scheduler *s, Sequence *sequence, int settled) {
    const Prompt *prompt = sequence->prompt;
    Home *home = &s->homes[sequence->home];
    int length = sequence_length(sequence), rows = length - sequence->cached;
    if (rows > 1) {
        rows = states_limit_rows(sequence, &home->states, MIN(rows, home->prefill_room));
        rows = window_limit_rows(sequence, &home->window, rows);
        home->prefill_room -= rows;
    }
    fit_drafts(home, sequence);
    sequence_publish(sequence, &home->pool); // the token that ends a page may only now be known
    states_advance(sequence, &home->states, rows, &home->spare_states);
    ARRAY_PUSH(s->step.chunks, (Chunk){sequence, sequence->cached, rows, sequence->draft_count, settled});
    sequence->cached += rows;
    sequence_publish(sequence, &home->pool);
    window_advance(sequence, &home->window, &home->pool, sequence->cached - rows);
    if (sequence->cached < length) return;
    if (length > prompt->length) add_pick(s, home, sequence);
    for (size_t i = 0; length == prompt->length && i < prompt->sequences.count; i++) {
        Sequence *sibling = prompt->sequences.items[i];
        if (!sibling->stopped && sequence_length(sibling) == length) add_pick(s, home, sibling);
    }
}

// Whether the home can take an open sequence and still leave pages for its others to grow. A short sequence
// needs less of that headroom.
static bool can_hold(const Scheduler *s, const Home *home, const Sequence *sequence) {
    bool is_extra = s->is_shared && sequence->prompt->running.count > 0;
    if (home->running >= s->limits.running - (is_extra ? s->limits.running / KEPT_PLACES : 0)) return false;
    const Window *window = &home->window;
    int states = window->size ? window->pool.count / window_share(window->size) : home->states.count;
    if (states && home->running >= states - states / SNAPSHOT_SHARE) return false;
    if (home->states.count && !home->states.free_count) return false;
    int pages = missing_pages(sequence);
    int headroom = home->running ? MIN(home->headroom + growth_of(sequence), 4 * pages) : 0;
    return has_pages(s, home, pages + headroom);
}

// Starts the next waiting sequence, which forks from `sibling` unless that is NULL.
static Outcome start_on(Scheduler *s, int home_index, Prompt *prompt, const Sequence *sibling) {
    Sequence *sequence = prompt->waiting.items[prompt->waiting.count - 1];
    Home *home = &s->homes[home_index];
    open_on(home, sequence, sibling);
    int length = sequence_length(sequence);
    int copied_to = sibling && length > prompt->length && !home->states.count && !home->window.size
                        ? MAX(prompt->length, sequence->cached)
                        : sequence->cached;
    Outcome outcome = can_hold(s, home, sequence) ? find_room(s, home, length - copied_to) : BLOCKED;
    if (outcome == RUNS && home->window.spare < window_share(home->window.size)) outcome = NO_ROOM;
    if (outcome != RUNS) {
        close_on(home, sequence);
        return outcome;
    }
    if (sequence->history) history_return_pages(sequence->history); // those of another home or variant
    sequence_grow(sequence, &home->pool, length);
    for (; sibling && sequence->cached < copied_to; sequence->cached++)
        ARRAY_PUSH(s->step.copies, (Copy){home_index, sequence_cache_row(sibling, sequence->cached),
                                          sequence_cache_row(sequence, sequence->cached)});
    sequence->home = home_index;
    home->running++;
    home->window.spare -= window_share(home->window.size);
    prompt->waiting.count--;
    ARRAY_PUSH(prompt->running, sequence);
    count_on_home(s, sequence);
    add_chunk(s, sequence, 0);
    drop_spent_waiting(prompt);
    return RUNS;
}

// Starts it on the home with the least load and the most of its prefix, of those that can hold it.
static Outcome start_anywhere(Scheduler *s, Prompt *prompt) {
    Sequence *sequence = prompt->waiting.items[prompt->waiting.count - 1];
    int best = 0, length = sequence_length(sequence);
    if (pages_for(length) > s->homes->pool.count) s->too_long = length;
    int64_t least = INT64_MAX;
    for (int i = 0; s->home_count > 1 && i < s->home_count; i++) {
        Home *home = &s->homes[i];
        open_on(home, sequence, NULL);
        int64_t cost = home->load + MISS_WEIGHT * (int64_t)(length - sequence->cached);
        if (cost < least && can_hold(s, home, sequence)) {
            least = cost;
            best = i;
        }
        close_on(home, sequence);
    }
    return start_on(s, best, prompt, NULL);
}

// `sibling` had the whole prompt cached before this step, or is NULL. True if later prompts may start.
static bool start_waiting(Scheduler *s, Prompt *prompt, const Sequence *sibling) {
    if (prompt->running.count && !sibling) return true; // they will fork from the one that is prefilling
    Outcome outcome = sibling ? RUNS : BLOCKED;
    while (outcome == RUNS && prompt->waiting.count) outcome = start_on(s, sibling->home, prompt, sibling);
    if (outcome == BLOCKED && (!sibling || s->home_count > 1)) outcome = start_anywhere(s, prompt);
    if (prompt->running.count) s->ticket = MAX(s->ticket, prompt->ticket);
    prompt->is_blocked = outcome == BLOCKED && !prompt->running.count;
    return outcome == RUNS || outcome == PAUSED || (s->is_shared && prompt->running.count);
}

static void add_running(Scheduler *s, const Prompt *prompt) {
    for (size_t i = 0; i < prompt->running.count; i++) {
        Sequence *sequence = prompt->running.items[i];
        if (find_room(s, &s->homes[sequence->home], sequence_length(sequence) - sequence->cached) == RUNS)
            add_chunk(s, sequence, sequence->cached);
        else
            sequence->draft_count = 0;
    }
}

static void fill_step(Scheduler *s, uint64_t variant) {
    bool may_start = true;
    for (size_t i = 0; i < s->prompts.count; i++) {
        Prompt *prompt = s->prompts.items[i];
        if (prompt->variant != variant) {
            may_start &= !prompt->is_blocked; // or it might never get what it waits for
            continue;
        }
        const Sequence *last =
            prompt->running.count ? prompt->running.items[prompt->running.count - 1] : NULL;
        const Sequence *sibling = last && last->cached >= prompt->length ? last : NULL;
        add_running(s, prompt);
        if (may_start && prompt->waiting.count) may_start = start_waiting(s, prompt, sibling);
    }
}

bool scheduler_next(Scheduler *s, uint64_t variant) {
    begin_step(s, variant);
    fill_step(s, variant);
    if (!s->step.chunks.count && s->paused < PAUSE_STEPS) {
        s->paused = PAUSE_STEPS;
        fill_step(s, variant);
    }
    s->paused = MIN(s->paused + 1, PAUSE_STEPS);
    for (size_t i = 0; i < s->step.chunks.count; i++) {
        const Chunk *chunk = &s->step.chunks.items[i];
        if (is_long(s, sequence_known(chunk->sequence) - chunk->first)) s->paused = 0;
    }
    return s->step.chunks.count > 0;
}
