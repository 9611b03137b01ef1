// The KV cache in device memory: a tensor [rows, cols] for each state of the model, which pages divide,
// or of which each recurrent state is a row.
#pragma once

#include "host/model/pass.h"
#include "host/sample/pages.h"

// Of each of CacheSize.states, on this rank.
size_t cache_state_bytes(const Model *model);

// Takes the cache's tensors from the workspace, with a spare page after the others of each pool. The list is
// to be freed.
Tensor *cache_take(Model *model, CacheSize size);

// `from` and `to` are in host memory. Every row is read before any is written.
void cache_copy_rows(const Pass *pass, const int32_t *from, const int32_t *to, int count);
