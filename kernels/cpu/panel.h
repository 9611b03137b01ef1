// A block of a matmul's right factor, decoded to floats in the order that the matmul reads them.
#pragma once

#include "kernels/cpu/weights.h"

enum { STRIP_COLS = 2 * LANES, PANEL_COLS = 12 * STRIP_COLS, PANEL_DEPTH = 384 };

typedef struct {
    // The spare cache line keeps the strips from competing for the same cache sets.
    _Alignas(64) Floats at[PANEL_DEPTH + 1][STRIP_COLS / LANES];
} Strip;

typedef struct {
    Strip strips[PANEL_COLS / STRIP_COLS];
} Panel;

// Both decode `depth` rows from `first`, and `cols` columns from `first_col`. The rest of the last strip gets
// values of no meaning. `right` is stored as [depth, cols] for one, and as [cols, depth] for the other.
void panel_from_rows(Panel *panel, const Matrix *right, int first_col, int cols, int first, int depth);
void panel_from_columns(Panel *panel, const Matrix *right, int first_col, int cols, int first, int depth);
