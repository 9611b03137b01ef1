#include "host/model/stack.h"

#include "host/model/exchange.h"

static bool is_attention(int block) {
    return block % 2 == 0;
}

static const float *block_gain(const Pass *pass, int block) {
    const Layer *layer = &pass->model->layers[block / 2];
    return vector_floats(is_attention(block) ? layer->attention_norm : layer->mlp_norm);
}

// Writes this rank's term of f(norm(input)) to a temporary tensor.
static Tensor block_forward(const Pass *pass, BlockTape *tape, int block) {
    const ModelConfig *c = &pass->model->config;
    const Layer *layer = &pass->model->layers[block / 2];
    const LayerCache *cache = pass->caches ? &pass->caches[block / 2] : NULL;
    Tensor x = pass_like(pass, pass_taped(pass), tape->input), out = pass_like(pass, TEMPORARY, x);
    RUN(pass->device, rms_norm, x, tape->input, block_gain(pass, block), c->norm_epsilon);
    if (!is_attention(block)) {
        Mark mark = pass->device->top;
        mlp_forward(pass, &tape->mlp, out, &layer->mlp, x);
        workspace_return(pass->device, TEMPORARY, mark);
        if (layer->moe.router) moe_forward(pass, &tape->moe, out, &layer->moe, block / 2, x);
    } else if (c->attention == ATTENTION_MLA) {
        mla_forward(pass, &tape->mla, out, &layer->mla, cache, x);
    } else {
        gqa_forward(pass, &tape->gqa, out, &layer->gqa, cache, x);
    }
    return out;
}

// Adds the block's share to `d_hidden`, if anything below needs it.
static void block_backward(const Pass *pass, const BlockTape *tape, int block, Tensor d_hidden,
                           bool passes_down) {
    const ModelConfig *c = &pass->model->config;
    const Layer *layer = &pass->model->layers[block / 2];
    Tensor d_x = passes_down ? pass_like(pass, TEMPORARY, d_hidden) : (Tensor){0};
    if (!is_attention(block)) {
        mlp_backward(pass, &tape->mlp, d_x, d_hidden);
        if (layer->moe.router) moe_backward(pass, &tape->moe, d_x, d_hidden);
    } else if (c->attention == ATTENTION_MLA) {
        mla_backward(pass, &tape->mla, d_x, &layer->mla, d_hidden);
    } else {
        gqa_backward(pass, &tape->gqa, d_x, &layer->gqa, d_hidden);
    }
    if (!passes_down) return;
    exchange_sum(pass, GROUP_TENSOR, d_x);
    RUN(pass->device, rms_norm_backward, d_hidden, d_x, tape->input, block_gain(pass, block), c->norm_epsilon,
        true);
}

// Room for an indexer's choice, unless no row has enough keys to need one.
static Selection take_selection(const Pass *pass) {
    int top_k = pass->model->config.indexer.top_k;
    if (pass->layout.max_keys <= top_k) return (Selection){0};
    return (Selection){workspace_take(pass->device, KEPT, sizeof(int32_t) * pass->rows * top_k), top_k};
}

static Tensor embed(Pass *pass) {
    const Model *model = pass->model;
    Weight table = model->embedding->weight;
    pass->angles = workspace_tensor(pass->device, KEPT, DTYPE_F32, pass->rows, 1, model->config.rope_cols);
    RUN(pass->device, rope_angles, pass->angles, pass->layout.positions, model->rope_frequencies,
        model->config.rope_magnitude);
    Tensor hidden = pass_tensor(pass, KEPT, pass->rows, 1, table.cols);
    if (model->mesh.sizes.tp > 1) pass_zero(pass, hidden);
    RUN(pass->device, gather_rows, hidden, tensor_matrix(table.data, table.type, table.rows, table.cols),
        pass->tokens);
    exchange_sum(pass, GROUP_TENSOR, hidden);
    return hidden;
}

Tensor decoder_forward(Pass *pass, DecoderTape *tape) {
    const ModelConfig *c = &pass->model->config;
    Tensor hidden = embed(pass);
    Selection selection = {0};
    for (int block = 0; block < 2 * c->layers; block++) {
        bool trained = tape && block >= tape->first_trained;
        BlockTape untrained, *own = trained ? &tape->blocks[block] : &untrained;
        own->input = hidden;
        if (is_attention(block) && c->attention == ATTENTION_MLA) {
            if (c->indexer.runs_in[block / 2] && (trained || block == 0)) selection = take_selection(pass);
            own->mla = (MlaTape){.selection = selection};
        }
        if (trained) hidden = pass_like(pass, KEPT, hidden);
        pass->taping = trained && block >= tape->first_taped;
        Mark mark = pass->device->top;
        Tensor change = block_forward(pass, own, block);
        exchange_sum(pass, GROUP_TENSOR, change);
        RUN(pass->device, add, hidden, own->input, change);
        workspace_return(pass->device, TEMPORARY, mark);
    }
    pass->taping = false;
    return hidden;
}

void decoder_backward(Pass *pass, DecoderTape *tape, Tensor d_hidden) {
    pass->taping = true;
    for (int block = 2 * pass->model->config.layers - 1; block >= tape->first_trained; block--) {
        Mark mark = pass->device->top;
        if (block < tape->first_taped) block_forward(pass, &tape->blocks[block], block);
        workspace_return(pass->device, TEMPORARY, mark);
        block_backward(pass, &tape->blocks[block], block, d_hidden, block > tape->first_trained);
        workspace_return(pass->device, TEMPORARY, mark);
        workspace_return(pass->device, KEPT, mark);
    }
}
