// The KV cache in device memory: a tensor [rows, cols] for each state of the model, which pages divide.
#pragma once

#include "host/model/pass.h"

// Takes the cache's tensors from the workspace, with a spare page after `pages`. The list is to be freed.
Tensor *cache_take(Model *model, int pages);

// `from` and `to` are in host memory. Every row is read before any is written.
void cache_copy_rows(const Pass *pass, const int32_t *from, const int32_t *to, int count);
