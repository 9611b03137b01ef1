// What the machine has, whether or not qhost can use it.
#include <cstdio>

#include "kernels/cuda/context.cuh"

CudaFacts cuda_facts(void) {
    CudaFacts facts = {QHOST_CUDA_TARGETS, CUDART_VERSION};
    cudaDriverGetVersion(&facts.driver);
    if (cudaGetDeviceCount(&facts.cards) != cudaSuccess) facts.cards = 0;
    return facts;
}

CardFacts cuda_card_facts(int index) {
    cudaDeviceProp card = {};
    cudaGetDeviceProperties(&card, index);
    CardFacts facts = {10 * card.major + card.minor, card.totalGlobalMem};
    snprintf(facts.name, sizeof facts.name, "%.100s", card.name);
    return facts;
}
