// cJSON takes about 100 bytes for each value, however short, so values are counted before parsing.
#pragma once

#include <stddef.h>

#include "host/base/error.h"

enum {
    JSON_MAX_FILE_BYTES = 256 << 20, // GLM-5.2's index and the largest tokenizers are near 30 MB
    JSON_MAX_VALUES = 1 << 24,       // they have up to 2 million
};

// Whether the text has few enough values, and nests no deeper than cJSON reads. It needn't be valid.
bool json_within_limits(const char *text, size_t size, Error *error);

// The quote that closes a string whose contents begin at `start`, or else `end`.
const char *json_string_end(const char *start, const char *end);
