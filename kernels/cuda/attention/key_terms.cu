#include "kernels/cuda/attention/key_terms.cuh"

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/vector.cuh"

namespace {

constexpr int IN_FLIGHT = 8; // terms that a thread loads at once

// Lists where the thread block's key has terms, in the tiles' order. Returns how many.
__device__ int list_terms(int (&places)[KeyTerms::MAX_TILES], const KeyTerms &job) {
    __shared__ int listed;
    const uint16_t *slots = job.slots_of_key + int64_t(blockIdx.x) * job.tiles;
#pragma unroll 8
    for (int tile = threadIdx.x; tile < job.tiles; tile += blockDim.x)
        places[tile] = __ldcs(slots + tile) - 1;
    __syncthreads();
    if (threadIdx.x < WARP) {
        int count = 0;
        for (int tile = threadIdx.x; tile - int(threadIdx.x) < job.tiles; tile += WARP) {
            int slot = tile < job.tiles ? places[tile] : -1;
            unsigned present = __ballot_sync(ALL_LANES, slot >= 0);
            __syncwarp();
            if (slot >= 0)
                places[count + __popc(present & ((1u << threadIdx.x) - 1))] = tile * job.slots + slot;
            count += __popc(present);
        }
        if (threadIdx.x == 0) listed = count;
    }
    __syncthreads();
    return listed;
}

// A block for each key, and a thread for each chunk.
__global__ void sum_key_terms_kernel(Tensor totals, KeyTerms job) {
    __shared__ int places[KeyTerms::MAX_TILES];
    int count = list_terms(places, job), chunk = threadIdx.x;
    if (!count || chunk >= job.chunks) return;
    Float8 sum = {};
    for (int first = 0; first < count; first += IN_FLIGHT) {
        uint4 terms[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < count)
                terms[i] = __ldcs(job.terms + int64_t(places[first + i]) * job.chunks + chunk);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * 8; i++) sum[i % 8] += unpack8(terms[i / 8])[i % 8];
    }
    float2 old[4];
    auto total = [&](int pair) {
        int col = KeyTerms::pair_col(chunk, pair);
        return col < totals.cols ? reinterpret_cast<float2 *>(element<float>(totals, blockIdx.x, 0, col))
                                 : nullptr;
    };
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
        if (total(pair)) old[pair] = *total(pair);
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
        if (total(pair)) *total(pair) = {old[pair].x + sum[2 * pair], old[pair].y + sum[2 * pair + 1]};
}

} // namespace

void launch_key_term_sums(CudaBackend &gpu, Tensor totals, int key_rows, const KeyTerms &terms) {
    launch(gpu, "attention's sum of key gradients", sum_key_terms_kernel, key_rows,
           ceil_div(terms.chunks, WARP) * WARP, 0, totals, terms);
}
