#include "kernels/cuda/attention/key_terms.cuh"

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/vector.cuh"

namespace {

constexpr int IN_FLIGHT = 4; // terms that a thread loads at once

// A block for each key, and a thread for each chunk.
__global__ void sum_key_terms_kernel(Tensor totals, KeyTerms job) {
    const int32_t *slots = job.slots_of_key + int64_t(blockIdx.x) * job.tiles;
    int chunk = min(threadIdx.x, job.chunks - 1), lane = threadIdx.x % WARP;
    Float8 sum = {};
    bool selected = false;
    for (int first = 0; first < job.tiles; first += WARP) {
        int own_slot = first + lane < job.tiles ? slots[first + lane] - 1 : -1;
        for (unsigned left = __ballot_sync(ALL_LANES, own_slot >= 0); left; selected = true) {
            Float8 terms[IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++, left &= left - 1) {
                int owner = __ffs(left) - 1, slot = __shfl_sync(ALL_LANES, own_slot, owner);
                if (left)
                    terms[i] = load8(reinterpret_cast<const bf16 *>(job.term(first + owner, slot) + chunk));
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * 8; i++) sum[i % 8] += terms[i / 8][i % 8];
        }
    }
    if (!selected || threadIdx.x >= job.chunks) return;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        int col = KeyTerms::pair_col(chunk, pair);
        if (col >= totals.cols) break;
        auto &total = *reinterpret_cast<float2 *>(element<float>(totals, blockIdx.x, 0, col));
        total = {total.x + sum[2 * pair], total.y + sum[2 * pair + 1]};
    }
}

} // namespace

void launch_key_term_sums(CudaBackend &gpu, Tensor totals, int key_rows, const KeyTerms &terms) {
    launch(gpu, "attention's sum of key gradients", sum_key_terms_kernel, key_rows,
           ceil_div(terms.chunks, WARP) * WARP, 0, totals, terms);
}
