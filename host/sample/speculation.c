#include "host/sample/speculation.h"

#include "host/dist/world.h"
#include "host/sample/request.h"

enum { MOST_DRAFTING_STEPS = 64 }; // before a plain one is timed again
enum { NAMED_MTP_DRAFTS = 3 };

// Keeping the table costs the host a microsecond or two a token. Where that could show, it rests after this
// many steps that had no use for it: one prompt in SCOUTS is followed, and one step in as many is planned.
enum { IDLE_STEPS = 16, LARGE_BATCH = 32, SCOUTS = 16 };
static const double quick_token_seconds = 2e-4;

static const float least_speedup = 1.03f; // for which to give up queuing steps ahead
static const float named_chance = 0.25f;  // below which the table's drafts end, when it is asked for by name
static const float prior_cost = 0.3f, cost_weight = 0.25f, cost_fading = 0.99f;
static const float prior_mtp_chance = 0.6f, mtp_weight = 16, mtp_fading = 0.998f, sequence_fading = 0.95f;

void speculation_free(Speculation *speculation) {
    ngrams_free(&speculation->ngrams);
    free(speculation->unlearned.items);
    free(speculation->timings.items);
    free(speculation->candidates.items);
}

// Costs

static int batch_size_of(int sequences) {
    int size = 0;
    while (size < BATCH_SIZES - 1 && sequences >> (size + 1)) size++;
    return size;
}

// The time that a draft adds to a step, in units of the step's time for one sequence. Without measurements it
// drifts back to a guess, so that a drafter that has lost is tried again.
static float draft_cost(const Speculation *s, Drafter drafter, int sequences) {
    CostFit fit = s->costs[drafter][batch_size_of(sequences)];
    return MAX((fit.xy + prior_cost * cost_weight) / (fit.xx + cost_weight), 0.01f);
}

