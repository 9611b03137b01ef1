// What ends a completion.
#pragma once

#include "host/text/tokenizer.h"

typedef struct {
    const int32_t *ids;
    int id_count;
    const Text *strings; // none is empty
    int string_count;
    Tokenizer *tokenizer; // needed only for strings
} Stops;

// Whether the completion's last token is a stop id, or completes a stop string.
bool stops_reached(const Stops *stops, const int32_t *completion, int count);
