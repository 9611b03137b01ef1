#include "host/sample/speculation.h"

#include "host/base/clock.h"
#include "host/sample/request.h"

enum { NAMED_MTP_DRAFTS = 3 };
enum { HORIZON = 128 }; // steps, within which learning what the table has missed must pay

static const float least_gain = 0.03f;   // in speed, for which to draft
static const float named_chance = 0.25f; // below which the table's drafts end, when it is asked for by name
static const float prior_mtp_chance = 0.6f, mtp_weight = 16, mtp_fading = 0.998f, sequence_fading = 0.95f;
static const float promise_fading = 0.875f;

void speculation_free(Speculation *speculation) {
    ngrams_free(&speculation->ngrams);
    free(speculation->candidates.items);
}

static Speculate mode_of(const Prompt *prompt) {
    return prompt->request->speculate;
}

static bool is_running(const Prompt *prompt, uint64_t variant) {
    return prompt->running.count && prompt->variant == variant;
}

// It includes those that the latest step has ended.
static int count_running(const Scheduler *scheduler, uint64_t variant) {
    size_t count = 0;
    for (Prompt *const *prompt = scheduler->prompts.items; prompt < ARRAY_END(scheduler->prompts); prompt++)
        count += (*prompt)->variant == variant ? (*prompt)->running.count : 0;
    return (int)count;
}

// The most drafts for each sequence. Equal shares of a step's room let the whole batch end sooner.
static int most_drafts(const Scheduler *scheduler, int sequences) {
    int room = 0;
    for (const Home *home = scheduler->homes; home < scheduler->homes + scheduler->home_count; home++) {
        int states = home->states.count ? home->states.count - 2 * home->running : INT32_MAX;
        room += home->running ? MIN(scheduler->limits.running, MAX(states, 0)) : 0;
    }
    return MAX(MIN(room / MAX(sequences, 1), MOST_DRAFTS), 1);
}

// Learning

// The tokens that the table hasn't seen. A sequence's last is left out: it may be invalid, and nothing
// follows it.
static int unlearned(const Sequence *sequence) {
    return MAX((int)sequence->tokens.count - sequence->stopped - sequence->learned, 0);
}

// Learns what the prompt and its sequences have that is new, in their order, as far as the lookups go. Only
// the latest step's tokens are a fair test. Returns the lookups that it took.
static int follow(Ngrams *ngrams, Prompt *prompt, int lookups) {
    int left = lookups;
    Sequence *const *first = prompt->sequences.items, *const *end = first + prompt->sequences.count;
    for (prompt->learned = MAX(prompt->learned, 1); prompt->learned < prompt->length && left > 0; left--)
        ngrams_learn(ngrams, *first, prompt->learned++);
    int kept = 0; // for learning
    for (Sequence *const *s = first; s < end && kept < left; s++) {
        int count = unlearned(*s);
        kept += count;
        if ((*s)->learned != (int)(*s)->tokens.count - (*s)->latest_tokens) continue;
        for (int i = 0; i < count && kept < left; i++, left--)
            ngrams_test(ngrams, *s, prompt->length + (*s)->learned + i);
    }
    for (Sequence *const *s = first; s < end && left > 0; s++)
        for (; unlearned(*s) && left > 0; left--) ngrams_learn(ngrams, *s, prompt->length + (*s)->learned++);
    return lookups - left;
}

// Whether the table should follow every sequence of "auto", with all that it has missed.
static bool is_worth_following(const Speculation *s, const Scheduler *scheduler, const Timing *timing) {
    if (s->promise < least_gain || timing->sequences > 2 * s->promise_sequences ||
        !draft_costs_allow(&s->costs, timing->variant, timing->sequences))
        return false;
    int64_t behind = 0;
    int left = 0;
    for (Prompt *const *p = scheduler->prompts.items; p < ARRAY_END(scheduler->prompts); p++) {
        if (!is_running(*p, timing->variant) || mode_of(*p) != SPECULATE_AUTO) continue;
        behind += (*p)->length - (*p)->learned;
        for (size_t i = 0; i < (*p)->sequences.count; i++) behind += unlearned((*p)->sequences.items[i]);
        left = MAX(left, sequence_left(*(*p)->running.items));
    }
    float gain = s->promise * (float)MIN(left / 2, HORIZON);
    return behind <= timing->sequences + timing->accepted ||
           draft_costs_afford(&s->costs, timing->sequences, behind, gain);
}

