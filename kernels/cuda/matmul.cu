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

void matmul_chain(Backend *backend, const MatmulChain *chain) {
    if (!cuda(backend).path->fused_chain(cuda(backend), *chain)) chain_run_links(backend, chain);
}

void weight_gradient(Backend *backend, float *gradient, int count, Tensor d_out, Tensor in,
                     RowStarts row_starts) {
    cuda(backend).path->weight_gradient(cuda(backend), gradient, count, d_out, in, row_starts);
}

} // namespace

void cuda_add_matmul_ops(BackendOps &ops) {
    ops.matmul = matmul;
    ops.matmul_chain = matmul_chain;
    ops.weight_gradient = weight_gradient;
}
