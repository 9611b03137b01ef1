// gradient += d_out^T in. One side is a LoRA's rank, so memory bounds it: many small blocks, each one
// warpgroup with a 64 x 64 patch of one matrix. With few patches, the rows are cut into parts that are added
// in order.
#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"

namespace THIS_PATH {
namespace {

constexpr int PATCH = PANEL;
constexpr int STEP = 32; // rows that are summed at a time
constexpr int STAGES = 4, BLOCKS_PER_MULTIPROCESSOR = 6;
constexpr int OPERAND_BYTES = STEP * PATCH * sizeof(bf16);

struct Plan {
    float *gradient;
    float *partial; // [parts, count, d_out.cols, in.cols], with several parts
    Tensor d_out, in;
    const int32_t *in_rows;
    RowStarts row_starts;
    int count, parts, patches;
};

// The rows and heads that one block sums.
struct Share {
    int first_row, end_row, first_head, heads;

    __device__ Share(const Plan &plan, int matrix, int part) {
        int start = plan.row_starts ? plan.row_starts[matrix] : 0;
        int end = plan.row_starts ? plan.row_starts[matrix + 1] : plan.d_out.rows;
        int rows = ceil_div(end - start, plan.parts * STEP) * STEP;
        first_row = min(start + part * rows, end);
        end_row = min(first_row + rows, end);
        bool own_head = !plan.row_starts && plan.count > 1;
        first_head = own_head ? matrix : 0;
        heads = own_head ? 1 : plan.in.heads;
    }
};

// A thread copies one chunk from each of two rows of a step. Instructions bound the kernel about as much as
// memory does, so an address is one multiplication.
constexpr int COPYING_ROWS = WARPGROUP / 8, HALVES = STEP / COPYING_ROWS;

struct Chunks {
    const char *first;
    uint32_t row_bytes;
    bool present;

    __device__ Chunks(const Tensor &t, int head, int first_col) : row_bytes(t.row_stride * sizeof(bf16)) {
        int col = first_col + threadIdx.x % 8 * 8;
        first = reinterpret_cast<char *>(element(t, 0, head, col)), present = col < t.cols;
    }

    // What lies past the share's rows or the tensor's columns becomes zero.
    __device__ void load(uint32_t to, uint32_t row, bool has_row) const {
        copy_async(to, first + uint64_t(row) * row_bytes, present && has_row);
    }
};

template <bool gathers>
__device__ __forceinline__ void add_head(Sums &sums, const Plan &plan, const Share &share, Chunks d_out,
                                         Chunks in) {
    __shared__ __align__(1024) uint8_t stages[STAGES][2][OPERAND_BYTES];
    int row = share.first_row + threadIdx.x / 8; // the thread's first in the next load
    uint32_t offset = swizzled(threadIdx.x / 8, threadIdx.x % 8);
    int picks[STAGES][HALVES]; // of in_rows, a lap ahead
    auto pick = [&](int stage, int first) {
        for (int h = 0, r = first; gathers && h < HALVES; h++, r += COPYING_ROWS)
            picks[stage][h] = r < share.end_row ? plan.in_rows[r] : 0;
    };
    auto load_next = [&](int stage) {
#pragma unroll
        for (int h = 0, r = row; h < HALVES; h++, r += COPYING_ROWS) {
            uint32_t to = shared_address(stages[stage]) + offset + swizzled(h * COPYING_ROWS, 0);
            d_out.load(to, r, r < share.end_row);
            in.load(to + OPERAND_BYTES, gathers ? picks[stage][h] : r, r < share.end_row);
        }
        copy_async_commit();
        pick(stage, row + STAGES * STEP);
        row += STEP;
    };
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) pick(stage, row + stage * STEP);
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; stage++) load_next(stage);
    for (int left = share.end_row - share.first_row; left > 0;) {
#pragma unroll
        for (int stage = 0; stage < STAGES && left > 0; stage++, left -= STEP) {
            finish_loads<STAGES - 2>();
            __syncthreads();
            load_next((stage + STAGES - 1) % STAGES);
            begin_matmuls(sums);
            multiply_columns<STEP>(sums, shared_address(stages[stage][0]), shared_address(stages[stage][1]));
            finish_matmuls(sums);
        }
    }
    copy_async_wait<0>();
    __syncthreads();
}

// Grid: the patches of a sweep, matrices, and then the parts of each sweep.
template <bool gathers>
__global__
__launch_bounds__(WARPGROUP,
                  BLOCKS_PER_MULTIPROCESSOR) void weight_gradient_kernel(const __grid_constant__ Plan plan) {
    int rows = plan.d_out.cols, cols = plan.in.cols, across = ceil_div(cols, PATCH);
    int patch = blockIdx.z / plan.parts * gridDim.x + blockIdx.x, part = blockIdx.z % plan.parts;
    if (patch >= plan.patches) return;
    int patch_row = patch / across * PATCH, patch_col = patch % across * PATCH;
    Share share(plan, blockIdx.y, part);
    if (share.first_row == share.end_row && !plan.partial) return;
    Sums sums = {};
    for (int head = share.first_head; head < share.first_head + share.heads; head++)
        add_head<gathers>(sums, plan, share, {plan.d_out, head, patch_row}, {plan.in, head, patch_col});

    float *matrix =
        (plan.partial ? plan.partial : plan.gradient) + int64_t(part * plan.count + blockIdx.y) * rows * cols;
    int row = patch_row + thread_row(0), col = patch_col + pair_col(0);
    float *starts[2] = {matrix + int64_t(row) * cols + col, matrix + int64_t(row + 8) * cols + col};
    int cols_left[2] = {row < rows ? cols - col : 0, row + 8 < rows ? cols - col : 0};
    auto place = [&](int pair) {
        auto *at = reinterpret_cast<float2 *>(starts[pair % 2] + pair / 2 * 8);
        __builtin_assume(at != nullptr);
        return pair / 2 * 8 < cols_left[pair % 2] ? at : nullptr;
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
                     const int32_t *in_rows, RowStarts row_starts) {
    constexpr int MIN_PART_ROWS = 256, ADDING_THREADS = 256;
    int patches = ceil_div(d_out.cols, PATCH) * ceil_div(in.cols, PATCH);
    int typical_rows = row_starts ? d_out.rows / count : d_out.rows;
    int parts = std::max(1, std::min(BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors / patches / count,
                                     typical_rows / MIN_PART_ROWS));
    size_t size = size_t(count) * d_out.cols * in.cols;

    // Several groups gather each row, so a sweep over the groups takes only as many columns as stay in L2.
    constexpr int SWEPT_PATCHES = 8;
    int swept = in_rows ? std::min(patches, SWEPT_PATCHES) : patches;

    Plan plan = {gradient, nullptr, d_out, in, in_rows, row_starts, count, parts, patches};
    if (parts > 1 && !(plan.partial = static_cast<float *>(gpu.scratch(parts * size * sizeof(float)))))
        return;
    auto kernel = in_rows ? weight_gradient_kernel<true> : weight_gradient_kernel<false>;
    kernel<<<dim3(swept, count, ceil_div(patches, swept) * parts), WARPGROUP, 0, gpu.stream>>>(plan);
    if (parts > 1)
        add_parts<<<ceil_div<size_t>(size, ADDING_THREADS), ADDING_THREADS, 0, gpu.stream>>>(
            gradient, plan.partial, parts, size);
    gpu.check_launch("weight_gradient");
}

} // namespace THIS_PATH
