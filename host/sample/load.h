// Bounds on the work that a sampler's steps are drawn from, by which its memory is sized.
#pragma once

#include "host/sample/request.h"

typedef struct {
    size_t sequences, largest_group;
    size_t prefill_rows;  // more in a step would be of no use
    size_t keys;          // of one sequence
    size_t allowed_words; // of all the sets
    bool with_likeliest, with_drafts;
    int homes;                   // of a replica: the parts of its cache that hold different tokens
    int64_t likely_pages;        // of a home: the prompts, and half of what may follow them
    int least_pages, most_pages; // of a home
    int states;                  // of a home, that it would like; as CacheSize counts them
    bool may_grow;               // later loads are likely to be larger
    const char *remedy;          // for a lack of memory
    ARRAY(Adapter *) adapters;   // NULL for the base; to be freed
} Load;

// What a server promises about its requests, so that it can size the cache once.
typedef struct {
    int context; // tokens of a prompt and its completion; 0 for no reservation
    int n;       // sequences of a prompt
    int cache_tokens;
} Reservation;

bool reservation_holds(Reservation reservation, const Request *request);

// The reservation's load with the requests' adapters, or without one, the requests' own. It divides the cache
// among a replica's ranks if `homes` is above 1, or if whole copies would be too small. Every rank calls it.
Load load_of(Model *model, int homes, Reservation reservation, Request *const *requests, size_t count);

// Adds room for the episodes that are between turns, or each would be prefilled again at its next turn.
void load_add_waiting_episodes(Load *load, const Model *model, History *const *histories, size_t count);

// Frees the adapters' memory that sampling doesn't need, and returns whether there was any.
bool load_borrow(const Load *load);
