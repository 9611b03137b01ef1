// The optimizer's two passes. An adapter can hold more than 2^32 values, so indices are 64-bit.
#include <algorithm>

#include "kernels/cuda/vector.cuh"
#include "kernels/numbers.h"

namespace {

constexpr int THREADS = 256;
constexpr size_t MAX_PARTS = 1024; // fixed, so that the sum doesn't depend on the GPU

__device__ size_t thread_index() {
    return size_t(blockIdx.x) * THREADS + threadIdx.x;
}

__global__ void sum_parts(double *parts, const float *values, size_t count) {
    double sum = 0;
#pragma unroll 2
    for (size_t i = 8 * thread_index(); i < count; i += 8 * THREADS * gridDim.x)
        for (double value : load8(values + i).values) sum += value * value;
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

__global__ void add_parts(double *total, const double *parts, int count) {
    double sum = block_reduce(threadIdx.x < count ? parts[threadIdx.x] : 0, Sum());
    if (threadIdx.x == 0) *total = sum;
}

void sum_squares(Backend *backend, double *sum, const float *values, size_t count) {
    CudaBackend &gpu = cuda(backend);
    int part_count = std::clamp<size_t>(ceil_div<size_t>(count, 8 * THREADS), 1, MAX_PARTS);
    double *parts = static_cast<double *>(gpu.scratch(MAX_PARTS * sizeof(double)));
    if (!parts) return;
    sum_parts<<<part_count, THREADS, 0, gpu.stream>>>(parts, values, count);
    add_parts<<<1, MAX_PARTS, 0, gpu.stream>>>(sum, parts, part_count);
    gpu.check_launch("sum_squares");
}

// With four values a thread, a warp's accesses are contiguous.
template <typename T>
struct alignas(4 * sizeof(T)) Four {
    T values[4];
};

template <typename T = float>
__device__ Four<T> &four_of(void *array) {
    return static_cast<Four<T> *>(array)[thread_index()];
}

// Takes a moment a step further, and returns it unrounded.
__device__ float advance(float &moment, float beta, float term, uint64_t) {
    return moment = beta * moment + term;
}

__device__ float advance(uint16_t &moment, float beta, float term, uint64_t noise) {
    float value = beta * bf16_decode(moment) + term;
    moment = bf16_dither(value, noise);
    return value;
}

// Everything is loaded before anything is used, since memory bounds it.
template <typename Moment>
__global__ void update_kernel(const __grid_constant__ Update u) {
    if (4 * thread_index() >= u.count) return;
    Four<float> gradients = four_of(u.gradient), masters = four_of(u.master);
    Four<Moment> means, variances;
    if (u.mean) means = four_of<Moment>(u.mean), variances = four_of<Moment>(u.variance);
    float *master = masters.values;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float direction = gradients.values[i] * u.gradient_scale;
        if (u.mean) {
            uint64_t noise = noise_bits(u.seed, 4 * thread_index() + i);
            float mean = advance(means.values[i], u.beta1, (1 - u.beta1) * direction, noise),
                  variance = advance(variances.values[i], u.beta2, (1 - u.beta2) * direction * direction,
                                     noise >> 32);
            direction = mean / u.correction1 / (sqrtf(variance / u.correction2) + u.epsilon);
        }
        master[i] = master[i] * (1 - u.lr * u.weight_decay) - u.lr * direction;
    }
    if (u.mean) four_of<Moment>(u.mean) = means, four_of<Moment>(u.variance) = variances;
    four_of(u.master) = masters;
    four_of(u.gradient) = {};
    four_of<uint16_t>(u.rounded) =
        bit_cast<Four<uint16_t>>(uint2{pack_bf16(master[0], master[1]), pack_bf16(master[2], master[3])});
}

void update(Backend *backend, const Update *u) {
    CudaBackend &gpu = cuda(backend);
    if (u->count == 0) return;
    auto kernel = u->moment_type == DTYPE_F32 ? update_kernel<float> : update_kernel<uint16_t>;
    kernel<<<ceil_div<size_t>(u->count, 4 * THREADS), THREADS, 0, gpu.stream>>>(*u);
    gpu.check_launch("update");
}

} // namespace

void cuda_add_optimizer_ops(BackendOps &ops) {
    ops.sum_squares = sum_squares;
    ops.update = update;
}
