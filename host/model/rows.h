// The rows of a pass, gathered in host memory and then sent to the device.
#pragma once

#include "host/model/pass.h"

// Empty when zeroed.
typedef struct {
    ARRAY(Segment) segments;
    ARRAY(int32_t) tokens, positions, segment_of_row, pages;
    int page_shift, max_rows, max_keys;
} Rows;

// Adds `count` tokens of a sequence, from `first_position` on. `pages` must reach the last of them.
// Without `tokens`, they are zeros.
void rows_add_segment(Rows *rows, const int32_t *tokens, int count, int first_position, const int32_t *pages);

// The ids as Pass.tokens has them. A negative one has an embedding of zeros in the MTP layer.
const int32_t *tokens_upload(const Pass *pass, const int32_t *ids, size_t count);

// Sets the pass's rows, tokens and layout.
void rows_upload(const Rows *rows, Pass *pass);
Layout rows_upload_layout(const Rows *rows, Device *device);

void rows_clear(Rows *rows);
void rows_free(Rows *rows);
