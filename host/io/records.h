// Finds where each record of a data set lies, in one pass and without keeping its text.
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "host/base/memory.h"

typedef enum {
    RECORDS_LINES,  // a record a line
    RECORDS_VALUES, // JSON values, in an array or one after another
    RECORDS_ROWS,   // CSV: a line break inside quotes ends nothing
} RecordLayout;

typedef struct {
    int64_t offset;
    uint32_t size, line;
} RecordSpan;

typedef ARRAY(RecordSpan) RecordSpans;

// Appends the spans of up to `limit` records that aren't blank. `separator` is for rows. On a fault those
// before it remain, and the message starts with "LINE: ".
bool records_find(RecordSpans *spans, FILE *text, RecordLayout layout, char separator, size_t limit,
                  Error *error);
