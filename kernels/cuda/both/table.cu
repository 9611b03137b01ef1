#include "kernels/cuda/both/this_path.cuh"

const Path *THIS_PATH::path() {
    static const Path table = {tile_matmul, tile_sum,       fused_chain,  weight_gradient,    select_keys,
                               attention,   query_gradient, key_gradient, selected_gradients, gqa_backward};
    return &table;
}
