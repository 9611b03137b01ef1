#include "host/model/head.h"

#include <string.h>

#include "host/model/exchange.h"
#include "host/model/linear.h"
#include "host/model/shard.h"

static size_t set_words(int vocabulary) {
    return ((size_t)vocabulary + 31) / 32;
}

int allowed_sets_add(AllowedSets *sets, int vocabulary, const int32_t *ids, int count) {
    size_t words = set_words(vocabulary), start = sets->words.count;
    for (size_t i = 0; i < words; i++) ARRAY_PUSH(sets->words, 0);
    uint32_t *set = sets->words.items + start;
    for (int i = 0; i < count; i++) set[ids[i] / 32] |= 1u << ids[i] % 32;
    if (start && memcmp(set - words, set, words * sizeof *set) == 0)
        sets->words.count = start;
    else
        sets->count++;
    return sets->count - 1;
}

bool allowed_sets_hold(const AllowedSets *sets, int vocabulary, int set, int32_t id) {
    return sets->words.items[set * set_words(vocabulary) + id / 32] >> id % 32 & 1;
}

Targets targets_upload(Device *device, int count, const int32_t *rows, const Choice *choices,
                       const AllowedSets *allowed) {
    Targets targets = {.count = count};
    targets.rows = workspace_upload(device, KEPT, rows, count * sizeof *rows);
    targets.choices.rows = workspace_upload(device, KEPT, choices, count * sizeof *choices);
    targets.choices.allowed = UPLOAD_ARRAY(device, allowed->words);
    targets.scores = workspace_take(device, KEPT, count * sizeof(Score));
    return targets;
}

typedef struct {
    Tensor input, logits;
    LinearTape projection;
    Choices choices;
    Score *scores;
    GradientProducts *products;
} Chunk;

// Each rank projects onto its part of the vocabulary, and then they all get every logit.
static LinearTape project(const Pass *pass, Tensor logits, Tensor normed) {
    const Linear *head = pass->model->head;
    int tp = pass->model->mesh.sizes.tp, stride = vocabulary_stride(logits.cols, tp);
    if (tp == 1) return linear_forward(pass, logits, head, normed);
    Mark mark = pass->device->top;
    Tensor own = workspace_tensor(pass->device, TEMPORARY, DTYPE_F32, logits.rows, 1, stride);
    LinearTape tape = linear_forward(pass, tensor_cols(own, 0, head->weight.rows), head, normed);
    Tensor parts = exchange_gather(pass, GROUP_TENSOR, TEMPORARY, own);
    int whole = logits.cols / stride, rest = logits.cols - whole * stride; // the last part may be short
    Tensor wholes = parts_as_heads(tensor_rows(parts, 0, whole * logits.rows), whole);
    RUN(pass->device, copy, tensor_split(tensor_cols(logits, 0, whole * stride), whole), wholes);
    if (rest)
        RUN(pass->device, copy, tensor_cols(logits, whole * stride, rest),
            tensor_cols(tensor_rows(parts, whole * logits.rows, logits.rows), 0, rest));
    workspace_return(pass->device, TEMPORARY, mark);
    return tape;
}

// The logits of the chunk that starts at target `first`, in temporary memory.
static Chunk chunk_forward(const Pass *pass, const Targets *targets, Tensor hidden, int first) {
    const Model *model = pass->model;
    int count = MIN(pass->device->head_rows, targets->count - first);
    Chunk chunk = {.choices = {targets->choices.rows + first, targets->choices.allowed},
                   .scores = targets->scores + first,
                   .products = targets->products ? targets->products + first : NULL};
    chunk.input = pass_tensor(pass, TEMPORARY, count, 1, hidden.cols);
    chunk.logits = workspace_tensor(pass->device, TEMPORARY, DTYPE_F32, count, 1, model->config.vocabulary);
    Tensor normed = pass_like(pass, TEMPORARY, chunk.input);
    RUN(pass->device, gather_rows, chunk.input, hidden, targets->rows + first);
    const Stack *stack = targets->stack ? targets->stack : &model->trunk;
    RUN(pass->device, rms_norm, normed, chunk.input, vector_floats(stack->final_norm), stack->norm_epsilon);
    chunk.projection = project(pass, chunk.logits, normed);
    return chunk;
}

static void score_chunk(const Pass *pass, const Chunk *chunk) {
    RUN(pass->device, log_softmax, chunk->scores, chunk->logits, chunk->choices);
    if (chunk->products)
        RUN(pass->device, gradient_products, chunk->products, chunk->scores, chunk->logits, chunk->choices);
}

static void predict(const Pass *pass, const Targets *targets, Tensor hidden, bool sampling) {
    Mark mark = pass->device->top;
    for (int first = 0; first < targets->count; first += pass->device->head_rows) {
        Chunk chunk = chunk_forward(pass, targets, hidden, first);
        if (sampling)
            RUN(pass->device, sample, chunk.scores, chunk.logits, chunk.choices);
        else
            score_chunk(pass, &chunk);
        workspace_return(pass->device, TEMPORARY, mark);
    }
}

void head_score(const Pass *pass, const Targets *targets, Tensor hidden) {
    predict(pass, targets, hidden, false);
}

void head_sample(const Pass *pass, const Targets *targets, Tensor hidden) {
    predict(pass, targets, hidden, true);
}

void head_backward(const Pass *pass, const Targets *targets, Tensor d_rows, Tensor hidden,
                   const ScoreGradient *gradients) {
    const Model *model = pass->model;
    Mark mark = pass->device->top;
    for (int first = 0; first < targets->count; first += pass->device->head_rows) {
        Chunk chunk = chunk_forward(pass, targets, hidden, first);
        Tensor d_logits = pass_like(pass, TEMPORARY, chunk.logits),
               d_input = tensor_rows(d_rows, first, chunk.input.rows);
        score_chunk(pass, &chunk);
        RUN(pass->device, log_softmax_backward, d_logits, gradients + first, chunk.scores, chunk.logits,
            chunk.choices);
        Slice held = model->head->module->held;
        linear_backward(pass, &chunk.projection, d_input, OVERWRITE,
                        tensor_cols(d_logits, held.first_row, held.rows));
        exchange_sum(pass, GROUP_TENSOR, d_input);
        RUN(pass->device, rms_norm_backward, d_input, d_input, chunk.input,
            vector_floats(model->trunk.final_norm), model->trunk.norm_epsilon, false);
        workspace_return(pass->device, TEMPORARY, mark);
    }
}
