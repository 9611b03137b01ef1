// The table of operations that the model is written over. kernels/cpu and kernels/cuda each fill it in.
//
// - Operations run in order and may return before they finish. One that fails records why, and the next
//   `wait` reports it.
// - Structs are passed in host memory. The arrays they point to are device memory, unless marked "host".
// - Outputs come first. A tensor has the back end's activation type unless a comment says otherwise, and
//   at least one row. Arithmetic is fp32.
// - Widths, column offsets and strides are multiples of `width_multiple`. The exception is the width of
//   logits, router logits and index weights, which is free.
// - Every result repeats from run to run, and a forward result for one row doesn't depend on the other rows.
//   The exception is a plain bf16 matmul on a back end that isn't `exact`.
#pragma once

#include "kernels/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Which matrix of a weight stack each row of a matmul is multiplied by.
//   With `row_starts`, rows [row_starts[g], row_starts[g + 1]) take matrix g. A group may be empty.
//   Without, head h takes matrix h, or the only matrix of a stack of one.
typedef const int32_t *RowStarts;

// out = scale * in W^T + low L^T, or with `transposed`, scale * in W + low L.
// `low_weight` may be a stack of one whatever `weight` is. The second term is a LoRA's outer factor, and is
// absent when `low` is.
typedef struct {
    Tensor out; // may be F32 for a plain matmul with one head and no second term
    Tensor in;
    Weight weight; // BF16, NVFP4 or the activation type
    Tensor low;
    Weight low_weight; // BF16
    RowStarts row_starts;
    float scale;
    bool transposed;
    bool accumulate;  // add to what `out` holds
    bool is_gradient; // then a row may depend on its batch, even if the back end is exact
} Matmul;

// gpt-oss's SwiGLU: g * sigmoid(alpha * g) * (u + 1), with the gate g cut off above `limit` and u at +-limit.
typedef struct {
    float limit, alpha; // a limit of 0 stands for the plain SwiGLU
} Clamp;

// A matmul with the steps around it, each of which is optional.
typedef struct {
    Matmul matmul;
    // If set, the input is gather_rows(source, source_rows), and `matmul.in` is scratch space for it.
    Tensor source;
    const int32_t *source_rows;
    // If this scratch space is present, the link is a w4a4_matmul.
    Tensor w4a4_room;
    const float *input_scales;
    Tensor bias; // one row, which is added to each of `matmul.out`, or one for each group
    // hidden = swiglu(gate, matmul.out, row_weights), or clamped_swiglu(gate, matmul.out, clamp)
    Tensor hidden, gate;
    const float *row_weights;
    Clamp clamp;
} ChainLink;

enum { MAX_CHAIN_LINKS = 12 };

// Matmuls that run in order, or with few rows as one fused kernel that gives the same bits. So a link may
// overwrite what another reads only if it depends on that link's result. Grouped links share one grouping.
// Where the last two are gradients and the last adds to the other's output, their sum may be rounded once.
typedef struct {
    ChainLink links[MAX_CHAIN_LINKS];
    int count;
    int usual_rows; // the rows that the groups usually have in all, if fewer than the buffers hold; or 0
} MatmulChain;

// A sum that is yet to be taken, as sum_rows would take it without `starts`.
typedef struct {
    Tensor in;
    const int32_t *rows;
    const float *weights; // only with `rows`
} Terms;

// out = rope(norm(in)), over the columns of each head. Both steps are optional, and `out` may be `in`.
typedef struct {
    Tensor out, in;
    const int32_t *out_rows;  // or NULL: row r goes to row out_rows[r], or nowhere if that is negative
    const float *gain, *bias; // an RMS norm; with a bias, a layer norm
    float epsilon;
    // RoPE covers as many columns as `angles` has, from `first_rotated` on. Among them pair i is (2i, 2i + 1)
    // if `interleaved`, or else (i, i + pairs). `inverse` is the transpose, for the backward pass.
    Tensor angles;
    int first_rotated;
    bool interleaved, inverse;
} NormRope;

enum { MAX_NORM_ROPES = 4 };

// Rows in NVFP4, as Blackwell's tensor cores read them.
typedef struct {
    uint8_t *codes;       // [rows, cols / 2]
    uint8_t *scales;      // at swizzled_scale_offset
    float *tensor_scales; // [rows]
} PackedRows;

