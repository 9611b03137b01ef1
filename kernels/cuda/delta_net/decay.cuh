// The gradient of the decay.
//
// That of a token's log decay is S . dS just after it, plus its own term: q . d_q + k . (d_k through what it
// reads - d_k through what it writes). So the terms could be summed from the sequence's end, but their
// rounding would pile up. The walks therefore leave S and dS at anchors, from which the sum starts afresh.
#pragma once

#include "kernels/cuda/delta_net/chunk.cuh"

namespace delta {

constexpr int NO_ANCHOR = -1;

// The anchor at a chunk's end. After a sequence's last row dS is zero, and needs none.
__device__ inline int anchor_after(const DeltaNet &d, const Chunks &chunks, int chunk) {
    if (chunk == chunks.count - 1)
        return chunks.to == NO_STATE ? NO_ANCHOR : d.scan.chunk_count / DELTA_SPAN + chunks.to;
    int index = chunks.first + chunk;
    return index % DELTA_SPAN == DELTA_SPAN - 1 ? index / DELTA_SPAN : NO_ANCHOR;
}

// The parts of DeltaNetGradients.decay_terms, for one head. The walk with S has side 0, and that with dS
// side 1.
struct DecayTerms {
    float *terms;   // [rows, 2 sides, COL_BLOCKS]: from each block of key columns
    uint4 *anchors; // [anchors, 2 sides, anchor_size], in bf16
    int anchor_size;

    __device__ DecayTerms(const DeltaNet &d, const DeltaNetGradients &g, int head) {
        anchor_size = int(delta_state_floats(d.key_cols, d.out.cols) / 8);
        terms = reinterpret_cast<float *>(static_cast<char *>(g.decay_terms) +
                                          delta_decay_bytes(&d) / d.out.heads * head);
        anchors = reinterpret_cast<uint4 *>(terms + int64_t(d.out.rows) * DELTA_TERMS);
    }

    __device__ float *of_row(int row, int side) const {
        return terms + int64_t(row) * DELTA_TERMS + side * COL_BLOCKS;
    }

    __device__ uint4 *anchor(int index, int side) const {
        return anchors + int64_t(2 * index + side) * anchor_size;
    }
};

constexpr int DECAY_THREADS = DELTA_SPAN * CHUNK;

// The grid is [chunks, heads]. The block of a span's last chunk takes the span, with a thread for each slot.
__global__ __launch_bounds__(DECAY_THREADS) void decay_backward(const __grid_constant__ DeltaNet d,
                                                                const __grid_constant__ DeltaNetGradients g) {
    __shared__ float of_slot[DECAY_THREADS];
    Chunks chunks(d.scan.runs[d.scan.run_of_chunk[blockIdx.x]]);
    int last = blockIdx.x - chunks.first, anchor = anchor_after(d, chunks, last);
    if (anchor == NO_ANCHOR && last < chunks.count - 1) return;
    DecayTerms terms(d, g, blockIdx.y);
    int thread = threadIdx.x, chunk = last - int(blockIdx.x % DELTA_SPAN) + thread / CHUNK;
    int row = chunk <= last ? chunks.own_row(chunk, thread % CHUNK) : NO_ROW;

    float term = 0, sum = 0;
    for (int j = 0; row != NO_ROW && 16 * j < d.key_cols; j++)
        term += terms.of_row(row, 0)[j] + terms.of_row(row, 1)[j];
    of_slot[thread] = term;
    if (anchor != NO_ANCHOR) {
#pragma unroll 4
        for (int i = thread; i < terms.anchor_size; i += DECAY_THREADS) {
            Float8 state = unpack8(terms.anchor(anchor, 0)[i]), d_state = unpack8(terms.anchor(anchor, 1)[i]);
            for (int j = 0; j < 8; j++) sum += state[j] * d_state[j];
        }
    }
    sum = block_reduce(sum, Sum());
    if (row == NO_ROW) return;
    for (int later = DECAY_THREADS - 1; later >= thread; later--) sum += of_slot[later];
    int whole = d.part * d.out.heads + blockIdx.y;
    float a = scalar_at(d.a, row, whole);
    *element(g.d_a, row, 0, whole) = __float2bfloat16(sum * delta_log_decay_derivative(&d, whole, a));
}

} // namespace delta
