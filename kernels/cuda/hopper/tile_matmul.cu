// Matmuls with NVFP4 weights, groups, or both. One persistent block runs on each multiprocessor.
// Every element is summed in the order of its columns, whatever the batch.
#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/hopper/tensor_map.cuh"
#include "kernels/cuda/hopper/tile_loader.cuh"
#include "kernels/cuda/hopper/tile_multiplier.cuh"

using namespace tiled;

namespace {

constexpr int THREADS = MULTIPLYING_WARPS * WARP + WARPGROUP;

template <bool transposed>
__global__ __launch_bounds__(THREADS, 1) void tile_matmul_kernel(const __grid_constant__ Plan plan) {
    if (threadIdx.x < SLOTS) {
        mbarrier_init(shared_address(&shared().filled[threadIdx.x]), 1);
        mbarrier_init(shared_address(&shared().emptied[threadIdx.x]), MULTIPLYING_WARPS * WARP);
        fence_async_proxy();
    }
    overlap_launch();
    __syncthreads();
    int warp = warp_uniform(threadIdx.x / WARP);
    if (warp < MULTIPLYING_WARPS) {
        grow_registers<232>();
        multiply_tiles<transposed>(plan, warp);
    } else {
        shrink_registers<40>();
        if (warp == MULTIPLYING_WARPS) Loader<transposed>(plan).run();
    }
}

bool plan_term(CudaBackend &gpu, Plan &plan, const Tensor &in, const Weight &weight, float scale) {
    if (!tensor_present(in)) return true;
    Term &term = plan.terms[plan.term_count++];
    term.scale = scale;
    term.tensor_scales = weight.tensor_scales;
    term.steps = ceil_div(in.cols, STEP);
    term.shared = weight.count == 1;
    auto wide = [](int64_t value) { return cuuint64_t(value); };
    cuuint64_t row_bytes = in.row_stride * sizeof(bf16),
               head_bytes = in.heads > 1 ? in.head_stride * sizeof(bf16) : row_bytes;
    MappedArray rows = {in.data, {wide(in.cols), wide(in.heads), wide(in.rows)}, {head_bytes, row_bytes}, 1};
    for (int tall = 0; tall < 2; tall++) {
        rows.box_z = tall ? TALL_STRIPS * STRIP : STRIP;
        if (!map_array(gpu, term.in[tall], rows)) return false;
    }
    if (weight.type == DTYPE_NVFP4) {
        term.tiles = static_cast<const uint8_t *>(weight.data);
        return true;
    }
    return map_weight(gpu, term.weight, weight, tiled::PANEL);
}

// The first matmul gives the output and the groups.
void launch_sum(CudaBackend &gpu, std::initializer_list<Matmul> matmuls) {
    Plan plan = {};
    for (const Matmul &m : matmuls)
        if (!plan_term(gpu, plan, m.in, m.weight, m.scale)) return;
    for (const Matmul &m : matmuls)
        if (!plan_term(gpu, plan, m.low, m.low_weight, 1)) return;
    const Matmul &p = *matmuls.begin();
    plan.matmuls = matmuls.size();
    plan.out = p.out;
    plan.row_starts = p.row_starts;
    plan.claims = &gpu.counters->tiles;
    plan.groups = p.row_starts ? p.weight.count : p.out.heads;
    plan.accumulate = p.accumulate;

    // A small matmul takes narrower tiles and then shorter ones, to reach more multiprocessors.
    int64_t strips = int64_t(ceil_div(p.out.rows, STRIP)) * p.out.heads, across;
    int64_t least_bands = std::max<int64_t>(ceil_div<int64_t>(strips, MAX_STRIPS),
                                            std::min(plan.groups, p.out.rows * p.out.heads));
    for (plan.tile_panels = MAX_PANELS;; plan.tile_panels /= 2) {
        across = ceil_div(p.out.cols, plan.tile_panels * tiled::PANEL);
        if (plan.tile_panels == 1 || 2 * least_bands * across > gpu.multiprocessors) break;
    }
    // So does a larger one, if that fills its last round of tiles.
    int64_t rounds = p.row_starts ? 1 : ceil_div<int64_t>(least_bands * across, gpu.multiprocessors);
    plan.tile_strips = std::min<int64_t>(
        ceil_div(strips, std::max<int64_t>(rounds * gpu.multiprocessors / across, 1)), MAX_STRIPS);
    if (!p.row_starts && plan.groups == 1) plan.bands = ceil_div<int64_t>(strips, plan.tile_strips);
    int64_t most_tiles = (strips / plan.tile_strips + plan.groups) * across;
    int blocks = std::min<int64_t>(most_tiles, gpu.multiprocessors);
    launch_overlapped(gpu, "matmul", p.transposed ? tile_matmul_kernel<true> : tile_matmul_kernel<false>,
                      blocks, THREADS, sizeof(Shared), plan);
}

} // namespace

void hopper::tile_matmul(CudaBackend &gpu, const Matmul &p) {
    launch_sum(gpu, {p});
}

void hopper::tile_sum(CudaBackend &gpu, const Matmul &first, const Matmul &second) {
    launch_sum(gpu, {first, second});
}