// Consecutive rows that hold consecutive positions of one sequence.
typedef struct {
    int32_t first_row, rows, first_position;
    int32_t first_page; // where the sequence's pages start in Layout.pages
    // Sampling: the number of leading positions whose pages are also the previous segment's, so that they can
    // be read once for both. 0 is always correct.
    int32_t shared_keys;
    // Sampling: the number of leading positions whose keys were stored before this pass's `feed_tokens`, so
    // that they can be read while earlier kernels still run. 0 is always correct.
    int32_t settled_keys;
} Segment;

// Where each row of a packed batch finds the keys of its sequence, from position 0 to its own.
// Sampling reads pages of a cache. Training reads the batch's own rows, as pages of one row, so that
// sequences can share the rows of a common prefix. The arrays come from `upload`, not from an operation: a
// kernel reads them while those before it still run.
typedef struct {
    int segment_count;
    int max_rows, max_keys; // of the longest segment and the longest sequence
    int page_shift;         // log2 of the rows in a page
    const Segment *segments;
    const int32_t *segment_of_row, *positions; // [rows]
    const int32_t *pages;
    // Training only, [rows]: key row k is an earlier position of query row q iff k <= q < viewers_end[k].
    const int32_t *viewers_end;
    // The queries may be a part of the batch. Row r of the queries, and of all that has a row for each query,
    // is the batch's row first_query + r. The arrays above, and the keys, are always the whole batch's.
    int first_query;
} Layout;

HOST_DEVICE int layout_key_row(const Layout *layout, int first_page, int position) {
    int page = layout->pages[first_page + (position >> layout->page_shift)];
    return page << layout->page_shift | (position & ((1 << layout->page_shift) - 1));
}

// The key positions that each row attends to, ascending: [rows, count], of which a row at position p uses
// the first min(p + 1, count). A count of 0 means every key.
typedef struct {
    int32_t *positions;
    int count;
} Selection;

// Memory that an operation may overwrite. kernels/attention.h says how much each should get.
typedef struct {
    void *memory; // 256-byte aligned
    size_t bytes;
} Scratch;

// Causal attention. Head h reads key head h / (heads / key_heads).
// In absorbed MLA there is one key head, and `values` is a view of the first columns of `keys`.
typedef struct {
    Tensor out;     // [rows, heads, value_cols]
    float *log_sum; // [rows, heads]: log-sum-exp of the scaled scores, written for the backward pass
    Tensor queries; // [rows, heads, key_cols]
    Tensor keys;    // [key_rows, key_heads, key_cols]
    Tensor values;  // [key_rows, key_heads, value_cols]
    Layout layout;
    Selection selection;
    float scale;
    // If not 0, a row sees only so many of the last positions, its own included. Nothing is read of earlier
    // ones, not even their pages' numbers. There is then no selection, and values aren't a view of keys.
    int window;
    const float *sinks; // [heads], or NULL: the score of one more key for each head, whose value is zero
    Scratch scratch;
} Attention;

// A router scores experts by the sigmoid or the softmax of their logits, and picks the `top_k` best by
// score + bias, ties going to the lower index. With several groups, it picks within the `top_groups` whose
// two best sum highest. A pick weighs scale * score, over the sum of the picked scores + 1e-20 if
// `normalize`.
typedef struct {
    int experts, top_k, groups, top_groups;
    bool normalize;
    float scale;
    const float *bias; // [experts], or NULL
    bool softmax;
    int first_held, held; // the experts on this device
    // NULL, or [tokens, top_k] distinct experts to pick. A token whose first is negative picks for itself.
    const int32_t *forced;
} Router;

// A router's picks. Those of held experts are the first rows of the expert matmuls, ordered by expert and
// then by token. Another pick has row -1, and an unused row has token -1 and weight -1.
typedef struct {
    int32_t *experts;      // [tokens, top_k], best first
    int32_t *row_of_pick;  // [tokens, top_k]
    int32_t *token_of_row; // [tokens * top_k]
    float *row_weights;    // [tokens * top_k]
    int32_t *row_starts;   // [experts + 1], of which the first held + 1 count
    int32_t *held_rows;    // [2]: the held experts' rows as one group
} Routing;

// One row of logits as a distribution, softmax(logits / temperature) over the allowed ids.
typedef struct {
    int32_t token;       // log_softmax: the id to score
    int32_t allowed_set; // a row of Choices.allowed, or -1 for every id
    float temperature;   // above 0
    // sample: keep the `top_k` likeliest ids (0 for all), then the fewest of those that hold `top_p` of
    // their mass; ids that tie with a kept one stay. Then take the first id, in id order, at which the
    // running mass exceeds `uniform` of the kept mass.
    int32_t top_k;
    float top_p, uniform;
} Choice;

