// The work of the GQA kernels that take queries through their keys. A thread block stays on its
// multiprocessor: it lists its share of the tasks, and its loader then runs ahead from one into the next.
#pragma once

#include <algorithm>

#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/hopper/ring.cuh"

namespace hopper {

constexpr int MAX_TASKS = RING_THREADS; // of a thread block

// Up to 128 lines, the heads of one key head for some rows, and the keys [first_key, end_key) that they meet.
struct Task {
    Piece piece;
    int key_head, first_key, end_key;
};

struct TaskShape {
    int group, reciprocal; // heads for each key head, and 2^16 over that

    explicit TaskShape(const Attention &a)
        : group(a.queries.heads / a.keys.heads), reciprocal(ceil_div(1 << 16, group)) {}

    __host__ __device__ int rows() const {
        return TASK_LINES / group;
    }

    __device__ Line line(const Task &task, int index) const {
        int down = index * reciprocal >> 16, row = task.piece.first_row + down;
        return {row, task.key_head * group + index - down * group, row < task.piece.end_row};
    }

    // How many of the first keys a line sees.
    __device__ int visible(const Task &task, int index) const {
        return min(task.piece.position_offset + line(task, index).row + 1, task.end_key);
    }
};

inline int task_blocks(const CudaBackend &gpu, int64_t tasks) {
    int64_t wave = std::min<int64_t>(tasks, gpu.multiprocessors);
    return int(wave * ceil_div(tasks, wave * MAX_TASKS));
}

// Tasks are dealt to the thread blocks back and forth, which evens out a list whose costs change slowly.
struct TaskList {
    Task tasks[MAX_TASKS];

    // Follow it with __syncthreads. Returns how many the thread block has, of which some may be empty.
    template <typename Find>
    __device__ int deal(int count, Find find) {
        int round = threadIdx.x;
        int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        tasks[round] = index < count ? find(index) : Task{};
        return ceil_div<int>(count, gridDim.x);
    }

    // A task for each piece and key head, with all its keys. One key head follows another, so that its keys
    // stay in L2.
    __device__ int deal_whole(const Attention &a, const Bands &bands) {
        int pieces = bands.pieces(a.layout);
        return deal(pieces * a.keys.heads, [&](int index) {
            int key_head = index / pieces, place = index % pieces;
            Piece piece = bands.piece(a.layout, key_head % 2 ? pieces - 1 - place : place);
            int first_key = window_start(piece.position_offset + piece.first_row, a.window) / PANEL * PANEL;
            return Task{piece, key_head, first_key, piece.position_offset + piece.end_row};
        });
    }
};

// A stage holds a block's keys and its values, or the two halves of a task's lines.
template <int PANELS>
using TaskRing = Ring<Panel[2][PANELS], 12 / PANELS>;

// Brings each task's lines of the given tensors, and then its blocks of keys.
template <int PANELS, typename... Tensors>
__device__ void load_tasks(TaskRing<PANELS> &ring, const TaskList &list, int count, const Attention &a,
                           TaskShape shape, const Tensors &...by_line) {
    typename TaskRing<PANELS>::Cursor stages{ring};
    for (int t = 0; t < count; t++) {
        const Task &task = list.tasks[t];
        if (task.piece.empty()) continue;
        KeyList keys(a.layout, {}, task.piece, a.window);
        keys.count = task.end_key;
        KeyCursor cursor(keys, task.first_key + KeyCursor::copied_slot());
        wait_for_earlier_kernels();

        auto load_lines = [&](const Tensor &source) {
            stages.fill([&](auto &stage) {
#pragma unroll 1
                for (int half = 0; half < READERS && shape.line(task, half * PANEL).present; half++) {
                    RowPointers rows;
#pragma unroll
                    for (int i = 0; i < COPIED_ROWS; i++)
                        shape.line(task, half * PANEL + copied_row(i)).point(rows, i, source);
                    start_load(stage[half], rows);
                }
            });
        };
        (load_lines(by_line), ...);
        int key_head = task.key_head;
        for (int key = task.first_key; key < keys.count; key += PANEL) {
            stages.fill([&](auto &stage) {
                start_load(stage[0], cursor.rows_in(a.keys, key_head));
                start_load(stage[1], cursor.rows_in(a.values, key_head));
            });
            cursor.advance();
        }
    }
    stages.finish_filling();
}

// Calls `work(stages, task, half)` where this warpgroup's half of a task has lines. The two swap halves from
// task to task, since in decoding only the first may have any.
template <int PANELS, typename Work>
__device__ void work_on_tasks(TaskRing<PANELS> &ring, const TaskList &list, int count, TaskShape shape,
                              int line_stages, Work work) {
    typename TaskRing<PANELS>::Cursor stages{ring};
    wait_for_earlier_kernels();
    for (int t = 0; t < count; t++) {
        const Task &task = list.tasks[t];
        if (warp_uniform(task.piece.empty())) continue;
        int half = (warpgroup_index() + t) % READERS;
        if (warp_uniform(shape.line(task, half * PANEL).present)) {
            work(stages, task, half);
            continue;
        }
        for (int i = line_stages + ceil_div(task.end_key - task.first_key, PANEL); i > 0; i--)
            stages.free(stages.take());
    }
}

template <int PANELS>
__device__ void take_lines(Operand (&lines)[PANELS], typename TaskRing<PANELS>::Cursor &stages, int half) {
    int taken = stages.take();
#pragma unroll
    for (int p = 0; p < PANELS; p++) read_operand(lines[p], stages[taken][half][p]);
    stages.free(taken);
}

} // namespace hopper
