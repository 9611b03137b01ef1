// Checks attention's shapes and plans its backward pass.
#include <algorithm>

#include "kernels/attention.h"
#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/path.cuh"

namespace {

// The backward pass takes as many rows at a time as fit in this.
constexpr size_t PASS_BYTES = 640 << 20;

bool values_view_keys(const Attention &a) {
    return a.values.data == a.keys.data && a.values.row_stride == a.keys.row_stride && a.keys.heads == 1 &&
           a.values.cols <= a.keys.cols;
}

bool check_shape(CudaBackend &gpu, const Attention &a) {
    bool latent = values_view_keys(a);
    int max_key_cols = PANEL * (latent ? LATENT_KEY_PANELS : MAX_PLAIN_PANELS);
    int max_value_cols = PANEL * (latent ? LATENT_VALUE_PANELS : MAX_PLAIN_PANELS);
    if (a.keys.cols > max_key_cols || a.values.cols > max_value_cols)
        gpu.fail("attention: keys of %d columns and values of %d are too wide (at most %d and %d)",
                 a.keys.cols, a.values.cols, max_key_cols, max_value_cols);
    else if (a.queries.heads % a.keys.heads)
        gpu.fail("attention: %d heads can't share %d key heads", a.queries.heads, a.keys.heads);
    else if (a.selection.count && !latent)
        gpu.fail("attention: a selection needs one key head, with values that are a view of it");
    else if (!(a.scale > 0))
        gpu.fail("attention: the scale is %g, and must be above 0", a.scale);
    else
        return true;
    return false;
}

// A selection that holds every key is no selection.
Attention simplify(Attention a) {
    if (a.layout.max_keys <= a.selection.count) a.selection = {};
    return attention_by_batch_row(a);
}

Tiling tiling_for(const Attention &a) {
    return Tiling(a.queries.heads / a.keys.heads, a.selection.count == 0);
}

void attention(Backend *backend, const Attention *given) {
    if (!check_shape(cuda(backend), *given)) return;
    Attention a = simplify(*given);
    cuda(backend).path->attention(cuda(backend), a, tiling_for(a));
}

size_t saved_bytes_per_band(const BackwardPass &pass) {
    size_t tiles = (size_t)pass.tiling.band_tiles * pass.attention.keys.heads;
    return tiles * pass.blocks * 2 * pass.tiling.lines() * PANEL * sizeof(bf16);
}

// Splits the batch's bands evenly into passes that fit, of whole spans if one fits.
int bands_per_pass(const BackwardPass &pass, size_t bytes_per_band) {
    int fitting = (int)std::max<size_t>(PASS_BYTES / bytes_per_band, 1);
    if (pass.bands.count <= fitting) return pass.bands.count;
    int unit = fitting < SPAN_BANDS ? 1 : SPAN_BANDS, units = ceil_div(pass.bands.count, unit);
    return unit * ceil_div(units, ceil_div(units, fitting / unit));
}

template <typename KeyGradient>
void run_passes(CudaBackend &gpu, BackwardPass pass, int bands, KeyGradient key_gradient) {
    int rows = pass.attention.queries.rows, pass_rows = bands * pass.tiling.rows;
    for (int first = pass.bands.first_row; first < rows; first += pass_rows) {
        pass.bands = {first, std::min(first + pass_rows, rows), pass.tiling.rows};
        pass.spans = {first, pass.bands.end_row, SPAN_BANDS * pass.tiling.rows};
        gpu.path->query_gradient(gpu, pass);
        key_gradient(pass);
    }
}

void backward_over_all_keys(CudaBackend &gpu, BackwardPass pass) {
    const Attention &a = pass.attention;
    KeySums sums = {pass.d_keys.cols + pass.d_values.cols};
    sums.span_keys = a.layout.max_keys + std::min(SPAN_BANDS * pass.tiling.rows, a.queries.rows);
    size_t key_floats = (size_t)a.keys.heads * sums.cols, span_floats = sums.span_keys * key_floats;
    size_t saved_bytes = saved_bytes_per_band(pass);
    int bands = bands_per_pass(pass, saved_bytes + span_floats * sizeof(float) / SPAN_BANDS);

    size_t total_floats = bands < pass.bands.count ? a.keys.rows * key_floats : 0;
    size_t floats = total_floats + ceil_div(bands, SPAN_BANDS) * span_floats;
    sums.totals = static_cast<float *>(gpu.scratch(floats * sizeof(float) + bands * saved_bytes));
    if (!sums.totals) return;
    sums.partial = sums.totals + total_floats;
    pass.saved = reinterpret_cast<bf16 *>(sums.totals + floats);
    run_passes(gpu, pass, bands, [&](const BackwardPass &part) { gpu.path->key_gradient(gpu, part, sums); });
}

void backward_over_selected_keys(CudaBackend &gpu, BackwardPass pass) {
    Tensor d_keys = pass.d_keys;
    int band_tiles = pass.tiling.band_tiles;
    KeyTerms terms = {0, pass.attention.selection.count, 8 * ceil_div(d_keys.cols, PANEL)};
    size_t saved_bytes = saved_bytes_per_band(pass), slot_bytes = sizeof(int32_t) * band_tiles * d_keys.rows;
    size_t term_bytes = sizeof(uint4) * band_tiles * terms.slots * terms.chunks;
    size_t band_bytes = term_bytes + saved_bytes + slot_bytes;
    int bands = (int)std::clamp<size_t>(PASS_BYTES / band_bytes, 1, pass.bands.count);
    int wave = ceil_div(gpu.multiprocessors, band_tiles); // a tile takes a whole multiprocessor
    if (bands > wave && bands < pass.bands.count) bands -= bands % wave;

    size_t total_bytes = sizeof(float) * d_keys.rows * d_keys.cols;
    auto *memory = static_cast<char *>(gpu.scratch(total_bytes + bands * band_bytes));
    if (!memory) return;
    terms.tiles = bands * band_tiles;
    terms.terms = reinterpret_cast<uint4 *>(memory);
    pass.saved = reinterpret_cast<bf16 *>(memory += bands * term_bytes);
    Tensor totals = tensor_matrix(memory += bands * saved_bytes, DTYPE_F32, d_keys.rows, d_keys.cols);
    terms.slots_of_key = reinterpret_cast<int32_t *>(memory + total_bytes);

    gpu.ops->zero(&gpu, totals.data, total_bytes);
    run_passes(gpu, pass, bands, [&](const BackwardPass &part) {
        int key_rows = part.bands.end_row; // no row sees a later one
        gpu.ops->zero(&gpu, terms.slots_of_key, sizeof(int32_t) * terms.tiles * key_rows);
        gpu.path->selected_key_gradient(gpu, part, terms);
        launch_key_term_sums(gpu, totals, key_rows, terms);
    });
    gpu.ops->copy(&gpu, d_keys, totals);
}

void attention_backward(Backend *backend, Tensor d_queries, Tensor d_keys, Tensor d_values, Tensor d_out,
                        const Attention *given) {
    CudaBackend &gpu = cuda(backend);
    if (!check_shape(gpu, *given)) return;
    Attention a = simplify(*given);
    if (!a.layout.viewers_end || a.keys.rows < a.queries.rows)
        return gpu.fail("attention_backward: the keys must be the batch's own rows");
    if (tensor_present(d_values) == values_view_keys(a))
        return gpu.fail("attention_backward: d_values must be absent just when values are a view of keys");

    Tiling tiling = tiling_for(a);
    Bands bands = query_bands(a, tiling.rows);
    d_queries = by_batch_row(d_queries, &a.layout);
    d_out = by_batch_row(d_out, &a.layout);
    int blocks = ceil_div(a.selection.count ? a.selection.count : a.layout.max_keys, PANEL);
    BackwardPass pass = {a, d_queries, d_keys, d_values, d_out, tiling, blocks, bands};
    a.selection.count ? backward_over_selected_keys(gpu, pass) : backward_over_all_keys(gpu, pass);
}

void select_keys(Backend *backend, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                 const Layout *layout) {
    cuda(backend).path->select_keys(cuda(backend), selection_by_batch_row(selection, layout),
                                    by_batch_row(queries, layout), by_batch_row(weights, layout), keys,
                                    *layout);
}

} // namespace

void cuda_add_attention_ops(BackendOps &ops) {
    ops.select_keys = select_keys;
    ops.attention = attention;
    ops.attention_backward = attention_backward;
}
