#include "kernels/chain.h"
#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/path.cuh"

namespace {

// cuBLASLt has no groups whose sizes are on the device, no NVFP4 on Hopper, and no repeated rows. It also
// chooses its order of summation by the number of rows.
bool suits_cublas(const Backend &backend, const Matmul &p) {
    if (backend.exact && !p.is_gradient) return false;
    return p.weight.type == DTYPE_BF16 && !p.row_starts && p.in.row_stride >= p.in.cols &&
           p.out.row_stride >= p.out.cols && p.low.row_stride >= p.low.cols;
}

void matmul(Backend *backend, const Matmul *p) {
    CudaBackend &gpu = cuda(backend);
    if (gpu.path->fused_chain(gpu, {{{*p}}, 1})) return;
    suits_cublas(gpu, *p) ? cublas_matmul(gpu, *p) : gpu.path->tile_matmul(gpu, *p);
}

// As gate's and up's gradients are.
bool ends_in_sum(const MatmulChain &chain) {
    if (chain.count < 2) return false;
    const Matmul &a = chain.links[chain.count - 2].matmul, &b = chain.links[chain.count - 1].matmul;
    return a.is_gradient && b.is_gradient && b.accumulate && a.out.data == b.out.data &&
           a.transposed == b.transposed && a.row_starts == b.row_starts;
}

void matmul_chain(Backend *backend, const MatmulChain *chain) {
    CudaBackend &gpu = cuda(backend);
    if (gpu.path->fused_chain(gpu, *chain)) return;
    if (!gpu.path->tile_sum || !ends_in_sum(*chain)) return chain_run_links(backend, chain);
    MatmulChain start = *chain;
    start.count -= 2;
    chain_run_links(backend, &start);
    gpu.path->tile_sum(gpu, chain->links[start.count].matmul, chain->links[start.count + 1].matmul);
}

void weight_gradient(Backend *backend, float *gradient, int count, Tensor d_out, Tensor in,
                     const int32_t *in_rows, RowStarts row_starts) {
    cuda(backend).path->weight_gradient(cuda(backend), gradient, count, d_out, in, in_rows, row_starts);
}

} // namespace

void cuda_add_matmul_ops(BackendOps &ops) {
    ops.matmul = matmul;
    ops.matmul_chain = matmul_chain;
    ops.weight_gradient = weight_gradient;
}
