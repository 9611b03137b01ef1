// gradient += d_out^T in. One side is a LoRA's rank, so memory bounds it: many small blocks, each one
// warpgroup with a 64 x 64 patch of one matrix. With few patches, the rows are cut into parts that are added
// in order.
#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"

namespace THIS_PATH {
namespace {

constexpr int PATCH = PANEL;
constexpr int STEP = 32; // rows that are summed at a time
constexpr int STAGES = 4;
constexpr int OPERAND_BYTES = STEP * PATCH * sizeof(bf16);

struct Plan {
    float *gradient;
    float *partial; // [parts, count, d_out.cols, in.cols], with several parts
    Tensor d_out, in;
    RowStarts row_starts;
    int count, parts;
};

// The rows and heads that one block sums.
struct Share {
    int first_row, end_row, first_head, heads;

    __device__ Share(const Plan &plan, int matrix, int part) {
        int start = plan.row_starts ? plan.row_starts[matrix] : 0;
        int end = plan.row_starts ? plan.row_starts[matrix + 1] : plan.in.rows;
        int rows = ceil_div(end - start, plan.parts * STEP) * STEP;
        first_row = min(start + part * rows, end);
        end_row = min(first_row + rows, end);
        bool own_head = !plan.row_starts && plan.count > 1;
        first_head = own_head ? matrix : 0;
        heads = own_head ? 1 : plan.in.heads;
    }
};

// What lies past the share's rows or the tensor's columns becomes zero.
__device__ void load_operand(uint32_t to, const Tensor &t, int first_row, int end_row, int head,
                             int first_col) {
    int chunk = threadIdx.x % 8, col = first_col + 8 * chunk;
#pragma unroll
    for (int i = 0; i < STEP; i += WARPGROUP / 8) {
        int r = i + threadIdx.x / 8;
        bool valid = first_row + r < end_row && col < t.cols;
        copy_async(to + swizzled(r, chunk), valid ? element(t, first_row + r, head, col) : t.data, valid);
    }
}

__device__ __forceinline__ void sum_patch(Sums &sums, const Plan &plan, const Share &share, int patch_row,
                                          int patch_col) {
    __shared__ __align__(1024) uint8_t stages[STAGES][2][OPERAND_BYTES];
    int steps = ceil_div(share.end_row - share.first_row, STEP) * share.heads;
    int row = share.first_row, head = share.first_head;
    auto load_next = [&](int step) {
        if (step < steps) {
            load_operand(shared_address(stages[step % STAGES][0]), plan.d_out, row, share.end_row, head,
                         patch_row);
            load_operand(shared_address(stages[step % STAGES][1]), plan.in, row, share.end_row, head,
                         patch_col);
            if ((row += STEP) >= share.end_row) row = share.first_row, head++;
        }
        copy_async_commit();
    };
    for (int step = 0; step < STAGES - 1; step++) load_next(step);
    for (int step = 0; step < steps; step++) {
        finish_loads<STAGES - 2>();
        __syncthreads();
        load_next(step + STAGES - 1);
        begin_matmuls(sums);
        multiply_columns<STEP>(sums, shared_address(stages[step % STAGES][0]),
                               shared_address(stages[step % STAGES][1]));
        finish_matmuls(sums);
    }
}

// Grid: patches, matrices, parts.
__global__ __launch_bounds__(WARPGROUP) void weight_gradient_kernel(const __grid_constant__ Plan plan) {
    int rows = plan.d_out.cols, cols = plan.in.cols, across = ceil_div(cols, PATCH);
    int patch_row = blockIdx.x / across * PATCH, patch_col = blockIdx.x % across * PATCH;
    Share share(plan, blockIdx.y, blockIdx.z);
    if (share.first_row == share.end_row && !plan.partial) return;
    Sums sums = {};
    sum_patch(sums, plan, share, patch_row, patch_col);

    float *matrix = (plan.partial ? plan.partial : plan.gradient) +
                    int64_t(blockIdx.z * plan.count + blockIdx.y) * rows * cols;
    auto place = [&](int pair) {
        int row = patch_row + thread_row(pair % 2), col = patch_col + pair_col(pair);
        return row < rows && col < cols ? reinterpret_cast<float2 *>(matrix + int64_t(row) * cols + col)
                                        : nullptr;
    };
    plan.partial ? store_pairs(place, sums) : add_pairs(place, sums);
}

__global__ void add_parts(float *gradient, const float *partial, int parts, size_t size) {
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= size) return;
    float sum = 0;
    for (int part = 0; part < parts; part++) sum += partial[part * size + i];
    gradient[i] += sum;
}

} // namespace

void weight_gradient(CudaBackend &gpu, float *gradient, int count, Tensor d_out, Tensor in,
                     RowStarts row_starts) {
    constexpr int BLOCKS_PER_MULTIPROCESSOR = 6, MIN_PART_ROWS = 256, ADDING_THREADS = 256;
    int patches = ceil_div(d_out.cols, PATCH) * ceil_div(in.cols, PATCH);
    int typical_rows = row_starts ? in.rows / count : in.rows;
    int parts = std::max(1, std::min(BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors / patches / count,
                                     typical_rows / MIN_PART_ROWS));
    size_t size = size_t(count) * d_out.cols * in.cols;

    Plan plan = {gradient, nullptr, d_out, in, row_starts, count, parts};
    if (parts > 1 && !(plan.partial = static_cast<float *>(gpu.scratch(parts * size * sizeof(float)))))
        return;
    weight_gradient_kernel<<<dim3(patches, count, parts), WARPGROUP, 0, gpu.stream>>>(plan);
    if (parts > 1)
        add_parts<<<ceil_div<size_t>(size, ADDING_THREADS), ADDING_THREADS, 0, gpu.stream>>>(
            gradient, plan.partial, parts, size);
    gpu.check_launch("weight_gradient");
}

} // namespace THIS_PATH
