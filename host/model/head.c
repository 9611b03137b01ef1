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

// Each rank projects all of a chunk's targets onto its part of the vocabulary. An all-to-all then gives it
// the whole logits of its own targets, which it scores for all. The last ranks may have few of those, or
// none.
typedef struct {
    int first, own_first; // among the targets
    int share;            // the most targets that a rank has
    Tensor input;
    LinearTape projection;
    Tensor logits; // from here on, of the own targets
    Choices choices;
} Chunk;

static Share place(const Pass *pass) {
    return pass->model->mesh.groups[GROUP_TENSOR].place;
}

// Room for a share's logits, [share, ranks * stride], or with `in_parts` [ranks * share, stride]. Only a
// stand-in reads the padding, as if it came from the other ranks.
static Tensor take_logits(const Pass *pass, const Chunk *chunk, DType type, bool in_parts) {
    int ranks = place(pass).count, vocabulary = pass->model->config.vocabulary;
    int rows = chunk->share * (in_parts ? ranks : 1),
        cols = vocabulary_stride(vocabulary, ranks) * (in_parts ? 1 : ranks);
    Tensor t = workspace_tensor(pass->device, TEMPORARY, type, rows, 1, cols);
    bool is_padded = rows > chunk->input.rows || cols > vocabulary;
    if (is_padded && !pass->model->mesh.groups[GROUP_TENSOR].communicator) pass_zero(pass, t);
    return t;
}

static Tensor corner(Tensor t, int rows, int cols) {
    return tensor_cols(tensor_rows(t, 0, rows), 0, cols);
}

static Tensor join_parts(const Pass *pass, const Chunk *chunk, Tensor parts) {
    int ranks = place(pass).count;
    if (ranks == 1) return parts;
    Tensor whole = take_logits(pass, chunk, parts.type, false);
    parts = exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, parts);
    RUN(pass->device, copy, tensor_split(whole, ranks), parts_as_heads(parts, ranks));
    return whole;
}

static Tensor split_into_parts(const Pass *pass, const Chunk *chunk, Tensor whole) {
    int ranks = place(pass).count;
    if (ranks == 1) return whole;
    Tensor parts = take_logits(pass, chunk, whole.type, true);
    RUN(pass->device, copy, parts_as_heads(parts, ranks), tensor_split(whole, ranks));
    return exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, parts);
}

// The logits of the chunk that starts at target `first`, in temporary memory.
static Chunk chunk_forward(const Pass *pass, const Targets *targets, Tensor hidden, int first) {
    const Model *model = pass->model;
    int count = MIN(pass->device->head_rows, targets->count - first);
    int share = (count - 1) / place(pass).count + 1, before = MIN(place(pass).index * share, count);
    Chunk chunk = {first, first + before, share, pass_tensor(pass, TEMPORARY, count, 1, hidden.cols)};
    Tensor normed = pass_like(pass, TEMPORARY, chunk.input),
           parts = take_logits(pass, &chunk, DTYPE_F32, true);
    RUN(pass->device, gather_rows, chunk.input, hidden, targets->rows + first);
    const Stack *stack = targets->stack ? targets->stack : &model->trunk;
    RUN(pass->device, rms_norm, normed, chunk.input, vector_floats(stack->final_norm), stack->norm_epsilon);
    chunk.projection =
        linear_forward(pass, corner(parts, count, model->head->weight.rows), model->head, normed);
    chunk.logits =
        corner(join_parts(pass, &chunk, parts), MIN(share, count - before), model->config.vocabulary);
    chunk.choices = (Choices){targets->choices.rows + chunk.own_first, targets->choices.allowed};
    return chunk;
}

// A result of each target in a chunk, as rows of 32-bit words.
typedef struct {
    Tensor all, own;
} Results;

static Results open_results(const Pass *pass, const Chunk *chunk, void *first, size_t bytes_each) {
    Tensor all = tensor_matrix(first, DTYPE_F32, chunk->input.rows, (int)(bytes_each / sizeof(float)));
    if (place(pass).count == 1) return (Results){all, all};
    void *own = workspace_take(pass->device, TEMPORARY, chunk->share * bytes_each);
    return (Results){all, tensor_matrix(own, DTYPE_F32, chunk->share, all.cols)};
}

static void gather_results(const Pass *pass, Results results) {
    if (place(pass).count == 1) return;
    Tensor padded = exchange_gather(pass, GROUP_TENSOR, TEMPORARY, results.own);
    RUN(pass->device, copy, results.all, tensor_rows(padded, 0, results.all.rows));
}

static void score_chunk(const Pass *pass, const Targets *targets, const Chunk *chunk, bool sampling) {
    Results scores = open_results(pass, chunk, targets->scores + chunk->first, sizeof(Score));
    if (chunk->logits.rows && sampling)
        RUN(pass->device, sample, scores.own.data, chunk->logits, chunk->choices);
    else if (chunk->logits.rows)
        RUN(pass->device, log_softmax, scores.own.data, chunk->logits, chunk->choices);
    gather_results(pass, scores);
    if (!targets->products) return;
    Results products = open_results(pass, chunk, targets->products + chunk->first, sizeof(GradientProducts));
    if (chunk->logits.rows)
        RUN(pass->device, gradient_products, products.own.data, scores.own.data, chunk->logits,
            chunk->choices);
    gather_results(pass, products);
}

static void predict(const Pass *pass, const Targets *targets, Tensor hidden, bool sampling) {
    Mark mark = pass->device->top;
    for (int first = 0; first < targets->count; first += pass->device->head_rows) {
        Chunk chunk = chunk_forward(pass, targets, hidden, first);
        score_chunk(pass, targets, &chunk, sampling);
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
        score_chunk(pass, targets, &chunk, false);
        Tensor d_logits = take_logits(pass, &chunk, hidden.type, false),
               d_input = tensor_rows(d_rows, first, chunk.input.rows);
        if (chunk.logits.rows)
            RUN(pass->device, log_softmax_backward, corner(d_logits, chunk.logits.rows, chunk.logits.cols),
                gradients + chunk.own_first, targets->scores + chunk.own_first, chunk.logits, chunk.choices);
        Tensor d_parts = split_into_parts(pass, &chunk, d_logits);
        linear_backward(pass, &chunk.projection, d_input, OVERWRITE,
                        corner(d_parts, d_input.rows, model->head->weight.rows));
        exchange_sum(pass, GROUP_TENSOR, d_input);
        RUN(pass->device, rms_norm_backward, d_input, d_input, chunk.input,
            vector_floats(model->trunk.final_norm), model->trunk.norm_epsilon, false);
        workspace_return(pass->device, TEMPORARY, mark);
    }
}
