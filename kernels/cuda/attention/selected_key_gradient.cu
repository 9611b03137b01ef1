// The second half of attention's backward pass, with a selection. Every row has keys of its own, so a thread
// block keeps one tile and adds d_scores^T queries + probabilities^T d_out to them with atomics.
#include "kernels/cuda/attention/launchers.cuh"

namespace {

constexpr int WARPGROUPS = 4; // each takes every fourth block of keys

template <typename W>
struct Shared {
    Panel queries[W::KEY], d_out[W::VALUE];
    Panel d_scores[WARPGROUPS], probabilities[WARPGROUPS];
};

// Neighbouring threads trade pairs, so that each adds four columns at once.
__device__ void add_panel(float *const (&rows)[2], int first_col, int cols, const Sums &sums) {
    bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < PAIRS / 2; i++) {
        int n = i / 2 * 4 + i % 2; // an even thread ends with pair n, and an odd one with pair n + 2
        float2 low = {sums[2 * n], sums[2 * n + 1]}, high = {sums[2 * n + 4], sums[2 * n + 5]};
        float2 sent = odd ? low : high;
        float2 got = {__shfl_xor_sync(ALL_LANES, sent.x, 1), __shfl_xor_sync(ALL_LANES, sent.y, 1)};
        float4 four = odd ? float4{got.x, got.y, high.x, high.y} : float4{low.x, low.y, got.x, got.y};
        int col = first_col + (odd ? pair_col(n + 2) - 2 : pair_col(n));
        if (rows[n % 2] && col < cols) atomicAdd(reinterpret_cast<float4 *>(rows[n % 2] + col), four);
    }
}

template <typename W>
__global__ __launch_bounds__(WARPGROUPS *WARPGROUP) void selected_key_gradient_kernel(
    const __grid_constant__ BackwardPass pass, float *totals) {
    const Attention &a = pass.attention;
    Shared<W> &shared = shared_memory<Shared<W>>();
    Tile tile = find_tile(a.layout, pass.tiling, pass.bands);
    KeyList keys(a.layout, a.selection, tile.piece);
    int group = warpgroup_index();

    SavedLines saved_d_scores(pass, tile, BackwardPass::D_SCORES),
        saved_probabilities(pass, tile, BackwardPass::PROBABILITIES);
    auto start_saved_load = [&](int block) {
        if (block < keys.blocks()) {
            start_load(shared.d_scores[group], saved_d_scores.block(block));
            start_load(shared.probabilities[group], saved_probabilities.block(block));
        }
        copy_async_commit();
    };
    if (group == 0) start_load(shared.queries, tile.lines_in(a.queries));
    if (group == 1) start_load(shared.d_out, tile.lines_in(pass.d_out));
    start_saved_load(group);
    finish_loads();
    __syncthreads();

    for (int block = group; block < keys.blocks(); block += WARPGROUPS) {
        Operand d_scores, probabilities;
        read_transposed(d_scores, shared.d_scores[group]);
        read_transposed(probabilities, shared.probabilities[group]);
        sync_threads(1 + group, WARPGROUP);
        start_saved_load(block + WARPGROUPS);

        float *rows[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int slot = block * PANEL + thread_row(r);
            rows[r] =
                slot < keys.count ? totals + (int64_t)KeyCursor(keys, slot).row() * a.keys.cols : nullptr;
        }
#pragma unroll
        for (int p = 0; p < W::KEY; p++) {
            Sums sums;
            begin_products(d_scores, probabilities);
            multiply<1>(&sums, d_scores, &shared.queries[p], false);
            if (p < W::VALUE) multiply<1>(&sums, probabilities, &shared.d_out[p]);
            finish_products(sums, d_scores, probabilities);
            add_panel(rows, p * PANEL, a.keys.cols, sums);
        }
        finish_loads();
        sync_threads(1 + group, WARPGROUP);
    }
}

} // namespace

void launch_selected_key_gradient(CudaBackend &gpu, const BackwardPass &pass, float *totals) {
    with_width(pass.d_keys.cols, [&](auto width) {
        using W = decltype(width);
        launch(gpu, "attention's selected key gradient", selected_key_gradient_kernel<W>,
               tile_grid(pass.attention, pass.tiling, pass.bands), WARPGROUPS * WARPGROUP, sizeof(Shared<W>),
               pass, totals);
    });
}