void speculation_time(Speculation *s, Timing timing) {
    ARRAY_PUSH(s->timings, timing);
    s->drafting_steps = timing.drafts ? s->drafting_steps + 1 : 0;
    if (timing.drafts) return;
    s->plain_sequences = timing.sequences;
    for (Tally *tally = s->mtp; tally < s->mtp + MOST_MTP_DRAFTS; tally++)
        *tally = (Tally){tally->tries * mtp_fading, tally->hits * mtp_fading};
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

// Chances

bool speculation_trusts_mtp(const Speculation *s) {
    return s->mtp->tries < 2 * mtp_weight || s->mtp->hits > 0.1f * s->mtp->tries;
}

static Speculate mode_of(const Sequence *sequence) {
    return sequence->prompt->request->speculate;
}

static bool is_idle(const Speculation *s) {
    return s->idle_steps >= IDLE_STEPS;
}

// Whether the table keeps up with the sequence's prompt.
static bool is_followed(const Speculation *s, const Scheduler *scheduler, const Sequence *sequence) {
    if (mode_of(sequence) != SPECULATE_AUTO) return mode_of(sequence) == SPECULATE_SIBLINGS;
    return !is_idle(s) || sequence->prompt->ticket % SCOUTS == 0 ||
           (scheduler->prompts.count && sequence->prompt == scheduler->prompts.items[0]);
}

// A last token may be of a broken step, and leads to no other.
static int useful_tokens(const Sequence *sequence) {
    return (int)sequence->tokens.count - (sequence->stopped && sequence->tokens.count);
}

static void learn_tokens(Speculation *s, Sequence *sequence, int count) {
    for (; sequence->learned < count; sequence->learned++)
        ngrams_learn(&s->ngrams, sequence, sequence->prompt->length + sequence->learned);
}

// Learns what the prompt and its sequences had before the last `count` tokens of this one.
static void catch_up(Speculation *s, Sequence *sequence, int count) {
    Prompt *prompt = sequence->prompt;
    for (prompt->learned = MAX(prompt->learned, 1); prompt->learned < prompt->length; prompt->learned++)
        ngrams_learn(&s->ngrams, sequence, prompt->learned);
    if (sequence->learned >= (int)sequence->tokens.count - count) return;
    for (size_t i = 0; i < prompt->sequences.count; i++) {
        Sequence *sibling = prompt->sequences.items[i];
        learn_tokens(s, sibling,
                     MIN(useful_tokens(sibling), (int)sibling->tokens.count - (sibling == sequence) * count));
    }
}

void speculation_note(Speculation *s, const Scheduler *scheduler, Sequence *sequence, int count) {
    int first = sequence_known(sequence) - count;
    for (int i = 0; sequence->drafter == DRAFTER_MTP && i < MIN(count, sequence->draft_count); i++) {
        bool is_hit = sequence_token(sequence, first + i) == sequence->drafts[i];
        tally_add(&s->mtp[i], is_hit, mtp_fading);
        tally_add(&sequence->mtp, is_hit, sequence_fading);
    }
    if (!count || !is_followed(s, scheduler, sequence)) return;
    catch_up(s, sequence, count);
    for (int i = sequence->learned; i < useful_tokens(sequence); i++)
        ngrams_test(&s->ngrams, sequence, sequence->prompt->length + i);
    ARRAY_PUSH(s->unlearned, sequence);
}

void speculation_learn(Speculation *s) {
    for (size_t i = 0; i < s->unlearned.count; i++)
        learn_tokens(s, s->unlearned.items[i], useful_tokens(s->unlearned.items[i]));
    s->unlearned.count = 0;
}

// The MTP layer drafts from the state that the last step left. Its chances are those of all sequences, drawn
// towards this one's.
static Drafts mtp_drafts(const Speculation *s, const Sequence *sequence, int most) {
    if (!sequence->prompt->with_mtp || !sequence->state_step || sequence->state_step != s->mtp_step)
        return (Drafts){0};
    Drafts drafts = {MIN(most, MOST_MTP_DRAFTS)};
    float so_far = 1;
    for (int i = 0; i < drafts.count; i++) {
        so_far *=
            tally_chance(sequence->mtp, tally_chance(s->mtp[i], prior_mtp_chance, mtp_weight), mtp_weight);
        drafts.chances[i] = so_far;
    }
    return drafts;
}

static Drafts drafts_of(const Speculation *s, const Sequence *sequence, Drafter drafter, int most,
                        float least_chance) {
    most = MIN(most, sequence_left(sequence) - 1);
    return drafter == DRAFTER_MTP ? mtp_drafts(s, sequence, most)
                                  : ngrams_draft(&s->ngrams, sequence, most, least_chance);
}

// Choosing

// Lists the variant's sequences that may have drafts, and returns how many of its sequences run.
static int list_candidates(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int sequences = 0;
    s->candidates.count = 0;
    for (size_t i = 0; i < scheduler->prompts.count; i++) {
        const Prompt *prompt = scheduler->prompts.items[i];
        for (size_t at = 0; prompt->variant == variant && at < prompt->running.count; at++) {
            Sequence *sequence = prompt->running.items[at];
            sequences += sequence_left(sequence) > 0;
            if (sequence_can_draft(sequence) && (prompt->with_mtp || is_followed(s, scheduler, sequence)))
                ARRAY_PUSH(s->candidates, (Candidate){sequence});
        }
    }
    return sequences;
}

// What "auto" expects of a drafter: the tokens for each unit of time, over those of a plain step.
typedef struct {
    Drafter drafter;
    float speedup, least_chance;
} Plan;

// A draft pays if its chance over its cost is above the speed-up, which a few rounds settle (Dinkelbach).
static Plan best_plan(const Speculation *s, Drafter drafter, float cost, int sequences) {
    Plan plan = {drafter, 1};
    for (int round = 0; sequences && round < 3 && (!round || plan.speedup > 1); round++) {
        float tokens = (float)sequences, time = tokens;
        plan.least_chance = cost * plan.speedup;
        for (size_t at = 0; at < s->candidates.count; at++) {
            const Drafts *drafts = &s->candidates.items[at].drafts[drafter];
            for (int i = 0; i < drafts->count && drafts->chances[i] >= plan.least_chance; i++) {
                tokens += drafts->chances[i];
                time += cost;
            }
        }
        plan.speedup = tokens / time;
    }
    return plan;
}

// While the table is idle, the scouts stand for all, and what they find only wakes it.
static Plan plan_siblings(Speculation *s, const Scheduler *scheduler, int sequences) {
    bool is_quick = s->plain.sequences && s->plain.seconds < quick_token_seconds * s->plain.sequences;
    if (sequences < LARGE_BATCH && !is_quick) s->idle_steps = 0;
    bool was_idle = is_idle(s);
    if (was_idle && ++s->idle_steps < IDLE_STEPS + SCOUTS) return (Plan){0};
    float cost = draft_cost(s, DRAFTER_SIBLINGS, sequences);
    int followed = 0;
    for (Candidate *c = s->candidates.items; c < ARRAY_END(s->candidates); c++) {
        if (mode_of(c->sequence) != SPECULATE_AUTO || !is_followed(s, scheduler, c->sequence)) continue;
        c->drafts[DRAFTER_SIBLINGS] = drafts_of(s, c->sequence, DRAFTER_SIBLINGS, MOST_DRAFTS, cost);
        followed++;
    }
    Plan plan = best_plan(s, DRAFTER_SIBLINGS, cost, was_idle ? followed : sequences);
    s->idle_steps = plan.speedup >= least_speedup ? 0 : MIN(s->idle_steps + 1, IDLE_STEPS);
    return was_idle ? (Plan){0} : plan;
}

static Plan plan_mtp(Speculation *s, int sequences) {
    for (Candidate *c = s->candidates.items; c < ARRAY_END(s->candidates); c++)
        if (mode_of(c->sequence) == SPECULATE_AUTO)
            c->drafts[DRAFTER_MTP] = drafts_of(s, c->sequence, DRAFTER_MTP, MOST_DRAFTS, 0);
    return best_plan(s, DRAFTER_MTP, draft_cost(s, DRAFTER_MTP, sequences), sequences);
}

// Its speed-up is 0 if drafts don't pay, or if their cost can't be judged without a plain step.
static Plan plan_auto(Speculation *s, const Scheduler *scheduler, int sequences) {
    if (!s->candidates.count || s->drafting_steps >= MOST_DRAFTING_STEPS ||
        !is_near(sequences, s->plain_sequences))
        return (Plan){0};
    Plan siblings = plan_siblings(s, scheduler, sequences), mtp = plan_mtp(s, sequences);
    Plan best = mtp.speedup > siblings.speedup ? mtp : siblings;
    return best.speedup >= least_speedup ? best : (Plan){0};
}

bool speculation_is_due(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int sequences = list_candidates(s, scheduler, variant);
    for (size_t i = 0; i < s->candidates.count; i++)
        if (mode_of(s->candidates.items[i].sequence) != SPECULATE_AUTO) return true;
    return plan_auto(s, scheduler, sequences).speedup > 0;
}

static void give_drafts(Sequence *sequence, Drafter drafter, Drafts drafts, float least_chance) {
    sequence->drafter = drafter;
    for (int i = 0; i < drafts.count && drafts.chances[i] >= least_chance; i++)
        sequence->drafts[sequence->draft_count++] = drafts.tokens[i];
}

static void give_named_drafts(const Speculation *s, Sequence *sequence) {
    Drafter drafter = mode_of(sequence) == SPECULATE_MTP ? DRAFTER_MTP : DRAFTER_SIBLINGS;
    int most = sequence->prompt->request->most_drafts;
    if (!most) most = drafter == DRAFTER_MTP ? NAMED_MTP_DRAFTS : MOST_DRAFTS;
    give_drafts(sequence, drafter, drafts_of(s, sequence, drafter, most, named_chance), 0);
}

void speculation_draft(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    Plan plan = plan_auto(s, scheduler, list_candidates(s, scheduler, variant));
    for (const Candidate *c = s->candidates.items; c < ARRAY_END(s->candidates); c++) {
        if (mode_of(c->sequence) != SPECULATE_AUTO)
            give_named_drafts(s, c->sequence);
        else if (plan.speedup > 0)
            give_drafts(c->sequence, plan.drafter, c->drafts[plan.drafter], plan.least_chance);
    }
}
