// Drafts from a prompt and its samples, past and present: a table of the token that has most often followed
// each n-gram, for a few n. Its size is bounded, and a new entry replaces whichever had its place.
//
// Every drawn token also tests what the table would have guessed, so the chances that it gives are measured,
// even while no step checks its drafts.
#pragma once

#include "host/sample/sequence.h"

enum { NGRAM_LENGTHS = 5, NGRAM_GRADES = 6 };

// Empty when zeroed.
typedef struct {
    struct Ngram *table;
    size_t size, filled;
    Tally tallies[NGRAM_LENGTHS][NGRAM_GRADES]; // by an entry's length and its record
} Ngrams;

void ngrams_free(Ngrams *ngrams);

// Both take the sequence's token at `position`, above 0. Test all of a step's tokens before learning any, or
// equal siblings would seem to predict each other.
void ngrams_test(Ngrams *ngrams, const Sequence *sequence, int position);
void ngrams_learn(Ngrams *ngrams, const Sequence *sequence, int position);

typedef struct {
    int count;
    int32_t tokens[MOST_DRAFTS];
    float chances[MOST_DRAFTS]; // that a draft and all before it are right
} Drafts;

// Up to `most` guesses at what follows the known tokens. After the first, none has less than that chance.
Drafts ngrams_draft(const Ngrams *ngrams, const Sequence *sequence, int most, float least_chance);
