#include "host/model/rows.h"

void rows_add_segment(Rows *rows, const int32_t *tokens, int count, int first_position,
                      const int32_t *pages) {
    int keys = first_position + count;
    Segment segment = {(int32_t)rows->tokens.count, count, first_position, (int32_t)rows->pages.count};
    for (int i = 0; i < count; i++) {
        ARRAY_PUSH(rows->tokens, tokens ? tokens[i] : 0);
        ARRAY_PUSH(rows->positions, first_position + i);
        ARRAY_PUSH(rows->segment_of_row, (int32_t)rows->segments.count);
    }
    size_t page_count = ((keys - 1) >> rows->page_shift) + 1;
    ARRAY_APPEND(rows->pages, pages, page_count);
    ARRAY_PUSH(rows->segments, segment);
    rows->max_rows = MAX(rows->max_rows, count);
    rows->max_keys = MAX(rows->max_keys, keys);
}

const int32_t *tokens_upload(const Pass *pass, const int32_t *ids, size_t count) {
    Slice held = pass->model->embedding->module->held;
    int32_t *own = NEW(int32_t, count);
    for (size_t i = 0; !pass->device->in_dry_run && i < count; i++)
        own[i] = ids[i] < held.first_row + held.rows ? ids[i] - held.first_row : -1;
    const int32_t *tokens = workspace_upload(pass->device, KEPT, own, count * sizeof *own);
    free(own);
    return tokens;
}

Layout rows_upload_layout(const Rows *rows, Device *device) {
    Layout layout = {(int)rows->segments.count, rows->max_rows, rows->max_keys, rows->page_shift};
    layout.segments = UPLOAD_ARRAY(device, rows->segments);
    layout.segment_of_row = UPLOAD_ARRAY(device, rows->segment_of_row);
    layout.positions = UPLOAD_ARRAY(device, rows->positions);
    layout.pages = UPLOAD_ARRAY(device, rows->pages);
    return layout;
}

void rows_upload(const Rows *rows, Pass *pass) {
    pass->rows = (int)rows->tokens.count;
    pass->tokens = tokens_upload(pass, rows->tokens.items, rows->tokens.count);
    pass->layout = rows_upload_layout(rows, pass->device);
}

void rows_clear(Rows *rows) {
    rows->segments.count = rows->tokens.count = rows->positions.count = rows->segment_of_row.count =
        rows->pages.count = 0;
    rows->max_rows = rows->max_keys = 0;
}

void rows_free(Rows *rows) {
    free(rows->segments.items);
    free(rows->tokens.items);
    free(rows->positions.items);
    free(rows->segment_of_row.items);
    free(rows->pages.items);
}
