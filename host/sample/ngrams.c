#include "host/sample/ngrams.h"

enum { LONGEST = 1 << (NGRAM_LENGTHS - 1) };          // the lengths are 1, 2, 4, 8 and 16
enum { LEAST_SIZE = 1 << 11, MOST_SIZE = 1 << 23 };   // entries: at most 64 MiB
static const float fading = 0.999f, prior_weight = 4; // of a tally

typedef struct Ngram {
    uint32_t key;              // a hash of the prompt and the n-gram
    uint32_t token : 29;       // a larger id loses its top bits, and is merely a bad draft
    uint32_t votes : 2;        // for the token, less those against: from 1 to 3, or 0 in an empty entry
    uint32_t is_contested : 1; // another token has followed too
} Ngram;

typedef struct {
    uint32_t of[NGRAM_LENGTHS];
    int count;
} Keys;

// Of the n-grams that end before `position`. Beyond the known tokens come the `drafts`.
static Keys keys_before(const Sequence *sequence, int position, const int32_t *drafts) {
    Keys keys = {0};
    uint64_t hash = sequence->prompt->hash;
    for (int n = 1, known = sequence_known(sequence); n <= MIN(LONGEST, position); n++) {
        int at = position - n;
        hash = (hash + (uint32_t)(at < known ? sequence_token(sequence, at) : drafts[at - known])) *
               0x9E3779B97F4A7C15u;
        hash ^= hash >> 32;
        if (n == 1 << keys.count) keys.of[keys.count++] = (uint32_t)hash;
    }
    return keys;
}

static Ngram *place_of(const Ngrams *ngrams, uint32_t key) {
    return &ngrams->table[key & (ngrams->size - 1)];
}

// Each entry is a miss of the processor's cache, and this lets them overlap.
static Keys fetched(const Ngrams *ngrams, Keys keys) {
    for (int i = 0; ngrams->size && i < keys.count; i++) __builtin_prefetch(place_of(ngrams, keys.of[i]));
    return keys;
}

static Ngram *find(const Ngrams *ngrams, uint32_t key) {
    Ngram *entry = ngrams->size ? place_of(ngrams, key) : NULL;
    return entry && entry->votes && entry->key == key ? entry : NULL;
}

static int grade_of(const Ngram *entry) {
    return 2 * (entry->votes - 1) + entry->is_contested;
}

void ngrams_free(Ngrams *ngrams) {
    free(ngrams->table);
}

static void grow(Ngrams *ngrams) {
    Ngram *old = ngrams->table;
    size_t old_size = ngrams->size;
    ngrams->size = old_size ? 4 * old_size : LEAST_SIZE;
    ngrams->table = NEW(Ngram, ngrams->size);
    for (size_t i = 0; i < old_size; i++)
        if (old[i].votes) *place_of(ngrams, old[i].key) = old[i];
    free(old);
}

void ngrams_test(Ngrams *ngrams, const Sequence *sequence, int position) {
    Keys keys = fetched(ngrams, keys_before(sequence, position, NULL));
    for (int i = 0; i < keys.count; i++) {
        const Ngram *entry = find(ngrams, keys.of[i]);
        if (entry)
            tally_add(&ngrams->tallies[i][grade_of(entry)],
                      entry->token == sequence_token(sequence, position), fading);
    }
}

// A majority vote, as Boyer and Moore's.
void ngrams_learn(Ngrams *ngrams, const Sequence *sequence, int position) {
    if (4 * ngrams->filled >= ngrams->size && ngrams->size < MOST_SIZE) grow(ngrams);
    Keys keys = fetched(ngrams, keys_before(sequence, position, NULL));
    int32_t token = sequence_token(sequence, position);
    for (int i = 0; i < keys.count; i++) {
        Ngram *entry = find(ngrams, keys.of[i]);
        if (!entry) {
            *place_of(ngrams, keys.of[i]) = (Ngram){keys.of[i], token, 1};
            ngrams->filled++;
        } else if (entry->token == token) {
            entry->votes += entry->votes < 3;
        } else {
            *entry =
                (Ngram){entry->key, entry->votes > 1 ? entry->token : token, MAX(entry->votes - 1, 1), true};
        }
    }
}

Drafts ngrams_draft(const Ngrams *ngrams, const Sequence *sequence, int most, float least_chance) {
    Drafts drafts = {0};
    for (float so_far = 1; drafts.count < most; drafts.count++) {
        Keys keys = keys_before(sequence, sequence_known(sequence) + drafts.count, drafts.tokens);
        float best = 0;
        for (int i = 0; i < keys.count; i++) {
            const Ngram *entry = find(ngrams, keys.of[i]);
            float prior = (float)(i + 1) / (NGRAM_LENGTHS + 1);
            float chance = entry ? tally_chance(ngrams->tallies[i][grade_of(entry)], prior, prior_weight) : 0;
            if (chance <= best) continue;
            best = chance;
            drafts.tokens[drafts.count] = entry->token;
        }
        so_far *= best;
        if (best == 0 || (drafts.count && so_far < least_chance)) break;
        drafts.chances[drafts.count] = so_far;
    }
    return drafts;
}
