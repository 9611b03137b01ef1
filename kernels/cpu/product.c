// Matrix products. A task owns one block of the output. It decodes the weights that the block needs, a
// panel at a time, and runs a register tile over each panel.
#include "kernels/cpu/context.h"
#include "kernels/cpu/weights.h"

enum {
    TILE_ROWS = 6,
    TILE_COLS = 2 * LANES,
    BLOCK_ROWS = 64 * TILE_ROWS,
    BLOCK_COLS = 4 * TILE_COLS,
    PANEL_DEPTH = 256,
    PANEL_STRIDE = BLOCK_COLS + TILE_COLS, // an odd number of cache lines, so that a column uses every set
};

typedef float Panel[PANEL_DEPTH][PANEL_STRIDE];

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

static void decode_by_depth(Panel panel, const Matrix *right, int first_col, int cols, int first, int depth) {
    for (int k = 0; k < depth; k++) {
        matrix_decode(panel[k], right, first + k, first_col, cols);
        for (int col = cols; col % TILE_COLS; col++) panel[k][col] = 0;
    }
}

static void decode_by_column(Panel panel, const Matrix *right, int first_col, int cols, int first,
                             int depth) {
    _Alignas(64) float lines[LANES][PANEL_DEPTH];
    for (int col = 0; col < cols || col % TILE_COLS; col += LANES) {
        for (int i = 0; i < LANES; i++) {
            if (col + i < cols)
                matrix_decode(lines[i], right, first_col + col + i, first, depth);
            else
                memset(lines[i], 0, sizeof lines[i]);
        }
        for (int k = 0; k < depth; k += LANES) {
            Floats square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = load(&lines[i][k], LANES);
            transpose(square);
            for (int i = 0; i < LANES; i++) store(&panel[k + i][col], LANES, square[i]);
        }
    }
}

// `rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_tile(const Multiply *m, const float *panel, int rows) {
    Floats sums[TILE_ROWS][2] = {0};
    const float *left = m->left;
    for (int k = 0; k < m->depth; k++, panel += PANEL_STRIDE, left += m->left_depth_stride) {
        Floats low = load(panel, LANES), high = load(panel + LANES, LANES);
        PRAGMA(GCC unroll 6)
        for (int row = 0; row < rows; row++) {
            Floats x = splat(left[row * m->left_row_stride]);
            sums[row][0] = multiply_add(x, low, sums[row][0]);
            sums[row][1] = multiply_add(x, high, sums[row][1]);
        }
    }
    PRAGMA(GCC unroll 6)
    for (int row = 0; row < rows; row++) {
        PRAGMA(GCC unroll 2)
        for (int64_t half = 0; half < 2; half++) {
            float *out = m->out + row * m->out_stride + half * LANES;
            int64_t count = m->cols - half * LANES;
            Floats before = m->accumulate ? load(out, count) : splat(0);
            store(out, count, multiply_add(sums[row][half], splat(m->scale), before));
        }
    }
}

// One tile's width of a panel, down every row.
static void multiply_strip(Multiply m, const float *panel) {
    for (; m.rows >= TILE_ROWS; m.rows -= TILE_ROWS) {
        multiply_tile(&m, panel, TILE_ROWS);
        m.out += TILE_ROWS * m.out_stride;
        m.left += TILE_ROWS * m.left_row_stride;
    }
    if (m.rows == 5) multiply_tile(&m, panel, 5);
    if (m.rows == 4) multiply_tile(&m, panel, 4);
    if (m.rows == 3) multiply_tile(&m, panel, 3);
    if (m.rows == 2) multiply_tile(&m, panel, 2);
    if (m.rows == 1) multiply_tile(&m, panel, 1);
}

static void multiply_block(const Multiply *m, int first_row, int first_col) {
    _Alignas(64) Panel panel;
    int rows = smaller(BLOCK_ROWS, m->rows - first_row), cols = smaller(BLOCK_COLS, m->cols - first_col);
    for (int first = 0; rows > 0 && first < m->depth; first += PANEL_DEPTH) {
        Multiply strip = *m;
        strip.rows = rows;
        strip.depth = smaller(PANEL_DEPTH, m->depth - first);
        strip.left += first_row * m->left_row_stride + first * m->left_depth_stride;
        strip.scale *= m->right.tensor_scale;
        strip.accumulate |= first > 0;
        (m->right_by_column ? decode_by_column : decode_by_depth)(panel, &m->right, first_col, cols, first,
                                                                  strip.depth);
        for (int col = 0; col < cols; col += TILE_COLS) {
            strip.out = m->out + first_row * m->out_stride + first_col + col;
            strip.cols = cols - col;
            multiply_strip(strip, &panel[0][col]);
        }
    }
}

