// What every kind of block provides. A block adds f(norm(h)) to the residual stream h; the stack does the
// norm and the sum, so a block is only f. docs/architecture.md says how to add one.
#pragma once

#include "host/model/declare.h"
#include "host/model/pass.h"

struct BlockOps {
    const char *kind;         // as a family file names it
    size_t bytes, tape_bytes; // of Block.own, and of what its forward pass leaves for its backward pass

    // Reads its sizes and declares its tensors. Faults go to the scope's spec.
    void (*declare)(Block *, Scope);
    // Optional. Once the modules are cut down to this rank's share, calls model_add_state for each state.
    void (*add_states)(const Block *, Model *);

    // Optional. Runs once a pass, before `forward`, and not again when the block is recomputed. `is_kept`
    // says that the tape will outlive the blocks after it.
    void (*begin)(Pass *, const Block *, void *tape, bool is_kept);
    // x and out: [rows, hidden]. Writes this rank's term of f(x). In recomputation `out` is absent.
    void (*forward)(const Pass *, const Block *, void *tape, Tensor out, Tensor x);
    // Adds to the adapter's gradient, and writes this rank's term of x's gradient unless `d_x` is absent.
    void (*backward)(const Pass *, const Block *, const void *tape, Tensor d_x, Tensor d_out);

    bool is_row_wise; // no row's result depends on another row, so they may come in any chunks
    // Under sequence parallelism, x and d_x have only this rank's rows, and d_x is already summed over ranks.
    bool takes_own_rows;
};

extern const BlockOps gqa_block, mla_block, delta_net_block, mlp_block, moe_block;

// The kind that a block's table names, or NULL after a fault.
const BlockOps *block_kind(Spec spec);

// The block's state with that index, or NULL when the rows hold whole sequences.
static inline const Tensor *block_state(const Pass *pass, const Block *block, int index) {
    return pass->states ? &pass->states[block->first_state + index] : NULL;
}
