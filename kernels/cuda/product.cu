#include "kernels/cuda/product.cuh"

namespace {

// cuBLASLt has no groups whose sizes are on the device, no NVFP4 on Hopper, and no repeated rows. It also
// chooses its order of summation by the number of rows.
bool suits_cublas(const Backend &backend, const Product &p) {
    if (backend.exact && !p.is_gradient) return false;
    return p.weight.type == DTYPE_BF16 && !p.row_starts && p.in.row_stride >= p.in.cols &&
           p.out.row_stride >= p.out.cols && p.low.row_stride >= p.low.cols;
}

void product(Backend *backend, const Product *p) {
    suits_cublas(*backend, *p) ? cublas_product(cuda(backend), *p) : tile_product(cuda(backend), *p);
}

} // namespace

void cuda_add_product_ops(BackendOps &ops) {
    ops.product = product;
    ops.weight_gradient = cuda_weight_gradient;
}
