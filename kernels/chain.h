// The unfused form of a MatmulChain, which defines its result. Every back end falls back on it.
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

void chain_run_links(Backend *backend, const MatmulChain *chain);

#ifdef __cplusplus
}
#endif
