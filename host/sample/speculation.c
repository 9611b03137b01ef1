#include "host/sample/speculation.h"

#include "host/dist/world.h"
#include "host/sample/request.h"

enum { MOST_DRAFTING_STEPS = 64 }; // before a plain one is timed again

static const float least_speedup = 1.03f; // for which to give up queuing steps ahead
static const float named_chance = 0.25f;  // below which a drafter that was asked for by name stops
static const float prior_cost = 0.3f, prior_weight = 0.25f, cost_fading = 0.99f;

void speculation_free(Speculation *speculation) {
    ngrams_free(&speculation->ngrams);
    free(speculation->timings.items);
    free(speculation->candidates.items);
}

static int batch_size_of(int sequences) {
    int size = 0;
    while (size < BATCH_SIZES - 1 && sequences >> (size + 1)) size++;
    return size;
}

// The time that a draft adds to a step, in units of the step's time for one sequence. Without measurements it
// drifts back to a guess, so that a drafter that has lost is tried again.
static float draft_cost(const Speculation *s, Drafter drafter, int sequences) {
    CostFit fit = s->costs[drafter][batch_size_of(sequences)];
    return MAX((fit.xy + prior_cost * prior_weight) / (fit.xx + prior_weight), 0.01f);
}

void speculation_time(Speculation *s, Timing timing) {
    ARRAY_PUSH(s->timings, timing);
    s->drafting_steps = timing.drafts ? s->drafting_steps + 1 : 0;
    if (!timing.drafts) s->plain_sequences = timing.sequences;
}

static bool is_near(int sequences, int timed) {
    return 4 * abs(sequences - timed) <= timed;
}

static void update_costs(Speculation *s, Timing timing) {
    int size = batch_size_of(timing.sequences);
    for (Drafter drafter = 0; drafter < DRAFTERS; drafter++) {
        CostFit *fit = &s->costs[drafter][size];
        *fit = (CostFit){fit->xy * cost_fading, fit->xx * cost_fading};
    }
    if (!timing.drafts) {
        // A step that something else held up says little.
        if (timing.sequences == s->plain.sequences && s->plain.seconds > 0)
            timing.seconds = (s->plain.seconds + MIN(timing.seconds, 2 * s->plain.seconds)) / 2;
        s->plain = timing;
    } else if (is_near(timing.sequences, s->plain.sequences) && s->plain.seconds > 0) {
        float x = (float)(timing.sequences + timing.drafts) / (float)s->plain.sequences - 1;
        float y = MIN((float)(timing.seconds / s->plain.seconds) - 1, 2 * x + 1);
        s->costs[timing.drafter][size].xy += x * y;
        s->costs[timing.drafter][size].xx += x * x;
    }
}

void speculation_all_update_costs(Speculation *s) {
    if (!s->timings.count) return;
    Timing *timings =
        world_gather(s->timings.items, world_rank() ? 0 : s->timings.count * sizeof(Timing), NULL);
    for (size_t i = 0; i < s->timings.count; i++) update_costs(s, timings[i]);
    free(timings);
    s->timings.count = 0;
}

// Lists the variant's sequences that may have drafts, and returns how many of its sequences run.
static int list_candidates(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int sequences = 0;
    s->candidates.count = 0;
    for (size_t i = 0; i < scheduler->prompts.count; i++) {
        const Prompt *prompt = scheduler->prompts.items[i];
        for (size_t at = 0; prompt->variant == variant && at < prompt->running.count; at++) {
            Sequence *sequence = prompt->running.items[at];
            sequences += sequence_left(sequence) > 0;
            if (prompt->request->speculate && sequence_can_draft(sequence))
                ARRAY_PUSH(s->candidates, (Candidate){sequence});
        }
    }
    return sequences;
}

static Speculate mode_of(const Candidate *candidate) {
    return candidate->sequence->prompt->request->speculate;
}

static Drafts drafts_of(const Speculation *s, const Sequence *sequence, float least_chance) {
    return ngrams_draft(&s->ngrams, sequence, MIN(MOST_DRAFTS, sequence_left(sequence) - 1), least_chance);
}

// What "auto" expects of a drafter: the tokens for each unit of time, over those of a plain step.
typedef struct {
    Drafter drafter;
    float speedup, least_chance;
} Plan;

// A draft pays if its chance over its cost is above the speed-up, which a few rounds settle (Dinkelbach).
static Plan plan_for(Speculation *s, Drafter drafter, int sequences) {
    float cost = draft_cost(s, drafter, sequences);
    Candidate *first = s->candidates.items, *end = first + s->candidates.count;
    for (Candidate *c = first; c < end; c++)
        if (mode_of(c) == SPECULATE_AUTO) c->drafts = drafts_of(s, c->sequence, cost);
    Plan plan = {drafter, 1};
    for (int round = 0; round < 3 && (!round || plan.speedup > 1); round++) {
        float tokens = (float)sequences, time = tokens;
        plan.least_chance = cost * plan.speedup;
        for (const Candidate *c = first; c < end; c++)
            for (int i = 0; i < c->drafts.count && c->drafts.chances[i] >= plan.least_chance; i++) {
                tokens += c->drafts.chances[i];
                time += cost;
            }
        plan.speedup = tokens / time;
    }
    return plan;
}

// Its speed-up is 0 if drafts don't pay, or if their cost can't be judged without a plain step.
static Plan plan_auto(Speculation *s, int sequences) {
    if (!s->candidates.count || s->drafting_steps >= MOST_DRAFTING_STEPS ||
        !is_near(sequences, s->plain_sequences))
        return (Plan){0};
    Plan plan = plan_for(s, DRAFTER_SIBLINGS, sequences);
    return plan.speedup >= least_speedup ? plan : (Plan){0};
}

bool speculation_is_due(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int sequences = list_candidates(s, scheduler, variant);
    for (size_t i = 0; i < s->candidates.count; i++)
        if (mode_of(&s->candidates.items[i]) != SPECULATE_AUTO) return true;
    return plan_auto(s, sequences).speedup > 0;
}

void speculation_draft(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    Plan plan = plan_auto(s, list_candidates(s, scheduler, variant));
    for (Candidate *c = s->candidates.items; c < s->candidates.items + s->candidates.count; c++) {
        Sequence *sequence = c->sequence;
        bool is_named = mode_of(c) != SPECULATE_AUTO;
        if (!is_named && plan.speedup == 0) continue;
        Drafts drafts = is_named ? drafts_of(s, sequence, named_chance) : c->drafts;
        for (int i = 0; i < drafts.count && (is_named || drafts.chances[i] >= plan.least_chance); i++)
            sequence->drafts[sequence->draft_count++] = drafts.tokens[i];
    }
}