typedef struct {
    const Choice *rows;
    const uint32_t *allowed; // [sets, (vocabulary + 31) / 32]: id i is bit i % 32 of word i / 32
} Choices;

typedef struct {
    int32_t token;
    float logp, entropy; // before any top-k or top-p cut
    float log_sum;       // log-sum-exp of logits / temperature
} Score;

typedef struct {
    float logp, entropy;
} ScoreGradient;

// The inner products of a row's two gradients, d logp / d logits and d entropy / d logits. They give the norm
// of any ScoreGradient at the logits.
typedef struct {
    float logp, cross, entropy;
} GradientProducts;

// With g = gradient_scale * gradient, master = master * (1 - lr * weight_decay) - lr * direction, where the
// direction is g without moments, and (mean / correction1) / (sqrt(variance / correction2) + epsilon) with
// them. It then refreshes `rounded` and clears the gradient.
typedef struct {
    size_t count; // a multiple of 8
    float *master, *gradient;
    void *mean, *variance; // NULL for plain SGD
    uint16_t *rounded;     // the masters in bf16
    float gradient_scale, lr, weight_decay;
    float beta1, beta2, correction1, correction2, epsilon;
    DType moment_type; // BF16 moments round by bf16_dither, with half each of noise_bits(seed, index)
    uint64_t seed;
} Update;

typedef enum { BRANCH_FORK, BRANCH_SWITCH, BRANCH_JOIN } BranchStep;

typedef struct Backend Backend;
typedef struct DeltaNet DeltaNet; // kernels/delta_net.h, as is the next
typedef struct DeltaNetGradients DeltaNetGradients;
typedef struct Download Download;
typedef struct Graph Graph;