void speculation_note(Speculation *s, Timing *timing, Sequence *sequence, int count) {
    int first = sequence_known(sequence) - count;
    for (int i = 0; sequence->drafter == DRAFTER_MTP && i < MIN(count, sequence->draft_count); i++) {
        bool is_hit = sequence_token(sequence, first + i) == sequence->drafts[i];
        tally_add(&s->mtp[i], is_hit, mtp_fading);
        tally_add(&sequence->mtp, is_hit, sequence_fading);
    }
    if (!count) return;
    sequence->latest_tokens = count;
    sequence->accepted += count - 1;
    timing->accepted += count - 1;
    timing->running += !sequence->stopped;
    if (sequence->stopped) timing->lead = MAX(timing->lead, sequence->accepted);
}

void speculation_learn(Speculation *s, Timing *timing, const Scheduler *scheduler) {
    double began = clock_seconds();
    bool for_all = is_worth_following(s, scheduler, timing);
    int left = !timing->is_auto ? 0 : for_all ? INT32_MAX : draft_costs_scouting_lookups(&s->costs);
    for (Prompt *const *p = scheduler->prompts.items; p < ARRAY_END(scheduler->prompts); p++) {
        if (!is_running(*p, timing->variant)) continue;
        if (mode_of(*p) == SPECULATE_SIBLINGS) follow(&s->ngrams, *p, INT32_MAX);
        int taken = left && mode_of(*p) == SPECULATE_AUTO ? follow(&s->ngrams, *p, left) : 0;
        left -= taken;
        s->lookups += taken;
    }
    for (Tally *tally = s->mtp; !timing->drafts && tally < s->mtp + MOST_MTP_DRAFTS; tally++)
        *tally = (Tally){tally->tries * mtp_fading, tally->hits * mtp_fading};
    if (timing->is_decoding && !timing->running) s->promise = 0;
    s->is_drafting = timing->drafts || for_all;
    timing->is_table_whole = for_all;
    timing->lookups = s->lookups;
    timing->lap.upkeep = (float)(s->upkeep + clock_seconds() - began);
    s->upkeep = s->lookups = 0;
}

// Choosing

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

// Lists the sequences that "auto" has drafts for, and returns how many of them the table follows.
static int list_candidates(Speculation *s, const Scheduler *scheduler, uint64_t variant, int most,
                           float least_chance) {
    int followed = 0;
    s->candidates.count = 0;
    for (Prompt *const *p = scheduler->prompts.items; p < ARRAY_END(scheduler->prompts); p++) {
        const Prompt *prompt = *p;
        bool is_learned = prompt->learned >= prompt->length;
        if (prompt->variant != variant || mode_of(prompt) != SPECULATE_AUTO ||
            !(is_learned || prompt->with_mtp))
            continue;
        for (size_t at = 0; at < prompt->running.count; at++) {
            Sequence *sequence = prompt->running.items[at];
            bool is_followed = is_learned && !unlearned(sequence);
            if (!(is_followed || prompt->with_mtp) || !sequence_can_draft(sequence)) continue;
            Candidate c = {sequence};
            c.drafts[DRAFTER_MTP] = drafts_of(s, sequence, DRAFTER_MTP, most, 0);
            if (is_followed)
                c.drafts[DRAFTER_SIBLINGS] = drafts_of(s, sequence, DRAFTER_SIBLINGS, most, least_chance);
            followed += is_followed;
            s->lookups += is_followed + c.drafts[DRAFTER_SIBLINGS].count;
            ARRAY_PUSH(s->candidates, c);
        }
    }
    return followed;
}

// What "auto" expects of a drafter: the share that it adds to the speed.
typedef struct {
    Drafter drafter;
    float gain, least_chance;
} Plan;

