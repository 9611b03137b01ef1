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
struct alignas(16) Float4 {
    float values[4];
};

__device__ Float4 &four_of(float *array) {
    return reinterpret_cast<Float4 *>(array)[thread_index()];
}

struct alignas(8) Half4 {
    uint16_t values[4];
};

__device__ Float4 load_moment(const Update &u, void *moment) {
    if (u.moment_type == DTYPE_F32) return four_of(static_cast<float *>(moment));
    Half4 halves = static_cast<Half4 *>(moment)[thread_index()];
    Float4 floats;
    for (int i = 0; i < 4; i++) floats.values[i] = bf16_decode(halves.values[i]);
    return floats;
}

__device__ void store_moment(const Update &u, void *moment, const Float4 &floats, int noise_shift) {
    if (u.moment_type == DTYPE_F32) {
        four_of(static_cast<float *>(moment)) = floats;
        return;
    }
    Half4 halves;
    for (int i = 0; i < 4; i++)
        halves.values[i] =
            bf16_dither(floats.values[i], noise_bits(u.seed, 4 * thread_index() + i) >> noise_shift);
    static_cast<Half4 *>(moment)[thread_index()] = halves;
}

__device__ void adam_direction(float (&gradient)[4], const Update &u) {
    Float4 means = load_moment(u, u.mean), variances = load_moment(u, u.variance);
    for (int i = 0; i < 4; i++) {
        float &mean = means.values[i], &variance = variances.values[i];
        mean = u.beta1 * mean + (1 - u.beta1) * gradient[i];
        variance = u.beta2 * variance + (1 - u.beta2) * gradient[i] * gradient[i];
        gradient[i] = mean / u.correction1 / (sqrtf(variance / u.correction2) + u.epsilon);
    }
    store_moment(u, u.mean, means, 0);
    store_moment(u, u.variance, variances, 32);
}

__global__ void update_kernel(const __grid_constant__ Update u) {
    if (4 * thread_index() >= u.count) return;
    Float4 direction = four_of(u.gradient), masters = four_of(u.master);
    for (float &value : direction.values) value *= u.gradient_scale;
    if (u.mean) adam_direction(direction.values, u);
    float *master = masters.values;
    for (int i = 0; i < 4; i++)
        master[i] = master[i] * (1 - u.lr * u.weight_decay) - u.lr * direction.values[i];
    four_of(u.master) = masters;
    four_of(u.gradient) = {};
    reinterpret_cast<uint2 *>(u.rounded)[thread_index()] = {pack_bf16(master[0], master[1]),
                                                            pack_bf16(master[2], master[3])};
}

void update(Backend *backend, const Update *u) {
    CudaBackend &gpu = cuda(backend);
    if (u->count == 0) return;
    update_kernel<<<ceil_div<size_t>(u->count, 4 * THREADS), THREADS, 0, gpu.stream>>>(*u);
    gpu.check_launch("update");
}

} // namespace

void cuda_add_optimizer_ops(BackendOps &ops) {
    ops.sum_squares = sum_squares;
    ops.update = update;
}
