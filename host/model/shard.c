#include "host/model/shard.h"

#include "host/blocks/block.h"
#include "kernels/numbers.h"

int vocabulary_stride(int vocabulary, int tp) {
    return tp == 1 ? vocabulary : (int)round_up((vocabulary + tp - 1) / tp, 8);
}

static bool divides(const char *name, int parts, const char *field, int total, int unit, Error *error) {
    if (parts == 1 || total % (parts * unit) == 0) return true;
    if (unit == 1) return FAIL(error, "%s=%d doesn't divide %s, %d", name, parts, field, total);
    return FAIL(error, "%s=%d doesn't divide %s, %d, into multiples of %d", name, parts, field, total, unit);
}

static int key_copies(const Module *module, int tp) {
    return module->split == SPLIT_KEY_HEADS && module->heads < tp ? tp / module->heads : 0;
}

Parallel shard_complete(const Model *model, Parallel sizes) {
    sizes.key_copies = 0;
    for (size_t i = 0; i < model->modules.count; i++)
        sizes.key_copies = MAX(sizes.key_copies, key_copies(model->modules.items[i], sizes.tp));
    return sizes;
}

static bool heads_divide(const Module *module, Parallel sizes, Error *error) {
    const char *field = module->heads_field ? module->heads_field : "num_attention_heads";
    if (module->split != SPLIT_KEY_HEADS) return divides("tp", sizes.tp, field, module->heads, 1, error);
    if (!sizes.key_copies) return divides("tp", sizes.tp, "num_key_value_heads", module->heads, 1, error);
    return module->heads * sizes.key_copies == sizes.tp ||
           FAIL(error,
                "tp=%d must divide num_key_value_heads, %d, or be the same multiple of it in every layer",
                sizes.tp, module->heads);
}

bool shard_check(const Model *model, Parallel sizes, Error *error) {
    const ModelConfig *c = &model->config;
    int tp = sizes.tp;
    if (!parallel_check(sizes, error)) return false;
    if (!c->moe.experts && sizes.ep * sizes.etp > 1)
        return FAIL(error, "ep and etp must be 1: this model has no experts");
    sizes = shard_complete(model, sizes);
    for (size_t i = 0; i < model->modules.count; i++)
        if (!heads_divide(model->modules.items[i], sizes, error)) return false;
    if (!divides("ep", sizes.ep, "the number of experts", c->moe.experts, 1, error)) return false;
    if ((tp - 1) * vocabulary_stride(c->vocabulary, tp) >= c->vocabulary)
        return FAIL(error, "tp=%d is too many parts for a vocabulary of %d", tp, c->vocabulary);
    // A cut must not fall inside a block of NVFP4 inputs, whether or not this module has them.
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        bool is_expert = module->role == ROLE_EXPERT;
        Name name = module_name(module, 0, "the inputs of ", "");
        if (module->split == SPLIT_COLS && !divides(is_expert ? "etp" : "tp", is_expert ? sizes.etp : tp,
                                                    name.text, module->cols, NVFP4_BLOCK, error))
            return false;
    }
    return true;
}

Slice module_slice(const Module *module, const Mesh *mesh) {
    Slice slice = {0, module->matrices, 0, module->rows, 0, module->cols};
    Share share = mesh->groups[GROUP_TENSOR].place;
    if (module->role == ROLE_EXPERT) {
        slice.first_matrix = share_start(mesh->experts, module->matrices);
        slice.matrices = share_size(mesh->experts, module->matrices);
        share = mesh->expert_slice;
    }
    int copies = key_copies(module, share.count);
    if (copies) share = (Share){share.index / copies, module->heads};
    if (module->split == SPLIT_VOCABULARY) {
        int stride = vocabulary_stride(module->rows, share.count);
        slice.first_row = share.index * stride;
        slice.rows = MIN(stride, module->rows - slice.first_row);
    } else if (module->split == SPLIT_ROWS || module->split == SPLIT_KEY_HEADS) {
        slice.first_row = share_start(share, module->rows);
        slice.rows = share_size(share, module->rows);
    } else if (module->split == SPLIT_COLS) {
        slice.first_col = share_start(share, module->cols);
        slice.cols = share_size(share, module->cols);
    }
    return slice;
}

// Roughly a rank's bytes: its weights, and a rank-64 adapter's training state, which cutting experts repeats.
static double rank_bytes(const Model *model, Parallel sizes) {
    Mesh mesh = mesh_place(sizes, 0);
    double bytes = 0;
    for (size_t i = 0; i < model->modules.count; i++) {
        Slice s = module_slice(model->modules.items[i], &mesh);
        bytes += s.matrices * ((double)s.rows * s.cols + 64.0 * 18 * (s.rows + s.cols));
    }
    return bytes;
}

Parallel shard_choose(const Model *model, int ranks) {
    Parallel best = {ranks, 1, 1, 1};
    Error ignored;
    for (int tp = 1; tp <= MIN(ranks, NODE_GPUS); tp++) { // tensor parallelism is too slow between nodes
        for (int ep = 1; ep <= ranks; ep++) {
            for (int etp = 1; ep * etp <= ranks; etp++) {
                Parallel sizes = {ranks, tp, ep, etp};
                if (shard_check(model, sizes, &ignored) && rank_bytes(model, sizes) < rank_bytes(model, best))
                    best = sizes;
            }
        }
    }
    return best;
}

static void shard_linear(Linear *linear, Share tensor) {
    const Module *module = linear->module;
    Slice held = module->held;
    Weight *w = &linear->weight;
    bool by_head = module->part_count > 1;
    w->count = by_head ? w->count / tensor.count : held.matrices;
    w->rows = by_head ? w->rows : held.rows;
    w->cols = held.cols;
    if (held.first_col > 0) linear->bias = NULL; // the ranks' outputs are added up
}

static void shard_vector(Vector *vector) {
    Slice held = vector->cut_as->held;
    int rows_each = vector->cut_as->rows / vector->size, cols = held.rows / rows_each;
    vector->first = held.first_row / rows_each;
    vector->values = tensor_matrix(NULL, DTYPE_F32, held.matrices, cols);
}

static void add_states(Model *model, const Stack *stack) {
    for (int i = 0; i < stack->count; i++) {
        Block *block = &stack->blocks[i];
        block->first_state = (int)model->states.count;
        if (block->ops->add_states) block->ops->add_states(block, model);
    }
}

void model_shard(Model *model, Mesh mesh) {
    model->mesh = mesh;
    for (size_t i = 0; i < model->modules.count; i++) {
        Module *module = model->modules.items[i];
        module->held = module_slice(module, &mesh);
        for (int part = 0; part < module->part_count; part++)
            shard_linear(&module->parts[part], mesh.groups[GROUP_TENSOR].place);
    }
    for (size_t i = 0; i < model->vectors.count; i++)
        if (model->vectors.items[i]->cut_as) shard_vector(model->vectors.items[i]);
    add_states(model, &model->trunk);
    add_states(model, &model->mtp.stack);
}
