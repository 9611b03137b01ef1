// SwiGLU of one element. Its own kernel and a matmul's epilogue must round alike.
#pragma once

#include "kernels/backend.h"

__device__ inline float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

__device__ inline float swiglu_value(float gate, float up, float row_weight) {
    return gate * sigmoid(gate) * up * row_weight;
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float clamped_gate(float gate, Clamp clamp) {
    return gate > clamp.limit ? clamp.limit : gate;
}

__device__ inline float clamped_up(float up, Clamp clamp) {
    return (up < -clamp.limit ? -clamp.limit : clamped_gate(up, clamp)) + 1;
}

__device__ inline float clamped_swiglu_value(float gate, float up, Clamp clamp) {
    float g = clamped_gate(gate, clamp);
    return g * sigmoid(clamp.alpha * g) * clamped_up(up, clamp);
}
