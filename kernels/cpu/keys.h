#pragma once

#include "kernels/attention.h"
#include "kernels/cpu/context.h"

// The keys that one query row reads.
typedef struct {
    const Layout *layout;
    const int32_t *selected; // NULL for all
    int first_page, count;
    int skipped; // positions before its window
} KeyList;

INLINE KeyList keys_of(const Layout *layout, Selection selection, int row) {
    KeyList keys = {layout, NULL, layout->segments[layout->segment_of_row[row]].first_page,
                    layout->positions[row] + 1};
    if (selection.count && selection.count < keys.count) {
        keys.selected = selection.positions + (size_t)row * selection.count;
        keys.count = selection.count;
    }
    return keys;
}

INLINE int key_row(KeyList keys, int index) {
    return layout_key_row(keys.layout, keys.first_page,
                          keys.selected ? keys.selected[index] : keys.skipped + index);
}
