// bf16 matmuls with too few tiles to fill the card, as in exact mode's decoding. Their time is that of one
// tile's steps, so here a step is as short as it can be: a block takes one panel, wgmma reads both operands
// from shared memory, and nothing waits for it to finish. The sums are tile_matmul's, bit for bit.
#include "kernels/cuda/hopper/thin_product.cuh"

#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/lines.cuh"

using namespace tiled;

namespace {

constexpr int MOST_STRIPS = 4, LOADING_WARPS = 2, BLOCKS_AT_ONCE = 2;

template <int STRIPS>
struct Ring {
    static constexpr int STAGE_BYTES = BF16_PANEL_BYTES + STRIPS * STRIP_BYTES;
    // A stage always has the same loading warp.
    static constexpr int STAGES = (108 << 10) / STAGE_BYTES / LOADING_WARPS * LOADING_WARPS;
    alignas(1024) uint8_t stages[STAGES][STAGE_BYTES];
    uint64_t filled[STAGES], emptied[STAGES];
};

template <int STRIPS>
__device__ void load_steps(Ring<STRIPS> &ring, const Plan &plan, const Tile &tile, int first) {
    for (int at = first; at < plan.first.steps + plan.low.steps; at += LOADING_WARPS) {
        bool is_low = at >= plan.first.steps;
        const Term &term = is_low ? plan.low : plan.first;
        int col = (is_low ? at - plan.first.steps : at) * STEP, stage = at % ring.STAGES;
        uint32_t memory = shared_address(ring.stages[stage]), filled = shared_address(&ring.filled[stage]);
        mbarrier_wait(shared_address(&ring.emptied[stage]), (at / ring.STAGES % 2) ^ 1);
        if (!elect_one()) continue;
        mbarrier_arrive_expecting(filled, ring.STAGE_BYTES);
        tma_load(memory, term.weight, col, tile.first_col, term.matrix(tile), filled);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            tma_load(memory + BF16_PANEL_BYTES + strip * STRIP_BYTES, term.in, col, tile.group,
                     tile.first_row + strip * STRIP, filled);
    }
}

template <int STRIPS>
__device__ void add_steps(float (&sums)[STRIPS * STRIP / 2], Ring<STRIPS> &ring, int first, int end) {
    wgmma_pin(sums);
#pragma unroll 1
    for (int at = first; at < end; at++) {
        int stage = at % ring.STAGES;
        mbarrier_wait(shared_address(&ring.filled[stage]), at / ring.STAGES % 2);
        uint64_t weights = wgmma_descriptor(shared_address(ring.stages[stage]));
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            Wgmma<STRIPS * STRIP>::multiply(sums, weights + slice * 32 / 16,
                                            weights + (BF16_PANEL_BYTES + slice * 32) / 16);
        wgmma_commit();
        wgmma_wait<1>();
        if (at > 0) mbarrier_arrive(shared_address(&ring.emptied[(at - 1) % ring.STAGES]));
    }
    wgmma_wait<0>();
    wgmma_pin(sums);
}

template <int STRIPS>
__global__ __launch_bounds__(WARPGROUP +
                             LOADING_WARPS *
                                 WARP) void thin_product_kernel(const __grid_constant__ Plan plan) {
    Ring<STRIPS> &ring = hopper::shared_memory<Ring<STRIPS>>();
    if (threadIdx.x < ring.STAGES) {
        mbarrier_init(shared_address(&ring.filled[threadIdx.x]), 1);
        mbarrier_init(shared_address(&ring.emptied[threadIdx.x]), WARPGROUP);
        fence_async_proxy();
    }
    __syncthreads();
    Tile tile = {int(blockIdx.z), int(blockIdx.x) * STRIPS * STRIP, int(blockIdx.y) * tiled::PANEL};
    int warp = warp_uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP;
    if (warp >= WARPGROUP / WARP) return load_steps(ring, plan, tile, warp - WARPGROUP / WARP);

    float sums[STRIPS * STRIP / 2] = {};
    add_steps<STRIPS>(sums, ring, 0, plan.first.steps);
#pragma unroll
    for (float &sum : sums) sum *= plan.scale;
    add_steps<STRIPS>(sums, ring, plan.first.steps, plan.first.steps + plan.low.steps);
#pragma unroll
    for (int i = 0; i < STRIPS * STRIP / 2; i++) {
        int row = tile.first_row + i / 4 * 8 + lane % 4 * 2 + i % 2;
        int col = tile.first_col + 16 * warp + i / 2 % 2 * 8 + lane / 4;
        if (row < plan.out.rows && col < plan.out.cols)
            write_element(plan.out, {row, tile.group}, col, sums[i]);
    }
}

template <int STRIPS = 1>
void launch_thin(CudaBackend &gpu, const Plan &plan, int strips, dim3 grid) {
    if constexpr (STRIPS < MOST_STRIPS)
        if (strips > STRIPS) return launch_thin<STRIPS + 1>(gpu, plan, strips, grid);
    launch(gpu, "thin matmul", thin_product_kernel<STRIPS>, grid, WARPGROUP + LOADING_WARPS * WARP,
           sizeof(Ring<STRIPS>), plan);
}

} // namespace

bool thin_product(CudaBackend &gpu, const Plan &plan) {
    if (plan.first.tiles || plan.row_starts || plan.accumulate) return false;
    int panels = ceil_div(plan.out.cols, tiled::PANEL), all_strips = ceil_div(plan.out.rows, STRIP);
    int64_t across = int64_t(panels) * plan.out.heads;
    int strips = std::min<int64_t>(
        ceil_div<int64_t>(all_strips, std::max<int64_t>(gpu.multiprocessors / across, 1)), MOST_STRIPS);
    int bands = ceil_div(all_strips, strips);
    if (across * bands > BLOCKS_AT_ONCE * gpu.multiprocessors) return false;
    launch_thin(gpu, plan, strips, dim3(bands, panels, plan.out.heads));
    return true;
}
