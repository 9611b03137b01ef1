// Gated DeltaNet, the linear attention of Qwen3.5; kernels/delta_net.h has its arithmetic. A sequence's state
// is a matrix for each value head, the last rows that the convolution read, and its unfinished chunk.
//
// The ranks divide the heads. Each holds in_proj_qkv whole, since its share would be three separate slices,
// and likewise in_proj_a and in_proj_b, whose shares would be narrower than a GPU's matmuls.
#include "host/blocks/block.h"
#include "host/model/linear.h"

typedef struct {
    int key_heads, key_cols, value_cols, taps;
    const Linear *qkv, *z, *b, *a, *output;
    const Vector *filters, *a_log, *dt_bias, *norm;
} Delta;

// Declaration

static void declare(Block *block, Scope scope) {
    enum { MAX_COLS = 512 };
    Delta *delta = block->own;
    Spec spec = scope.spec;
    int hidden = scope.model->config.hidden,
        heads = declare_width(scope, "linear_num_value_heads", 1, MAX_HEADS);
    delta->key_heads = spec_integer(spec, "linear_num_key_heads", REQUIRED, 1, MAX_HEADS);
    delta->key_cols = declare_width(scope, "linear_key_head_dim", 1, MAX_COLS);
    delta->value_cols = declare_width(scope, "linear_value_head_dim", 1, MAX_COLS);
    delta->taps = spec_integer(spec, "linear_conv_kernel_dim", REQUIRED, 2, MAX_TAPS);
    if (heads % delta->key_heads)
        REFUSE(spec, "linear_num_value_heads (%d) must be a multiple of linear_num_key_heads (%d)", heads,
               delta->key_heads);
    if (scope.block < 0) REFUSE(spec, "mtp's blocks can't be recurrent");
    int values = heads * delta->value_cols, channels = 2 * delta->key_heads * delta->key_cols + values;

    scope.role = ROLE_ATTENTION;
    scope.heads_field = "linear_num_key_heads";
    delta->qkv = declare_linear(scope, "in_proj_qkv", channels, hidden, SPLIT_NONE, 0);
    delta->z = declare_linear(scope, "in_proj_z", values, hidden, SPLIT_ROWS, delta->key_heads);
    declare_fused(scope, 2);
    delta->b = declare_linear(scope, "in_proj_b", heads, hidden, SPLIT_NONE, 0);
    delta->a = declare_linear(scope, "in_proj_a", heads, hidden, SPLIT_NONE, 0);
    declare_fused(scope, 2);
    delta->output = declare_output(scope, "out_proj", values);
    delta->filters = declare_filters(scope, "conv1d", channels, delta->taps);
    delta->a_log = declare_vector(scope, "A_log", heads);
    delta->dt_bias = declare_vector(scope, "dt_bias", heads);
    delta->norm = declare_norm(scope, "out_norm", delta->value_cols);
}

static int own_channels(const Delta *delta, const Model *model) {
    return delta->qkv->weight.rows / model->mesh.sizes.tp;
}

static int own_heads(const Delta *delta) {
    return delta->z->weight.rows / delta->value_cols;
}

static int state_cols(const Delta *delta) {
    return own_heads(delta) * (int)delta_state_floats(delta->key_cols, delta->value_cols);
}

enum { MATRICES, TAILS, PENDING, PENDING_GATES }; // the parts of a state

static void add_states(const Block *block, Model *model) {
    const Delta *delta = block->own;
    int channels = own_channels(delta, model), queries = (channels - delta->z->weight.rows) / 2;
    model_add_state(model, (StateSpec){STATE_PER_SEQUENCE, state_cols(delta), .is_fp32 = true});
    model_add_state(model, (StateSpec){STATE_PER_SEQUENCE, (delta->taps - 1) * channels});
    model_add_state(model, (StateSpec){STATE_PER_SEQUENCE, DELTA_CHUNK * (channels - queries)});
    model_add_state(model,
                    (StateSpec){STATE_PER_SEQUENCE, DELTA_CHUNK * 2 * own_heads(delta), .is_fp32 = true});
}

// Passes

typedef struct {
    LinearTape qkv, z, b, a, output;
    DeltaNet net;
} DeltaTape;

static float *take_states(const Pass *pass, const Delta *delta, int count) {
    return workspace_take(pass->device, TEMPORARY, sizeof(float) * count * state_cols(delta));
}

static DeltaPairs *take_pairs(const Pass *pass, const Delta *delta) {
    return workspace_take(pass->device, TEMPORARY,
                          sizeof(DeltaPairs) * pass->scan.chunk_count * own_heads(delta));
}

