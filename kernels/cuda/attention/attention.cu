// Checks attention's shapes and plans its backward pass.
#include <algorithm>

#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/path.cuh"

namespace {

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
    else if (a.window && latent)
        gpu.fail("attention: a window needs values of their own");
    else if (!(a.scale > 0))
        gpu.fail("attention: the scale is %g, and must be above 0", a.scale);
    else
        return true;
    return false;
}

// Drops a selection that holds every key, since dense attention then gives the same result.
Attention simplify(Attention a) {
    if (a.layout.max_keys <= a.selection.count) a.selection = {};
    return attention_by_batch_row(a);
}

Tiling tiling_for(const Attention &a) {
    return Tiling(a.queries.heads / a.keys.heads, a.selection.count == 0);
}

// Of Hopper's kernels, only those for ordinary heads take a window.
const Path &path_for(const CudaBackend &gpu, const Attention &a) {
    return a.window && !hopper::has_ordinary_heads(a) ? *portable::path() : *gpu.path;
}

void attention(Backend *backend, const Attention *given) {
    if (!check_shape(cuda(backend), *given)) return;
    Attention a = simplify(*given);
    path_for(cuda(backend), a).attention(cuda(backend), a, tiling_for(a));
}

size_t saved_bytes_per_band(const BackwardPass &pass) {
    size_t tiles = (size_t)pass.tiling.band_tiles * pass.attention.keys.heads;
    return tiles * pass.blocks * 2 * pass.tiling.lines() * PANEL * sizeof(bf16);
}

// How many bands the scratch space holds besides `fixed_bytes`. If none, it records a failure.
int fitting_bands(CudaBackend &gpu, const BackwardPass &pass, size_t fixed_bytes, size_t band_bytes) {
    if (!check_scratch(gpu, "attention_backward", pass.attention.scratch, fixed_bytes + band_bytes)) return 0;
    return (int)std::min<size_t>((pass.attention.scratch.bytes - fixed_bytes) / band_bytes, pass.bands.count);
}

// Splits the batch's bands evenly into passes that fit, of whole spans if one fits.
int bands_per_pass(const BackwardPass &pass, int fitting) {
    if (fitting == pass.bands.count) return fitting;
    int unit = fitting < SPAN_BANDS ? 1 : SPAN_BANDS, units = ceil_div(pass.bands.count, unit);
    return unit * ceil_div(units, ceil_div(units, fitting / unit));
}

template <typename Run>
void run_passes(BackwardPass pass, int bands, Run run) {
    int rows = pass.attention.queries.rows, pass_rows = bands * pass.tiling.rows;
    for (int first = pass.bands.first_row; first < rows; first += pass_rows) {
        pass.bands = {first, std::min(first + pass_rows, rows), pass.tiling.rows};
        pass.spans = {first, pass.bands.end_row, SPAN_BANDS * pass.tiling.rows};
        run(pass);
    }
}

void backward_over_all_keys(CudaBackend &gpu, BackwardPass pass) {
    const Attention &a = pass.attention;
    KeySums sums = {pass.d_keys.cols + pass.d_values.cols};
    sums.span_keys =
        a.layout.max_keys + std::min(SPAN_BANDS * pass.tiling.rows, a.queries.rows - a.layout.first_query);
    size_t key_floats = (size_t)a.keys.heads * sums.cols;
    size_t total_floats = a.keys.rows * key_floats, span_floats = sums.span_keys * key_floats;
    int fitting =
        fitting_bands(gpu, pass, (total_floats + span_floats) * sizeof(float),
                      saved_bytes_per_band(pass) + ceil_div<size_t>(span_floats * sizeof(float), SPAN_BANDS));
    if (!fitting) return;

    int bands = bands_per_pass(pass, fitting);
    sums.totals = static_cast<float *>(a.scratch.memory);
    sums.partial = sums.totals + total_floats;
    pass.saved = reinterpret_cast<bf16 *>(sums.partial + ceil_div(bands, SPAN_BANDS) * span_floats);
    run_passes(pass, bands, [&](const BackwardPass &part) {
        path_for(gpu, a).query_gradient(gpu, part);
        gpu.path->key_gradient(gpu, part, sums);
    });
}

void backward_over_selected_keys(CudaBackend &gpu, BackwardPass pass) {
    Tensor d_keys = pass.d_keys;
    int band_tiles = pass.tiling.band_tiles;
    KeyTerms terms = {0, pass.attention.selection.count, 8 * ceil_div(d_keys.cols, PANEL)};
    if (terms.slots > KeyTerms::MAX_SLOTS)
        return gpu.fail("attention_backward: a selection of %d keys is too large (at most %d)", terms.slots,
                        KeyTerms::MAX_SLOTS);
    size_t saved_bytes = saved_bytes_per_band(pass),
           slot_bytes = sizeof *terms.slots_of_key * band_tiles * d_keys.rows;
    size_t term_bytes = sizeof(uint4) * band_tiles * terms.slots * terms.chunks;
    size_t total_bytes = sizeof(float) * d_keys.rows * d_keys.cols;
    int bands = std::min(fitting_bands(gpu, pass, total_bytes, term_bytes + saved_bytes + slot_bytes),
                         KeyTerms::MAX_TILES / band_tiles);
    if (!bands) return;
    int wave = ceil_div(gpu.multiprocessors, band_tiles); // a tile takes a whole multiprocessor
    if (bands > wave && bands < pass.bands.count) bands -= bands % wave;

    auto *memory = static_cast<char *>(pass.attention.scratch.memory);
    terms.tiles = bands * band_tiles;
    terms.terms = reinterpret_cast<uint4 *>(memory);
    pass.saved = reinterpret_cast<bf16 *>(memory += bands * term_bytes);
    Tensor totals = tensor_matrix(memory += bands * saved_bytes, DTYPE_F32, d_keys.rows, d_keys.cols);
    terms.slots_of_key = reinterpret_cast<uint16_t *>(memory + total_bytes);

    gpu.ops->zero(&gpu, totals.data, total_bytes);
    run_passes(pass, bands, [&](const BackwardPass &part) {
        int key_rows = part.bands.end_row; // no row sees a later one
        gpu.ops->zero(&gpu, terms.slots_of_key, sizeof *terms.slots_of_key * terms.tiles * key_rows);
        gpu.path->selected_gradients(gpu, part, terms);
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
    BackwardPass pass = {a, d_queries, d_keys, d_values, d_out, tiling, attention_score_blocks(&a), bands};
    if (gpu.path->gqa_backward && gpu.path->gqa_backward(gpu, pass)) return;
    a.selection.count ? backward_over_selected_keys(gpu, pass) : backward_over_all_keys(gpu, pass);
}

void select_keys(Backend *backend, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                 const Layout *layout, Scratch scratch) {
    cuda(backend).path->select_keys(cuda(backend), selection_by_batch_row(selection, layout),
                                    by_batch_row(queries, layout), by_batch_row(weights, layout), keys,
                                    *layout, scratch);
}

} // namespace

void cuda_add_attention_ops(BackendOps &ops) {
    ops.select_keys = select_keys;
    ops.attention = attention;
    ops.attention_backward = attention_backward;
}