// A draft pays if its worth over its cost is above the speed, which a few rounds settle (Dinkelbach).
static Plan best_plan(const Speculation *s, Drafter drafter, Prices prices, int sequences) {
    Plan plan = {drafter};
    for (int round = 0; round < 3 && (!round || plan.gain > 0); round++) {
        float worth = (float)sequences, time = worth * (1 + prices.fixed);
        plan.least_chance = prices.draft / prices.worth * (1 + plan.gain);
        for (size_t at = 0; at < s->candidates.count; at++) {
            const Drafts *drafts = &s->candidates.items[at].drafts[drafter];
            for (int i = 0; i < drafts->count && drafts->chances[i] >= plan.least_chance; i++) {
                worth += prices.worth * drafts->chances[i];
                time += prices.draft;
            }
        }
        plan.gain = worth / time - 1;
    }
    return plan;
}

// Its gain is 0 if drafts wouldn't pay, or aren't allowed.
static Plan plan_auto(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int sequences = count_running(scheduler, variant);
    if (!draft_costs_allow(&s->costs, variant, sequences) ||
        !(s->is_drafting || draft_costs_scouting_lookups(&s->costs)))
        return (Plan){0};
    double began = clock_seconds();
    Prices prices = draft_costs_prices(&s->costs, DRAFTER_SIBLINGS, sequences);
    int followed = list_candidates(s, scheduler, variant, most_drafts(scheduler, sequences),
                                   prices.draft / prices.worth);
    Plan siblings = best_plan(s, DRAFTER_SIBLINGS, prices, sequences);
    Plan mtp = best_plan(s, DRAFTER_MTP, draft_costs_prices(&s->costs, DRAFTER_MTP, sequences), sequences);
    if (followed) {
        float gain =
            followed < sequences ? best_plan(s, DRAFTER_SIBLINGS, prices, followed).gain : siblings.gain;
        if (sequences > 2 * s->promise_sequences) s->promise = 0;
        s->promise = s->promise * promise_fading + (gain > mtp.gain ? gain : 0) * (1 - promise_fading);
        s->promise_sequences = sequences;
    }
    s->upkeep += clock_seconds() - began;
    Plan best = mtp.gain > siblings.gain ? mtp : siblings;
    return best.gain >= least_gain ? best : (Plan){0};
}

static bool names_drafter(const Prompt *prompt, uint64_t variant) {
    return is_running(prompt, variant) && mode_of(prompt) > SPECULATE_AUTO;
}

bool speculation_is_due(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    for (Prompt *const *p = scheduler->prompts.items; p < ARRAY_END(scheduler->prompts); p++)
        for (size_t at = 0; names_drafter(*p, variant) && at < (*p)->running.count; at++)
            if (sequence_can_draft((*p)->running.items[at])) return true;
    return plan_auto(s, scheduler, variant).gain > 0;
}

static void give_drafts(Sequence *sequence, Drafter drafter, Drafts drafts, float least_chance) {
    sequence->drafter = drafter;
    for (int i = 0; i < drafts.count && drafts.chances[i] >= least_chance; i++)
        sequence->drafts[sequence->draft_count++] = drafts.tokens[i];
}

static void give_named_drafts(const Speculation *s, Sequence *sequence, int room) {
    if (!sequence_can_draft(sequence)) return;
    Drafter drafter = mode_of(sequence->prompt) == SPECULATE_MTP ? DRAFTER_MTP : DRAFTER_SIBLINGS;
    int most = sequence->prompt->request->most_drafts;
    if (!most) most = drafter == DRAFTER_MTP ? NAMED_MTP_DRAFTS : MOST_DRAFTS;
    give_drafts(sequence, drafter, drafts_of(s, sequence, drafter, MIN(most, room), named_chance), 0);
}

void speculation_draft(Speculation *s, const Scheduler *scheduler, uint64_t variant) {
    int room = most_drafts(scheduler, count_running(scheduler, variant));
    for (Prompt *const *p = scheduler->prompts.items; p < ARRAY_END(scheduler->prompts); p++)
        for (size_t at = 0; names_drafter(*p, variant) && at < (*p)->running.count; at++)
            give_named_drafts(s, (*p)->running.items[at], room);
    Plan plan = plan_auto(s, scheduler, variant);
    for (const Candidate *c = s->candidates.items; plan.gain > 0 && c < ARRAY_END(s->candidates); c++)
        give_drafts(c->sequence, plan.drafter, c->drafts[plan.drafter], plan.least_chance);
}
