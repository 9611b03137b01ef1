// The second half of attention's backward pass, with a selection. Every row has keys of its own, so a thread
// block keeps one tile and writes d_scores^T queries + probabilities^T d_out for each of them.
#include <algorithm>

#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/both/this_path.cuh"

namespace portable {
namespace {

constexpr int WARPGROUPS = 3; // which take turns at the blocks of keys

// There is no room for the whole tile, so its columns are taken a slice at a time.
template <typename W>
struct Shared {
    static constexpr int SLICE = W::LATENT ? 3 : std::min(W::KEY, 2);
    static constexpr int VALUE_SLICE = std::min(SLICE, W::VALUE);

    Panel queries[SLICE], d_out[VALUE_SLICE];
    Panel d_scores[WARPGROUPS], probabilities[WARPGROUPS];
};

template <typename W>
__device__ void write_slice(const BackwardPass &pass, const KeyTerms &job, int first_panel) {
    const Attention &a = pass.attention;
    Shared<W> &shared = shared_memory<Shared<W>>();
    Tile tile = find_tile(a.layout, pass.tiling, pass.bands);
    KeyList keys(a.layout, a.selection, tile.piece);
    int group = warpgroup_index(),
        tile_in_pass = tile.piece.band * pass.tiling.band_tiles + tile.tile_in_band;

    SavedLines saved_d_scores(pass, tile, BackwardPass::D_SCORES),
        saved_probabilities(pass, tile, BackwardPass::PROBABILITIES);
    auto start_saved_load = [&](int block) {
        if (block < keys.blocks()) {
            start_load(shared.d_scores[group], saved_d_scores.block(block));
            start_load(shared.probabilities[group], saved_probabilities.block(block));
        }
        copy_async_commit();
    };
    auto slice_of = [&](const Tensor &t) {
        return tile.lines_in(tensor_cols(t, first_panel * PANEL, t.cols - first_panel * PANEL));
    };
    if (group == 0) start_load(shared.queries, slice_of(a.queries));
    if (group == 1) start_load(shared.d_out, slice_of(pass.d_out));
    start_saved_load(group);
    finish_loads();
    __syncthreads();

    for (int block = group; block < keys.blocks(); block += WARPGROUPS) {
        Operand d_scores, probabilities;
        read_transposed(d_scores, shared.d_scores[group]);
        read_transposed(probabilities, shared.probabilities[group]);
        sync_threads(1 + group, WARPGROUP);
        start_saved_load(block + WARPGROUPS);

        int slot = block * PANEL + threadIdx.x % WARPGROUP;
        if (first_panel == 0 && slot < min((block + 1) * PANEL, keys.count))
            job.announce(tile_in_pass, slot, KeyCursor(keys, slot).row());
#pragma unroll
        for (int p = 0; p < Shared<W>::SLICE; p++) {
            Sums sums;
            begin_matmuls(d_scores, probabilities);
            multiply<1>(&sums, d_scores, &shared.queries[p], false);
            if (p < Shared<W>::VALUE_SLICE) multiply<1>(&sums, probabilities, &shared.d_out[p]);
            finish_matmuls(sums, d_scores, probabilities);
            job.write(tile_in_pass, block, keys.count, first_panel + p, sums);
        }
        finish_loads();
        sync_threads(1 + group, WARPGROUP);
    }
}

template <typename W>
__global__ __launch_bounds__(WARPGROUPS *WARPGROUP) void selected_key_gradient_kernel(
    const __grid_constant__ BackwardPass pass, const __grid_constant__ KeyTerms job) {
#pragma unroll 1
    for (int first_panel = 0; first_panel < W::KEY; first_panel += Shared<W>::SLICE) {
        if (first_panel > 0) __syncthreads();
        write_slice<W>(pass, job, first_panel);
    }
}

} // namespace

void selected_gradients(CudaBackend &gpu, const BackwardPass &pass, const KeyTerms &terms) {
    query_gradient(gpu, pass);
    with_width(pass.d_keys.cols, [&](auto width) {
        using W = decltype(width);
        launch(gpu, "attention's selected key gradient", selected_key_gradient_kernel<W>,
               tile_grid(pass.attention, pass.tiling, pass.bands), WARPGROUPS * WARPGROUP, sizeof(Shared<W>),
               pass, terms);
    });
}

} // namespace portable
