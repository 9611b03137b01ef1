// One thread's matmul. An output sums its terms in order, in runs of PANEL_DEPTH, so its bits don't
// depend on the other rows and columns, or on zeros after its last term.
#pragma once

#include "kernels/cpu/panel.h"

// out [rows, cols] (+)= scale * left [rows, depth] * right [depth, cols]
typedef struct {
    float *out;
    const float *left;
    int64_t out_stride, left_row_stride, left_depth_stride;
    Matrix right;
    bool right_by_column; // it is stored as [cols, depth]
    int rows, cols, depth;
    float scale;
    bool accumulate;
} Multiply;

// Computes only columns [first_col, end_col). Both are multiples of STRIP_COLS, unless the columns end there.
void multiply_cols(const Multiply *m, Panel *panel, int first_col, int end_col);

static inline void multiply(const Multiply *m, Panel *panel) {
    multiply_cols(m, panel, 0, m->cols);
}
