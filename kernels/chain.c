#include "kernels/chain.h"

void chain_run_links(Backend *backend, const MatmulChain *chain) {
    const BackendOps *ops = backend->ops;
    const void *gathered = NULL;
    for (const ChainLink *link = chain->links; link < chain->links + chain->count; link++) {
        const Matmul *matmul = &link->matmul;
        if (link->source_rows && matmul->in.data != gathered) {
            ops->gather_rows(backend, matmul->in, link->source, link->source_rows);
            gathered = matmul->in.data;
        }
        if (tensor_present(link->w4a4_room))
            ops->w4a4_matmul(backend, matmul, link->input_scales, link->w4a4_room);
        else
            ops->matmul(backend, matmul);
        if (tensor_present(link->bias))
            ops->add_bias(backend, matmul->out, link->bias, link->bias.rows > 1 ? matmul->row_starts : NULL);
        if (link->clamp.limit > 0)
            ops->clamped_swiglu(backend, link->hidden, link->gate, matmul->out, link->clamp);
        else if (tensor_present(link->hidden))
            ops->swiglu(backend, link->hidden, link->gate, matmul->out, link->row_weights);
    }
}
