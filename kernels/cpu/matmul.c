// Matmuls with stacks of weights. A task owns one block of the output.
#include "kernels/chain.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/multiply.h"

enum {
    MOST_ROWS = 1536, // of a block
    FEWEST_ROWS = 48,
    FEW_STRIPS = 4,
    MANY_TASKS = 8, // for each thread: enough that one more doesn't matter
};

// The rows, or the head, that matrix `group` multiplies.
static Tensor group_of(Tensor t, RowStarts starts, int group) {
    if (starts) return tensor_rows(t, starts[group], starts[group + 1] - starts[group]);
    t.data = floats_at(t, 0, group);
    return t;
}

// A grid of blocks for each of several groups, as a flat list of tasks.
typedef struct {
    int rows, strips; // of the largest group
    int down, across, tasks;
} Grid;

typedef struct {
    int group, first_row, end_row, first_col, end_col;
} Task;

static int parts_of(int size, int part) {
    return (size + part - 1) / part;
}

// Large blocks decode a weight the fewest times, so it splits them only until the threads can share evenly.
static Grid grid_over(int groups, int rows, int cols) {
    int threads = omp_get_max_threads();
    Grid grid = {rows, parts_of(cols, STRIP_COLS), parts_of(rows, MOST_ROWS), parts_of(cols, PANEL_COLS)};
    for (;;) {
        grid.tasks = groups * grid.down * grid.across;
        if (grid.tasks % threads == 0 || grid.tasks >= MANY_TASKS * threads) return grid;
        if (rows / grid.down >= 2 * FEWEST_ROWS && grid.strips / grid.across <= FEW_STRIPS)
            grid.down++;
        else if (grid.across < grid.strips)
            grid.across++;
        else
            return grid;
    }
}

static int part_start(int size, int part, int parts) {
    return (int)((int64_t)size * part / parts);
}

static Task grid_task(Grid grid, int index) {
    int line = index / grid.across, y = line % grid.down, x = index % grid.across;
    return (Task){
        .group = line / grid.down,
        .first_row = part_start(grid.rows, y, grid.down),
        .end_row = part_start(grid.rows, y + 1, grid.down),
        .first_col = STRIP_COLS * part_start(grid.strips, x, grid.across),
        .end_col = STRIP_COLS * part_start(grid.strips, x + 1, grid.across),
    };
}

static void multiply_block(Multiply m, Panel *panels, Task task) {
    m.out += task.first_row * m.out_stride;
    m.left += task.first_row * m.left_row_stride;
    m.rows = smaller(task.end_row, m.rows) - task.first_row;
    if (m.rows > 0)
        multiply_cols(&m, &panels[omp_get_thread_num()], task.first_col, smaller(task.end_col, m.cols));
}

static Panel *take_panels(Backend *backend) {
    return (Panel *)cpu_scratch(backend, omp_get_max_threads() * sizeof(Panel) / sizeof(float));
}

static Multiply term_of(const Matmul *p, int group, Tensor in, Weight weight, float scale, bool accumulate) {
    Tensor out = group_of(p->out, p->row_starts, group);
    return (Multiply){
        .out = out.data,
        .out_stride = out.row_stride,
        .left = group_of(in, p->row_starts, group).data,
        .left_row_stride = in.row_stride,
        .left_depth_stride = 1,
        .right = weight_matrix(weight, weight.count > 1 ? group : 0),
        .right_by_column = !p->transposed,
        .rows = out.rows,
        .cols = out.cols,
        .depth = in.cols,
        .scale = scale,
        .accumulate = accumulate,
    };
}

static void matmul(Backend *backend, const Matmul *p) {
    Panel *panels = take_panels(backend);
    if (!panels) return;
    int groups = p->row_starts ? p->weight.count : p->out.heads, most_rows = 0;
    for (int group = 0; group < groups; group++) {
        int rows = group_of(p->out, p->row_starts, group).rows;
        if (rows > most_rows) most_rows = rows;
    }
    Grid grid = grid_over(groups, most_rows, p->out.cols);
    PARALLEL_TASKS((elements(p->out) + 8L * p->out.cols) * p->in.cols / 12)
    for (int index = 0; index < grid.tasks; index++) {
        Task task = grid_task(grid, index);
        multiply_block(term_of(p, task.group, p->in, p->weight, p->scale, p->accumulate), panels, task);
        if (tensor_present(p->low))
            multiply_block(term_of(p, task.group, p->low, p->low_weight, 1, true), panels, task);
    }
}

static void weight_gradient(Backend *backend, float *gradient, int count, Tensor d_out, Tensor in,
                            const int32_t *in_rows, RowStarts starts) {
    Panel *panels = take_panels(backend);
    if (!panels) return;
    Grid grid = grid_over(count, d_out.cols, in.cols);
    int parts = starts ? 1 : in.heads / count; // the heads that share one matrix
    PARALLEL_TASKS(elements(d_out) * in.cols / 12)
    for (int index = 0; index < grid.tasks; index++) {
        Task task = grid_task(grid, index);
        for (int part = 0; part < parts; part++) {
            Tensor own = group_of(d_out, starts, task.group + part),
                   met = in_rows ? in : group_of(in, starts, task.group + part);
            Multiply m = {
                .out = gradient + (size_t)task.group * d_out.cols * in.cols,
                .out_stride = in.cols,
                .left = own.data,
                .left_row_stride = 1,
                .left_depth_stride = d_out.row_stride,
                .right = float_matrix(met.data, met.row_stride),
                .rows = d_out.cols,
                .cols = in.cols,
                .depth = own.rows,
                .scale = 1,
                .accumulate = true,
            };
            if (starts && in_rows) m.right.rows = in_rows + starts[task.group];
            multiply_block(m, panels, task);
        }
    }
}

void cpu_add_matmul_ops(BackendOps *ops) {
    ops->matmul = matmul;
    ops->matmul_chain = chain_run_links;
    ops->weight_gradient = weight_gradient;
}
