// What a chain of matmuls means, in the other operations. Every back end falls back on it.
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// One row, for an output in bf16. Only such a bias can be part of a fused chain.
static inline bool has_plain_bias(const ChainLink *link) {
    return link->bias.rows == 1 && link->matmul.out.type == DTYPE_BF16;
}

void chain_run_links(Backend *backend, const MatmulChain *chain);

#ifdef __cplusplus
}
#endif
