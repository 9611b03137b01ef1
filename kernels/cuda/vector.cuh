// Sixteen-byte loads and stores, and reductions in a fixed order.
#pragma once

#include "kernels/cuda/context.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

template <typename To, typename From>
__device__ inline To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return reinterpret_cast<To &>(from);
}

__device__ inline uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float2 unpack_bf16(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

struct Float8 {
    float values[8];

    __device__ float &operator[](int i) {
        return values[i];
    }
    __device__ float operator[](int i) const {
        return values[i];
    }
};

__device__ inline Float8 unpack8(uint4 bits) {
    float2 a = unpack_bf16(bits.x), b = unpack_bf16(bits.y), c = unpack_bf16(bits.z), d = unpack_bf16(bits.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

__device__ inline uint4 pack8(const Float8 &x) {
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

// Addresses are 16-byte aligned.
__device__ inline Float8 load8(const bf16 *from) {
    return unpack8(*reinterpret_cast<const uint4 *>(from));
}

__device__ inline Float8 load8(const float *from) {
    float4 a = reinterpret_cast<const float4 *>(from)[0], b = reinterpret_cast<const float4 *>(from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

__device__ inline void store8(bf16 *to, const Float8 &x) {
    *reinterpret_cast<uint4 *>(to) = pack8(x);
}

__device__ inline void store8(float *to, const Float8 &x) {
    reinterpret_cast<float4 *>(to)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4 *>(to)[1] = {x[4], x[5], x[6], x[7]};
}

// Of `count` runs that lie `stride` apart, in their order.
__device__ inline Float8 sum8(const float *first, int count, int64_t stride) {
    Float8 sum = {};
    for (int k = 0; k < count; k++) {
        Float8 term = load8(first + k * stride);
        for (int i = 0; i < 8; i++) sum[i] += term[i];
    }
    return sum;
}

// tensor_at, for a tensor whose type is known.
template <typename T = bf16>
__host__ __device__ inline T *element(const Tensor &t, int64_t row, int head = 0, int col = 0) {
    return static_cast<T *>(t.data) + row * t.row_stride + head * t.head_stride + col;
}

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Over each aligned run of `lanes` lanes. The whole warp calls it, and every lane gets its run's result.
template <int lanes = WARP, typename T, typename Combine>
__device__ inline T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int step = lanes / 2; step > 0; step /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Over a one-dimensional block of whole warps. Every thread calls it and gets the result.
template <typename T, typename Combine>
__device__ inline T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads(); // an earlier call may still be reading
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
    return value;
}