typedef struct {
    // Memory
    void (*close)(Backend *);
    void *(*allocate)(Backend *, size_t bytes); // 256-byte aligned; NULL, and no failure, if it doesn't fit
    void (*release)(Backend *, void *memory);   // waits for its users; NULL is allowed
    size_t (*available)(Backend *);             // bytes
    void (*zero)(Backend *, void *memory, size_t bytes);
    void (*upload)(Backend *, void *memory, const void *host, size_t bytes);   // `host` is free on return
    void (*download)(Backend *, void *host, const void *memory, size_t bytes); // `host` is ready on return
    const char *(*wait)(Backend *); // the first failure since the last wait, or NULL

    // Optional: a download that doesn't hold up later operations. `start_download` gives NULL if it can't.
    // `finish_download` waits for that download alone, ends it, and returns what `wait` would.
    Download *(*start_download)(Backend *, const void *memory, size_t bytes);
    const char *(*finish_download)(Backend *, void *host, Download *);

    // Optional: CUDA graphs. Between the first two calls, operations and collectives are recorded and not
    // run, and of the memory operations only `zero` is allowed. `end_capture` gives a graph, or returns what
    // `wait` would. A launch runs them on whatever their addresses then hold.
    void (*begin_capture)(Backend *);
    const char *(*end_capture)(Backend *, Graph **);
    void (*launch_graph)(Backend *, Graph *);
    void (*release_graph)(Backend *, Graph *); // it may still be running

    // Optional: a second stream. What comes between FORK and SWITCH may run at the same time as what comes
    // between SWITCH and JOIN, which holds only collectives, copies and norms.
    void (*branch)(Backend *, BranchStep);
    // Optional. Opens a range for a profiler, or with NULL closes it.
    void (*name_range)(const char *name);

    // Makes sampled tokens the next input, without the host. Where sources[r] >= 0, tokens[r] becomes
    // scores[sources[r]].token - first_id, or -1 if that is outside this rank's [0, ids).
    void (*feed_tokens)(Backend *, int32_t *tokens, int rows, const int32_t *sources, const Score *scores,
                        int first_id, int ids);

    // Weights. A checkpoint's NVFP4 is row-major: codes [rows, cols / 2] and scales [rows, cols / 16].
    // out[r, c] = deviation * noise_bell(seed, r * cols + c); one head, F32 or BF16, any width.
    void (*fill_noise)(Backend *, Tensor out, uint64_t seed, float deviation);
    void (*nvfp4_quantize)(Backend *, uint8_t *codes, uint8_t *scales, Tensor in, float tensor_scale);
    size_t (*nvfp4_bytes)(int rows, int cols); // of one matrix of a Weight
    // Sets matrix `index` from the checkpoint's layout. The caller sets its tensor scale.
    void (*nvfp4_store)(Backend *, Weight weight, int index, const uint8_t *codes, const uint8_t *scales);

    // Matmuls
    void (*matmul)(Backend *, const Matmul *);
    void (*matmul_chain)(Backend *, const MatmulChain *);
    // gradient [count, d_out.cols, in.cols] += d_out^T in, over the rows or heads that each matrix took.
    // With `in_rows`, which needs groups, row r of d_out meets row in_rows[r] of `in`.
    void (*weight_gradient)(Backend *, float *gradient, int count, Tensor d_out, Tensor in,
                            const int32_t *in_rows, RowStarts);

    // W4A4: a matmul with an NVFP4 weight, whose first term takes `in` in NVFP4 too. A row is quantized under
    // its matrix's input scale, or without `input_scales` under nvfp4_tensor_scale of its own largest
    // magnitude. One head, neither transposed nor accumulated. `room` is scratch space like `in`.
    void (*w4a4_matmul)(Backend *, const Matmul *, const float *input_scales, Tensor room);
    void (*nvfp4_pack)(Backend *, PackedRows out, Tensor in, const float *input_scale);
    // Optional; until it is called, W4A4 is emulated. Tests the GPU's FP4 matmuls, and returns the name of
    // the form that it will use. If it had to fall back, it writes the reason to `why`.
    const char *(*start_w4a4)(Backend *, char *why, size_t why_size);

    // Rows
    void (*copy)(Backend *, Tensor out, Tensor in);         // between any two types
    void (*add)(Backend *, Tensor out, Tensor a, Tensor b); // `out` may be `a`
    // Adds row g of `biases` to each row of group g, or without groups its one row to all. `out` has one
    // head, and may be F32 with any width.
    void (*add_bias)(Backend *, Tensor out, Tensor biases, RowStarts);
    // These three take one head. They skip a negative entry of `rows`.
    void (*gather_rows)(Backend *, Tensor out, Tensor in, const int32_t *rows);
    void (*scatter_rows)(Backend *, Tensor out, Tensor in, const int32_t *rows); // out[rows[r]] = in[r]
    // out[r] = the sum of weights[i] * in[i] with i = rows[j], for j from starts[r] to starts[r + 1], in that
    // order, and after out[r] itself with `accumulate`.
    // Without `starts`, every row has in.rows / out.rows terms. Without `weights`, each is 1.
    // Without `rows` too, `in` is a stack of tensors like `out`, which are added in order.
    void (*sum_rows)(Backend *, Tensor out, Tensor in, const int32_t *rows, const int32_t *starts,
                     const float *weights, bool accumulate);
    // The backward pass of rows[r] * weights[r], in place. A row with a negative weight is skipped.
    void (*weigh_rows_backward)(Backend *, Tensor d_rows, float *d_weights, Tensor rows,
                                const float *weights);

    // Norms, over the columns of each head. `out` may be `in`, and `d_in` may be `d_out`.
    void (*rms_norm)(Backend *, Tensor out, Tensor in, const float *gain, float epsilon);
    // sum = residual + what sum_rows makes of the terms, and then normed = rms_norm(sum); one head. `sum` may
    // be `residual`, which may be absent.
    void (*add_norm)(Backend *, Tensor normed, Tensor sum, Tensor residual, Terms, const float *gain,
                     float epsilon);
    void (*norm_rope)(Backend *, const NormRope *parts, int count); // which don't depend on each other
    void (*rms_norm_backward)(Backend *, Tensor d_in, Tensor d_out, Tensor in, const float *gain,
                              float epsilon, bool accumulate);

    // Rotary positions. angles, F32 [rows, 2 * pairs], holds the cosines and then the sines of the fp32
    // product position * frequency, times `magnitude`.
    void (*rope_angles)(Backend *, Tensor angles, const int32_t *positions, const float *frequencies,
                        float magnitude);

    // out = silu(gate) * up * row_weights[r]; one head. Weights and their gradient may be NULL.
    // A row with a negative weight is skipped.
    void (*swiglu)(Backend *, Tensor out, Tensor gate, Tensor up, const float *row_weights);
    // `d_gate` may be `gate`, and `d_up` may be `up`.
    void (*swiglu_backward)(Backend *, Tensor d_gate, Tensor d_up, float *d_row_weights, Tensor d_out,
                            Tensor gate, Tensor up, const float *row_weights);
    void (*clamped_swiglu)(Backend *, Tensor out, Tensor gate, Tensor up, Clamp);
    // Overwrites `gate` and `up` with their gradients.
    void (*clamped_swiglu_backward)(Backend *, Tensor d_out, Tensor gate, Tensor up, Clamp);

    // out = in * sigmoid(gate). `gate` is like `in`, or F32 with one column; `d_gate` has the activation
    // type. `out` may be `in`, and `d_in` may be `d_out`.
    void (*sigmoid_gate)(Backend *, Tensor out, Tensor in, Tensor gate);
    void (*sigmoid_gate_backward)(Backend *, Tensor d_in, Tensor d_gate, Tensor d_out, Tensor in,
                                  Tensor gate);

    // Gated DeltaNet, between its projections
    void (*delta_net)(Backend *, const DeltaNet *);
    void (*delta_net_backward)(Backend *, const DeltaNetGradients *, const DeltaNet *);

    // Routing. logits: F32 [tokens, experts].
    void (*route)(Backend *, const Routing *, Tensor logits, const Router *);
    void (*route_backward)(Backend *, Tensor d_logits, const float *d_row_weights, const Routing *,
                           Tensor logits, const Router *);

    // Attention
    // Selects each row's best keys by the sum over heads of weights[r, h] * relu(queries[r, h] . key), ties
    // going to the earlier position. keys: [key_rows, 1, cols]. weights: F32 [rows, 1, heads].
    void (*select_keys)(Backend *, Selection, Tensor queries, Tensor weights, Tensor keys, const Layout *,
                        Scratch);
    void (*attention)(Backend *, const Attention *);
    // When values are a view of keys, `d_values` is absent and `d_keys` takes both gradients.
    // A key that no query sees gets a gradient of zero.
    void (*attention_backward)(Backend *, Tensor d_queries, Tensor d_keys, Tensor d_values, Tensor d_out,
                               const Attention *);

    // The output head. logits: F32 [rows, vocabulary]. `sample` scores its pick just as `log_softmax` does.
    void (*log_softmax)(Backend *, Score *scores, Tensor logits, Choices);
    void (*log_softmax_backward)(Backend *, Tensor d_logits, const ScoreGradient *, const Score *scores,
                                 Tensor logits, Choices);
    void (*gradient_products)(Backend *, GradientProducts *, const Score *scores, Tensor logits, Choices);
    void (*sample)(Backend *, Score *scores, Tensor logits, Choices);

    // The optimizer
    void (*sum_squares)(Backend *, double *sum, const float *values, size_t count); // count: as Update's
    void (*update)(Backend *, const Update *);
} BackendOps;

