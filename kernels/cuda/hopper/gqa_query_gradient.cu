// The first half of the backward pass for ordinary heads: queries go through their keys again.
//   d_queries = scale * d_scores keys, where d_scores = probabilities * (d_out values^T - d_out . out).
#include "kernels/cuda/hopper/gqa_tasks.cuh"

namespace hopper {
namespace {

template <int PANELS>
struct Shared {
    TaskRing<PANELS> ring;
    TaskList list;
};

// Of the thread's two rows.
template <int PANELS>
__device__ void dot_rows(float (&dots)[2], Operand (&a)[PANELS], Operand (&b)[PANELS]) {
    dots[0] = dots[1] = 0;
#pragma unroll
    for (int n = 0; n < PANELS * PAIRS; n++) {
        float2 x = unpack_bf16(a[n / PAIRS][n % PAIRS]), y = unpack_bf16(b[n / PAIRS][n % PAIRS]);
        dots[n % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[n % 2]));
    }
#pragma unroll
    for (float &dot : dots) dot = row_reduce(dot, Sum());
}

// Where all of a loop's matmuls have one shape, ptxas 13.0 gives the registers of an operand that never
// changes to another. So it is changed, by a zero that ptxas can't see.
__device__ void rewrite(Operand &operand, int zero) {
#pragma unroll
    for (int n = 0; n < PAIRS; n++) operand[n] ^= zero;
}

template <int PANELS>
__device__ void differentiate(typename TaskRing<PANELS>::Cursor &stages, const Task &task, int half,
                              const BackwardPass &pass, TaskShape shape, const LineTerms &terms) {
    const Attention &a = pass.attention;
    float log_sum[2], mean[2], scale = a.scale * LOG2_E;
    int visible[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        log_sum[r] = read_log_sum(a, shape.line(task, half * PANEL + thread_row(r)));
        visible[r] = shape.visible(task, half * PANEL + thread_row(r));
    }
    Operand queries[PANELS], d_out[PANELS], out[PANELS];
    take_lines(queries, stages, half);
    take_lines(d_out, stages, half);
    take_lines(out, stages, half);
    dot_rows(mean, d_out, out);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int line = half * PANEL + thread_row(r);
        int64_t index = (int64_t)task.key_head * terms.stride +
                        (task.piece.first_row - a.layout.first_query) * shape.group + line;
        if (shape.line(task, line).present && threadIdx.x % 4 == 0)
            terms.log_sums[index] = log_sum[r], terms.means[index] = mean[r];
    }

    Sums gradient[PANELS] = {};
    int end_block = warp_uniform(ceil_div(task.end_key, PANEL));
    for (int block = warp_uniform(task.first_key / PANEL); block < end_block; block++) {
        int taken = stages.take();
        auto &[keys, values] = stages[taken];
        Sums scores, d;
        if (PANELS == 1) rewrite(queries[0], taken >> 8), rewrite(d_out[0], taken >> 8);
        begin_matmuls(queries, d_out);
        multiply_transposed<PANELS>(scores, queries, keys);
        commit_matmuls();
        multiply_transposed<PANELS>(d, d_out, values);
        commit_matmuls();
        await_matmuls<1>(scores);
        hide_keys(scores, block, visible, a.window);
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++)
            scores[i] = fast_exp2(fmaf(scores[i], scale, -log_sum[i / 2 % 2]));
        finish_first(scores[2 * PAIRS - 1]);
        await_matmuls(d);
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) d[i] = scores[i] * (d[i] - mean[i / 2 % 2]);
        Operand d_scores;
        round_to(d_scores, d);
        begin_matmuls(gradient, d_scores);
        multiply<PANELS>(gradient, d_scores, keys);
        finish_matmuls(gradient, d_scores);
        stages.free(taken);
    }

    rescale(gradient, {a.scale, a.scale});
    Line line = shape.line(task, half * PANEL + stored_row());
    store_row(element(pass.d_queries, line.row, line.head), line.present ? pass.d_queries.cols : 0, gradient);
}

template <int PANELS>
__global__ __launch_bounds__(RING_THREADS,
                             1) void gqa_query_gradient_kernel(const __grid_constant__ BackwardPass pass,
                                                               TaskShape shape, Bands bands,
                                                               LineTerms terms) {
    const Attention &a = pass.attention;
    Shared<PANELS> &shared = shared_memory<Shared<PANELS>>();
    shared.ring.init(READERS);
    int count = shared.list.deal_whole(a, bands);
    __syncthreads();
    if (warpgroup_index() == READERS) {
        shrink_registers<LOADER_REGISTERS>();
        load_tasks<PANELS>(shared.ring, shared.list, count, a, shape, a.queries, pass.d_out, a.out);
    } else {
        grow_registers<READER_REGISTERS>();
        work_on_tasks<PANELS>(shared.ring, shared.list, count, shape, 3,
                              [&](auto &stages, const Task &task, int half) {
                                  differentiate<PANELS>(stages, task, half, pass, shape, terms);
                              });
    }
}

template <int PANELS>
void launch_for(CudaBackend &gpu, const BackwardPass &pass, LineTerms terms) {
    const Attention &a = pass.attention;
    TaskShape shape(a);
    Bands bands = query_bands(a, shape.rows());
    launch(gpu, "attention's query gradient", gqa_query_gradient_kernel<PANELS>,
           task_blocks(gpu, (int64_t)bands.pieces(a.layout) * a.keys.heads), RING_THREADS,
           sizeof(Shared<PANELS>), pass, shape, bands, terms);
}

} // namespace

void gqa_query_gradient(CudaBackend &gpu, const BackwardPass &pass, LineTerms terms) {
    const Attention &a = pass.attention;
    (max(a.keys.cols, a.values.cols) <= PANEL ? launch_for<1> : launch_for<2>)(gpu, pass, terms);
}

} // namespace hopper
