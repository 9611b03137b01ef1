#include "host/sample/draft_costs.h"

// The shares of all time that repay each debt.
static const double scouting_share = 0.0075, drafting_share = 0.01, mtp_share = 0.005;

// The debts' limits, in seconds and in plain steps. Drafts that gain may borrow more, for their graphs. The
// MTP layer's is wide, since prompts with its keys share no cache with those without.
static const double scouting_limit = 0.002, most_scouting_credit = 0.02;
static const double losing_limit = 0.01, trial_limit = 0.05, gaining_limit = 0.2;
enum { DRAFTING_LIMIT_STEPS = 8, MTP_LIMIT_STEPS = 64 };

enum {
    MOST_AGE = 128,     // steps, after which a plain one is timed again
    TOKEN_LOOKUPS = 3,  // to test it, learn it and draft after it
    SCOUTING_STEPS = 4, // over which to spend the room, since their times come late
};

// A step that took longer than both together was suspended.
static const float longest_pause = 0.25f;
enum { LONGEST_STEPS = 16 };

// Without measurements a fit drifts back to these guesses, so a drafter that has lost is tried again.
static const float prior_fixed = 0.05f, prior_draft = 0.3f, prior_weight = 0.25f;
static const float prior_lookup_seconds = 3e-7f, prior_lookups = 64, prior_spared_steps = 8;
static const float slow_fading = 0.998f, quick_fading = 0.98f, batch_fading = 0.9f;

static int size_of(int sequences) {
    int size = 0;
    while (size < BATCH_SIZES - 1 && sequences >> (size + 1)) size++;
    return size;
}

static bool has_plain(const DraftCosts *c, uint64_t variant, int sequences) {
    return c->plain.count && c->plain.age < MOST_AGE && c->plain.variant == variant &&
           4 * abs(sequences - c->plain.sequences) <= c->plain.sequences;
}

static float lookup_seconds(const DraftCosts *c) {
    return (c->upkeep + prior_lookup_seconds * prior_lookups) / (c->lookups + prior_lookups);
}

// The share of a sequence's spared steps that its batch is spared too. All of them, if it is alone.
static float batch_share(const DraftCosts *c, int sequences) {
    float share = tally_chance(c->spared.record, 1, prior_spared_steps);
    return share + (1 - share) / (float)sequences;
}

// An accepted draft always spares a row, and perhaps its sequence's part of a whole step.
static Prices step_prices(const DraftCosts *c, Drafter drafter, int sequences) {
    CostFit fit = c->sizes[size_of(sequences)].fits[drafter];
    float count = fit.count + prior_weight, xx = fit.xx + prior_weight;
    float y = fit.y + prior_fixed * prior_weight, xy = fit.xy + prior_draft * prior_weight;
    float draft = MAX((count * xy - fit.x * y) / (count * xx - fit.x * fit.x), 0.01f), row = MIN(draft, 1);
    return (Prices){MAX((y - draft * fit.x) / count, 0), draft, row + (1 - row) * batch_share(c, sequences)};
}

Prices draft_costs_prices(const DraftCosts *c, Drafter drafter, int sequences) {
    Prices prices = step_prices(c, drafter, sequences);
    if (drafter == DRAFTER_SIBLINGS)
        prices.fixed += TOKEN_LOOKUPS * lookup_seconds(c) * (float)sequences / c->plain.seconds;
    return prices;
}

// A size that has been losing leaves the room to others, such as a rollout's tail.
static double drafting_room(const DraftCosts *c, int sequences) {
    double limit = c->sizes[size_of(sequences)].gain < 0 ? losing_limit
                   : c->gain > 0                         ? gaining_limit
                                                         : trial_limit;
    return limit + DRAFTING_LIMIT_STEPS * c->plain.seconds - c->drafting_debt;
}

bool draft_costs_allow(const DraftCosts *c, uint64_t variant, int sequences) {
    return has_plain(c, variant, sequences) && drafting_room(c, sequences) > 0;
}

// The lookups must leave a third of the debt's room for the drafts' graphs.
bool draft_costs_afford(const DraftCosts *c, int sequences, int64_t lookups, float steps) {
    return (double)lookups * lookup_seconds(c) <
           MIN(drafting_room(c, sequences) * 2 / 3, steps * c->plain.seconds);
}

int draft_costs_scouting_lookups(const DraftCosts *c) {
    double seconds = (scouting_limit - c->scouting_debt) / SCOUTING_STEPS;
    return seconds > 0 ? (int)MIN(seconds / lookup_seconds(c), 1e9) : 0;
}

static void time_plain(DraftCosts *c, Timing t) {
    if (!has_plain(c, t.variant, t.sequences)) c->plain.count = 0;
    float *latest = c->plain.latest;
    memmove(latest + 1, latest, 2 * sizeof *latest);
    latest[0] = t.lap.seconds - t.lap.upkeep;
    if (!c->plain.count) latest[1] = latest[0];
    float low = MIN(latest[0], latest[1]), high = MAX(latest[0], latest[1]);
    c->plain.count = MIN(c->plain.count + 1, 3);
    c->plain.seconds = c->plain.count < 3 ? low : MAX(low, MIN(high, latest[2]));
    c->plain.variant = t.variant;
    c->plain.sequences = t.sequences;
    c->plain.age = 0;
}

static void fade_fit(CostFit *fit, float by) {
    *fit = (CostFit){fit->count * by, fit->x * by, fit->xx * by, fit->y * by, fit->xy * by};
}