static Tensor project(const Pass *pass, MatmulChain *chain, LinearTape *tape, const Linear *linear,
                      Tensor x) {
    Tensor out = pass_tensor(pass, pass_taped(pass), x.rows, 1, linear->weight.rows);
    *tape = linear_apply(pass, chain, out, linear, x);
    return out;
}

static void forward(const Pass *pass, const Block *block, void *own_tape, Tensor out, Tensor x) {
    const Delta *delta = block->own;
    DeltaTape *tape = own_tape;
    Lifetime taped = pass_taped(pass);
    Share share = pass->model->mesh.groups[GROUP_TENSOR].place;
    int heads = own_heads(delta);
    DeltaNet *net = &tape->net;
    *net = (DeltaNet){
        .key_heads = delta->key_heads / share.count,
        .key_cols = delta->key_cols,
        .part = share.index,
        .parts = share.count,
        .filters = vector_floats(delta->filters),
        .taps = delta->taps,
        .a_log = vector_floats(delta->a_log),
        .dt_bias = vector_floats(delta->dt_bias),
        .gain = vector_floats(delta->norm),
        .epsilon = pass->model->config.norm_epsilon,
        .scan = pass->scan,
    };
    MatmulChain chain = {0};
    net->qkv = project(pass, &chain, &tape->qkv, delta->qkv, x);
    net->z = tensor_split(project(pass, &chain, &tape->z, delta->z, x), heads);
    net->b = project(pass, &chain, &tape->b, delta->b, x);
    net->a = project(pass, &chain, &tape->a, delta->a, x);
    linear_run(pass, &chain);

    net->out = pass_like(pass, pass_input_of(pass, delta->output), net->z);
    net->mixed = pass_tensor(pass, taped, x.rows, 1, own_channels(delta, pass->model));
    net->gates = workspace_take(pass->device, taped, sizeof(DeltaGates) * x.rows * heads);
    net->read = pass_like(pass, taped, net->z);
    if (pass->taping) net->errors = pass_like(pass, KEPT, net->z);
    net->pairs = take_pairs(pass, delta);
    if (pass->states) {
        net->states = block_state(pass, block, MATRICES)->data;
        net->tails = tensor_split(*block_state(pass, block, TAILS), delta->taps - 1);
        net->pending = tensor_split(*block_state(pass, block, PENDING), DELTA_CHUNK);
        net->pending_gates = block_state(pass, block, PENDING_GATES)->data;
    } else {
        net->states = take_states(pass, delta, pass->scan.branch_points);
    }
    RUN(pass->device, delta_net, net);
    tape->output = linear_forward(pass, out, delta->output, tensor_join(net->out));
}

// Memory for the gradient of a projection that every rank holds whole, zeroed for the other ranks' heads.
// With tp=1 it reuses the projection's, which the operation has finished reading by then.
static Tensor take_gradient(const Pass *pass, Tensor projected) {
    if (pass->model->mesh.sizes.tp == 1) return projected;
    Tensor gradient = pass_like(pass, TEMPORARY, projected);
    pass_zero(pass, gradient);
    return gradient;
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const DeltaTape *tape = own_tape;
    DeltaNet net = tape->net;
    int rows = net.out.rows, heads = net.out.heads;
    DeltaNetGradients g = {.d_z = net.z, .d_out = pass_like(pass, TEMPORARY, net.out)};
    linear_backward(pass, &tape->output, tensor_join(g.d_out), OVERWRITE, d_out);

    g.d_qkv = take_gradient(pass, net.qkv);
    g.d_a = take_gradient(pass, net.a);
    g.d_b = take_gradient(pass, net.b);
    g.d_queries = g.d_written_keys = pass_tensor(pass, TEMPORARY, rows, heads, net.key_cols);
    if (net.key_cols <= net.out.cols)
        g.d_queries.data = net.read.data; // the operation has finished reading it by then
    else
        g.d_queries = pass_like(pass, TEMPORARY, g.d_queries);
    g.d_read_keys = pass_like(pass, TEMPORARY, g.d_written_keys);
    g.decay_terms = workspace_take(pass->device, TEMPORARY, delta_decay_bytes(&net));
    net.states = take_states(pass, block->own, 2 * pass->scan.branch_points);
    net.pairs = take_pairs(pass, block->own);
    RUN(pass->device, delta_net_backward, &g, &net);

    linear_backward(pass, &tape->a, d_x, OVERWRITE, g.d_a);
    linear_backward(pass, &tape->b, d_x, ADD, g.d_b);
    linear_backward(pass, &tape->z, d_x, ADD, tensor_join(g.d_z));
    linear_backward(pass, &tape->qkv, d_x, ADD, g.d_qkv);
}

const BlockOps delta_net_block = {"delta_net", sizeof(Delta),      sizeof(DeltaTape),   declare,
                                  add_states,  .forward = forward, .backward = backward};
