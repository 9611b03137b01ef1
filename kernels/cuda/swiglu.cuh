// SwiGLU of one element. Its own kernel and a matmul's epilogue must round alike.
#pragma once

__device__ inline float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

__device__ inline float swiglu_value(float gate, float up, float row_weight) {
    return gate * sigmoid(gate) * up * row_weight;
}