// The share by which it was longer than a plain step, before its upkeep.
static float excess_of(const DraftCosts *c, Timing t) {
    return (t.lap.seconds - t.lap.upkeep) / c->plain.seconds - 1;
}

// For a step with drafts, or one that waited for some. Where prefill hides their time, the fit stands in.
static float judge_drafts(DraftCosts *c, Timing t) {
    Prices prices = step_prices(c, t.drafter, t.sequences);
    float timed = (float)c->plain.sequences, row = MIN(prices.draft, 1);
    float x = (float)(t.sequences + t.drafts) / timed - 1, expected = prices.fixed + prices.draft * x;
    float y = t.is_decoding ? excess_of(c, t) : expected;
    if (t.is_decoding && t.is_typical) {
        CostFit *fit = &c->sizes[size_of(t.sequences)].fits[t.drafter];
        float tame = MIN(y, 2 * expected + 1);
        fade_fit(fit, quick_fading);
        *fit = (CostFit){fit->count + 1, fit->x + x, fit->xx + x * x, fit->y + tame, fit->xy + x * tame};
    }
    float plain = c->plain.seconds * (1 + row * MIN((float)t.sequences / timed - 1, 0));
    float steps = (float)t.accepted / (float)t.sequences, claimed = steps * batch_share(c, t.sequences);
    c->spared.mean_steps += steps;
    c->spared.claimed_steps += claimed;
    c->spared.claimed_seconds += claimed * (1 - row) * plain;
    return plain * (1 + prices.worth * steps) - c->plain.seconds * (1 + y);
}

// Once a batch has ended, returns the seconds that were claimed for steps that it wasn't spared. While
// sequences keep joining, each spared step makes way for another's, and the claims stand.
static float follow_batch(DraftCosts *c, Timing t) {
    c->spared.steps = MAX(c->spared.steps - 1, t.lead);
    if (t.is_decoding && t.running) return 0;
    Tally record = c->spared.record;
    float steps = (float)c->spared.steps, unearned = 0;
    if (t.is_decoding) {
        if (steps < c->spared.claimed_steps)
            unearned = c->spared.claimed_seconds * (1 - steps / c->spared.claimed_steps);
        record = (Tally){record.tries * batch_fading + c->spared.mean_steps,
                         record.hits * batch_fading + MIN(steps, c->spared.mean_steps)};
    }
    memset(&c->spared, 0, sizeof c->spared);
    c->spared.record = record;
    return unearned;
}

// The seconds that the step saved before its upkeep.
static float judge_step(DraftCosts *c, Timing t) {
    // After a step that the host held up, the one queued behind it seems short.
    bool was_held_up = c->plain.is_held_up, is_steady = t.is_decoding && t.is_typical;
    c->plain.is_held_up = !t.is_stalled && (!t.is_typical || 2 * t.lap.upkeep >= t.lap.seconds);
    if (t.drafts ? c->plain.count : t.is_stalled && is_steady && has_plain(c, t.variant, t.sequences))
        return judge_drafts(c, t);
    if (is_steady && !t.is_stalled && !was_held_up && !c->plain.is_held_up) time_plain(c, t);

    // Drafts thin a batch out, to shapes that plain decoding might never have met.
    bool is_thinned = t.is_decoding && !t.is_typical && c->spared.mean_steps > 0;
    return is_thinned ? -MAX(excess_of(c, t), 0) * c->plain.seconds : 0;
}

// Old gains pay for no new losses, except that a batch keeps what it may have to give back.
static void repay(const DraftCosts *c, double *debt, double seconds) {
    *debt = MAX(*debt - seconds, -c->spared.claimed_seconds);
}

void draft_costs_add(DraftCosts *c, Timing t) {
    c->plain.age = t.is_auto ? MIN(c->plain.age + 1, MOST_AGE) : MOST_AGE;
    if (!t.is_auto) return;
    float longest = longest_pause + LONGEST_STEPS * c->plain.seconds;
    t.lap = (Lap){c->plain.count ? MIN(t.lap.seconds, longest) : t.lap.seconds, MIN(t.lap.upkeep, longest)};
    if (t.lookups) {
        c->upkeep = c->upkeep * quick_fading + t.lap.upkeep;
        c->lookups = c->lookups * quick_fading + (float)t.lookups;
    }
    float scouting = t.is_table_whole ? 0 : t.drafts ? (float)t.lookups * lookup_seconds(c) : t.lap.upkeep;
    float gain = judge_step(c, t) - (t.drafts || t.is_table_whole ? t.lap.upkeep : 0),
          unearned = follow_batch(c, t);

    int size = size_of(t.sequences);
    if (t.drafts && t.is_typical) {
        c->sizes[size].gain = c->sizes[size].gain * quick_fading + gain;
        c->gain = c->gain * quick_fading + gain;
    }
    c->gain -= unearned;
    for (Drafter d = 0; d < DRAFTERS; d++) fade_fit(&c->sizes[size].fits[d], slow_fading);

    double seconds = t.lap.seconds;
    double mtp_gain =
        t.with_mtp ? (t.drafter == DRAFTER_MTP ? gain : 0) - unearned - c->mtp_layer * seconds : 0;
    c->scouting_debt = MAX(c->scouting_debt + scouting - scouting_share * seconds, -most_scouting_credit);
    repay(c, &c->drafting_debt, gain - unearned + drafting_share * seconds);
    repay(c, &c->mtp_debt, mtp_gain + mtp_share * seconds);
    if (c->plain.count)
        c->is_mtp_off = c->mtp_debt > (c->is_mtp_off ? 0 : MTP_LIMIT_STEPS * c->plain.seconds);
}
