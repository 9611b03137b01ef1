// Attention's operations, with their scratch space taken from the workspace.
#pragma once

#include "host/model/pass.h"
#include "kernels/attention.h"

// The space is freed at once, so it is valid only until something else is taken from the workspace.
static inline Scratch borrow_scratch(const Pass *pass, size_t bytes) {
    Mark mark = pass->device->top;
    Scratch scratch = {workspace_take(pass->device, TEMPORARY, bytes), bytes};
    workspace_return(pass->device, TEMPORARY, mark);
    return scratch;
}

static inline void attend(const Pass *pass, Attention a) {
    a.scratch = borrow_scratch(pass, attention_scratch_bytes(&a));
    RUN(pass->device, attention, &a);
}

static inline void attend_backward(const Pass *pass, Tensor d_queries, Tensor d_keys, Tensor d_values,
                                   Tensor d_out, Attention a) {
    a.scratch = borrow_scratch(pass, attention_backward_scratch_bytes(&a));
    RUN(pass->device, attention_backward, d_queries, d_keys, d_values, d_out, &a);
}
