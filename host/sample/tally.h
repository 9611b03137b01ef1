// How often guesses are right.
#pragma once

#include <stdbool.h>

// Guesses and the right ones among them. Old ones fade.
typedef struct {
    float tries, hits;
} Tally;

static inline void tally_add(Tally *tally, bool is_hit, float fading) {
    *tally = (Tally){tally->tries * fading + 1, tally->hits * fading + (float)is_hit};
}

// The share of hits, as if there had been `weight` more tries with the share `prior`.
static inline float tally_chance(Tally tally, float prior, float weight) {
    return (tally.hits + prior * weight) / (tally.tries + weight);
}
