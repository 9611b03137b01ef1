// The right factor is decoded a panel at a time, which stays in the second-level cache. A few rows of the
// left one stay in the first level while they meet each strip of the panel, in a tile of registers.
#include "kernels/cpu/multiply.h"

#include "kernels/cpu/context.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = STRIP_COLS / LANES,
    FEW_ROWS = 8 * TILE_ROWS,
    FETCH_STEP = 16, // bytes for each step of a tile
};

// The stored weights of the next panel. Tiles fetch them a little at a time, behind their arithmetic.
typedef struct {
    const char *next, *end;
} Upcoming;

// `rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_tile(const Multiply *m, float *out, int cols, const Strip *strip, Upcoming *upcoming,
                          int rows) {
    Floats sums[TILE_ROWS][TILE_VECTORS] = {0};
    const float *left = m->left;
    const char *next = upcoming->next;
    for (int row = 0; row < rows; row++) __builtin_prefetch(out + row * m->out_stride, 1);
    PRAGMA(GCC unroll 2)
    for (int k = 0; k < m->depth; k++, left += m->left_depth_stride, next += FETCH_STEP) {
        __builtin_prefetch(next);
        Floats low = strip->at[k][0], high = strip->at[k][1];
        PRAGMA(GCC unroll 6)
        for (int row = 0; row < rows; row++) {
            Floats x = splat(left[row * m->left_row_stride]);
            sums[row][0] = multiply_add(x, low, sums[row][0]);
            sums[row][1] = multiply_add(x, high, sums[row][1]);
        }
    }
    if (next < upcoming->end) upcoming->next = next;
    Floats scale = splat(m->scale);
    bool accumulate = m->accumulate;
    int64_t stride = m->out_stride;
    PRAGMA(GCC unroll 6)
    for (int row = 0; row < rows; row++, out += stride) {
        PRAGMA(GCC unroll 2)
        for (int64_t half = 0; half < TILE_VECTORS; half++) {
            int64_t count = cols - half * LANES;
            Floats before = accumulate ? load(out + half * LANES, count) : splat(0);
            store(out + half * LANES, count, multiply_add(sums[row][half], scale, before));
        }
    }
}

// A tile's rows, across the panel.
INLINE void multiply_band(const Multiply *m, const Panel *panel, Upcoming *upcoming, int rows) {
    const Strip *strip = panel->strips;
    int col = 0;
    for (; col + STRIP_COLS <= m->cols; col += STRIP_COLS)
        multiply_tile(m, m->out + col, STRIP_COLS, strip++, upcoming, rows);
    if (col < m->cols) multiply_tile(m, m->out + col, m->cols - col, strip, upcoming, rows);
}

static void multiply_panel(Multiply m, const Panel *panel, Upcoming *upcoming) {
    for (; m.rows >= TILE_ROWS; m.rows -= TILE_ROWS) {
        multiply_band(&m, panel, upcoming, TILE_ROWS);
        m.out += TILE_ROWS * m.out_stride;
        m.left += TILE_ROWS * m.left_row_stride;
    }
    if (m.rows == 5) multiply_band(&m, panel, upcoming, 5);
    if (m.rows == 4) multiply_band(&m, panel, upcoming, 4);
    if (m.rows == 3) multiply_band(&m, panel, upcoming, 3);
    if (m.rows == 2) multiply_band(&m, panel, upcoming, 2);
    if (m.rows == 1) multiply_band(&m, panel, upcoming, 1);
}

void multiply_cols(const Multiply *m, Panel *panel, int first_col, int end_col) {
    // With few rows, reading the weights takes much of the time, and narrow panels read them in one stream.
    int width = m->right_by_column && m->rows <= FEW_ROWS ? STRIP_COLS : PANEL_COLS;
    for (int col = first_col; col < end_col; col += width) {
        Upcoming upcoming = {(const char *)panel, (const char *)panel};
        if (m->right_by_column && !m->right.rows && col + 2 * width <= m->cols)
            upcoming = (Upcoming){matrix_row(&m->right, col + width), matrix_row(&m->right, col + 2 * width)};
        for (int first = 0; first < m->depth; first += PANEL_DEPTH) {
            Multiply part = *m;
            part.out += col;
            part.left += first * m->left_depth_stride;
            part.cols = smaller(width, end_col - col);
            part.depth = smaller(PANEL_DEPTH, m->depth - first);
            part.scale *= m->right.tensor_scale;
            part.accumulate |= first > 0;
            (m->right_by_column ? panel_from_columns : panel_from_rows)(panel, &m->right, col, part.cols,
                                                                        first, part.depth);
            multiply_panel(part, panel, &upcoming);
        }
    }
}