struct Backend {
    const BackendOps *ops;
    const char *name;      // "cpu" or "cuda"
    char description[128]; // for people: the GPU, or the thread count
    const char *kernels;   // on a GPU, "hopper" or "portable"; or else NULL
    DType activation_type;
    int width_multiple;
    bool is_host;       // its memory is the host's, and an NVFP4 matrix is its codes and then its scales
    int cublas_version; // or 0
    bool exact;         // sums in one order whatever the batch, here and across ranks; its owner may set it

    // For collectives between GPUs.
    void *cuda_stream;                // on which operations run; NULL on the CPU
    int gpu_count;                    // that this process can see
    uint8_t uuid[16];                 // of its GPU
    void (*on_wait)(bool is_waiting); // if set, is told when the host starts and stops waiting for the stream
};

Backend *cpu_backend_open(void);
// Opens GPU `device`, modulo their number, with the fastest kernels that it runs, or those that QHOST_KERNELS
// names. Returns NULL, with the reason in `why`, if this build or this machine has no usable GPU.
Backend *cuda_backend_open(int device, char *why, size_t why_size);

// Versions are 1000 * major + 10 * minor, or 0 for none.
typedef struct {
    const char *targets; // of this build
    int toolkit, driver, gpu_count;
} CudaFacts;

typedef struct {
    int capability; // 90 for 9.0
    size_t bytes;
    char name[128];
} GpuFacts;

CudaFacts cuda_facts(void);
GpuFacts cuda_gpu_facts(int index);

#ifdef __cplusplus
}
#endif
