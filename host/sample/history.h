// What the sampler keeps of an episode between its turns, so that a turn costs only its new tokens. It
// touches no device.
#pragma once

#include "host/base/memory.h"
#include "host/sample/pages.h"

typedef ARRAY(int32_t) PageList;

// Empty when zeroed.
typedef struct {
    ARRAY(int32_t) tokens; // the latest turn's prompt
    Prefix digest;         // of those, by which a request finds equal prompts
    bool is_in_use;        // by a request, whose prompt points into `tokens`

    // The next turn's Prompt inherits these.
    uint64_t hash; // of the first turn's prompt
    int learned;

    // The first of its pages, which it holds until its next turn starts, or until pages run short.
    PageList pages;
    PagePool *pool;
    Prefix root;
} History;

void history_extend(History *history, const int32_t *tokens, int count);
void history_return_pages(History *history); // they stay published
void history_clear(History *history);