// The rows, or the head, that meet matrix `group`.
static Tensor group_of(Tensor t, RowStarts starts, int group) {
    if (starts) return tensor_rows(t, starts[group], starts[group + 1] - starts[group]);
    t.data = floats_at(t, 0, group);
    return t;
}

// A grid of blocks for each of several groups, as a flat list of tasks.
typedef struct {
    int down, across;
} Grid;

typedef struct {
    int group, first_row, first_col;
} Task;

static Grid grid_over(int rows, int cols) {
    return (Grid){(rows + BLOCK_ROWS - 1) / BLOCK_ROWS, (cols + BLOCK_COLS - 1) / BLOCK_COLS};
}

static Task grid_task(Grid grid, int index) {
    int line = index / grid.across;
    return (Task){line / grid.down, line % grid.down * BLOCK_ROWS, index % grid.across * BLOCK_COLS};
}

static void add_term(const Product *p, Task task, Tensor in, Weight weight, float scale, bool accumulate) {
    Tensor out = group_of(p->out, p->row_starts, task.group);
    Multiply m = {
        .out = out.data,
        .out_stride = out.row_stride,
        .left = group_of(in, p->row_starts, task.group).data,
        .left_row_stride = in.row_stride,
        .left_depth_stride = 1,
        .right = weight_matrix(weight, weight.count > 1 ? task.group : 0),
        .right_by_column = !p->transposed,
        .rows = out.rows,
        .cols = out.cols,
        .depth = in.cols,
        .scale = scale,
        .accumulate = accumulate,
    };
    multiply_block(&m, task.first_row, task.first_col);
}

static void product(Backend *backend, const Product *p) {
    (void)backend;
    int groups = p->row_starts ? p->weight.count : p->out.heads, most_rows = 0;
    for (int group = 0; group < groups; group++) {
        int rows = group_of(p->out, p->row_starts, group).rows;
        if (rows > most_rows) most_rows = rows;
    }
    Grid grid = grid_over(most_rows, p->out.cols);
    PARALLEL_TASKS((elements(p->out) + 8L * p->out.cols) * p->in.cols / 12)
    for (int index = 0; index < groups * grid.down * grid.across; index++) {
        Task task = grid_task(grid, index);
        add_term(p, task, p->in, p->weight, p->scale, p->accumulate);
        if (tensor_present(p->low)) add_term(p, task, p->low, p->low_weight, 1, true);
    }
}

static void weight_gradient(Backend *backend, float *gradient, int count, Tensor d_out, Tensor in,
                            RowStarts starts) {
    (void)backend;
    Grid grid = grid_over(d_out.cols, in.cols);
    int parts = starts ? 1 : in.heads / count; // the heads that met one matrix
    PARALLEL_TASKS(elements(d_out) * in.cols / 12)
    for (int index = 0; index < count * grid.down * grid.across; index++) {
        Task task = grid_task(grid, index);
        for (int part = 0; part < parts; part++) {
            Tensor met = group_of(in, starts, task.group + part);
            Multiply m = {
                .out = gradient + (size_t)task.group * d_out.cols * in.cols,
                .out_stride = in.cols,
                .left = group_of(d_out, starts, task.group + part).data,
                .left_row_stride = 1,
                .left_depth_stride = d_out.row_stride,
                .right = {met.data, DTYPE_F32, met.row_stride, NULL, 1},
                .rows = d_out.cols,
                .cols = in.cols,
                .depth = met.rows,
                .scale = 1,
                .accumulate = true,
            };
            multiply_block(&m, task.first_row, task.first_col);
        }
    }
}

void cpu_add_product_ops(BackendOps *ops) {
    ops->product = product;
    ops->weight_gradient = weight_gradient;
}
