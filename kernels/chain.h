// The unfused form of a MatmulChain, which defines its result. Every back end falls back on it.
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// Whether the bias is one row and the output is bf16. A fused chain can add no other bias.
static inline bool has_plain_bias(const ChainLink *link) {
    return link->bias.rows == 1 && link->matmul.out.type == DTYPE_BF16;
}

void chain_run_links(Backend *backend, const MatmulChain *chain);

#ifdef __cplusplus
}
#endif
