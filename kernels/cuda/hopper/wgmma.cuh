// Hopper's warpgroup matmul in bf16: D [64, N] += A [64, 16] B [16, N], for N of 8 or a multiple of 16.
//
// Lane l of warp w of the warpgroup has row r = 16 w + l / 4 and column c = 2 (l % 4). It holds
//   d[4 j + 2 h + i] = D[r + 8 h, 8 j + c + i], and
//   a[2 j + h]       = A[r + 8 h, 8 j + c] in its low half, and the next column in its high half.
#pragma once

#include "kernels/cuda/hopper/ptx.cuh"

// Which axis of an operand in shared memory is contiguous: the summed one, or the other.
enum class Major { K, MN };

// Describes an operand within tiles of 128-byte rows (64 values), laid out by `swizzled`.
//   Major::K:  a row is one M or N. The next 16 of K start 32 bytes on.
//   Major::MN: a row is one K. The next 16 of K start 2048 bytes on, and the next 64 of N `tile_stride` on.
// Adding bytes / 16 to a descriptor moves its start.
__device__ inline uint64_t wgmma_descriptor(uint32_t address, uint32_t tile_stride = 16) {
    constexpr uint64_t swizzle_128 = uint64_t(1) << 62, eight_rows = uint64_t(1024 / 16) << 32;
    return swizzle_128 | eight_rows | (tile_stride / 16) << 16 | (address & 0x3FFFF) / 16;
}

// Comes between writing A's or D's registers and the matmuls that use them.
__device__ inline void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler from moving uses of D or A across the neighbouring fence or wait.
template <int count>
__device__ inline void wgmma_pin(float (&d)[count]) {
#pragma unroll
    for (int i = 0; i < count; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <int count>
__device__ inline void wgmma_pin(uint32_t (&a)[count]) {
#pragma unroll
    for (int i = 0; i < count; i++) asm volatile("" : "+r"(a[i])::"memory");
}

// Wgmma<N>::multiply(d, a, b, add) takes A as four registers or a descriptor. Without `add` it overwrites D.
template <int N>
struct Wgmma;

// Inline PTX numbers its operands, so each width spells out its own.
// clang-format off
#define WGMMA_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_EIGHT(i) WGMMA_FOUR(i), WGMMA_FOUR(i + 4)
#define WGMMA_D8 WGMMA_FOUR(0)
#define WGMMA_D16 WGMMA_EIGHT(0)
#define WGMMA_D32 WGMMA_D16, WGMMA_EIGHT(8)
#define WGMMA_D48 WGMMA_D32, WGMMA_EIGHT(16)
#define WGMMA_D64 WGMMA_D48, WGMMA_EIGHT(24)
#define WGMMA_D80 WGMMA_D64, WGMMA_EIGHT(32)
#define WGMMA_D96 WGMMA_D80, WGMMA_EIGHT(40)
#define WGMMA_D112 WGMMA_D96, WGMMA_EIGHT(48)
#define WGMMA_D128 WGMMA_D112, WGMMA_EIGHT(56)
#define WGMMA_D144 WGMMA_D128, WGMMA_EIGHT(64)
#define WGMMA_D160 WGMMA_D144, WGMMA_EIGHT(72)
#define WGMMA_D176 WGMMA_D160, WGMMA_EIGHT(80)
#define WGMMA_D192 WGMMA_D176, WGMMA_EIGHT(88)
#define WGMMA_D208 WGMMA_D192, WGMMA_EIGHT(96)
#define WGMMA_D224 WGMMA_D208, WGMMA_EIGHT(104)
#define WGMMA_D240 WGMMA_D224, WGMMA_EIGHT(112)
#define WGMMA_D256 WGMMA_D240, WGMMA_EIGHT(120)
#define WGMMA_NAMES8 "%0, %1, %2, %3"
#define WGMMA_NAMES16 WGMMA_NAMES8 ", %4, %5, %6, %7"
#define WGMMA_NAMES32 WGMMA_NAMES16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES48 WGMMA_NAMES32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_NAMES64 WGMMA_NAMES48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES80 WGMMA_NAMES64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_NAMES96 WGMMA_NAMES80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES112 WGMMA_NAMES96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_NAMES128 WGMMA_NAMES112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES144 WGMMA_NAMES128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_NAMES160 WGMMA_NAMES144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_NAMES176 WGMMA_NAMES160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WGMMA_NAMES192 WGMMA_NAMES176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_NAMES208 WGMMA_NAMES192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WGMMA_NAMES224 WGMMA_NAMES208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_NAMES240 WGMMA_NAMES224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WGMMA_NAMES256 WGMMA_NAMES240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA_DEFINE(N, x0, x1, x2, x3, x4, x5, x6)                                                          \
    template <>                                                                                              \
    struct Wgmma<N> {                                                                                        \
        template <Major b_major = Major::K>                                                                  \
        static __device__ void multiply(float *d, const uint32_t (&a)[4], uint64_t b, bool add = true) {     \
            asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #x5 ", 0;\n"                               \
                         "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" WGMMA_NAMES##N "}, "   \
                         "{%" #x0 ", %" #x1 ", %" #x2 ", %" #x3 "}, %" #x4 ", add, 1, 1, %" #x6 ";\n}"       \
                         : WGMMA_D##N                                                                        \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)),                \
                           "n"(int(b_major)));                                                               \
        }                                                                                                    \
        template <Major a_major = Major::K, Major b_major = Major::K>                                        \
        static __device__ void multiply(float *d, uint64_t a, uint64_t b, bool add = true) {                 \
            asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #x2 ", 0;\n"                               \
                         "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" WGMMA_NAMES##N "}, "   \
                         "%" #x0 ", %" #x1 ", add, 1, 1, %" #x3 ", %" #x4 ";\n}"                             \
                         : WGMMA_D##N                                                                        \
                         : "l"(a), "l"(b), "r"(int(add)), "n"(int(a_major)), "n"(int(b_major)));             \
        }                                                                                                    \
    };

WGMMA_DEFINE(8, 4, 5, 6, 7, 8, 9, 10)
WGMMA_DEFINE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_DEFINE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_DEFINE(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_DEFINE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_DEFINE(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_DEFINE(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_DEFINE(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_DEFINE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_DEFINE(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_DEFINE(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_DEFINE(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_DEFINE(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_DEFINE(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_DEFINE(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_DEFINE(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_DEFINE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
