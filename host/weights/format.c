#include "host/weights/format.h"

#include <stdio.h>

#include "kernels/numbers.h"

Name stored_name(const StoredMatrix *matrix, const char *suffix) {
    Name name;
    snprintf(name.text, sizeof name.text, "%.230s%s",
             matrix->stack ? matrix->module->stack.name : matrix->stem.text, suffix);
    return name;
}

StoredTensor *stored_part(const StoredMatrix *matrix, const char *suffix) {
    return tensor_files_find(matrix->files, stored_name(matrix, suffix).text);
}

StoredTensor *stored_stack(const TensorFiles *files, const Module *module) {
    if (!module->stack.name) return NULL;
    Name blocks;
    snprintf(blocks.text, sizeof blocks.text, "%s_blocks", module->stack.name);
    StoredTensor *plain = tensor_files_find(files, module->stack.name);
    return plain ? plain : tensor_files_find(files, blocks.text);
}

static const StoredTensor *weight_of(const StoredMatrix *m) {
    return m->stack ? m->stack : stored_part(m, ".weight");
}

static bool has_dtype(const StoredTensor *tensor, const char *dtype) {
    return tensor && strcmp(tensor->dtype, dtype) == 0;
}

// The stored tensor's block for a slice, where each stored value covers `packed` columns.
static StoredTensor block_of(const StoredMatrix *m, const StoredTensor *tensor, Slice slice, int packed) {
    int first_col = slice.first_col / packed, cols = slice.cols / packed;
    if (!m->stack) return stored_block(tensor, slice.first_row, slice.rows, first_col, cols);
    // Where modules are interleaved, a row of each makes up one row of a wider matrix.
    const Module *module = m->module;
    int side_by_side = module->stack.is_interleaved ? module->stack.parts : 1, width = m->cols / packed;
    int64_t row = (int64_t)m->matrix * module->stack.parts * m->rows + stacked_row(module, slice.first_row);
    StoredTensor wide = *tensor;
    wide.shape[wide.dims - 1] = (int64_t)side_by_side * width;
    return stored_block(&wide, row / side_by_side, slice.rows, (int)(row % side_by_side) * width + first_col,
                        cols);
}

// Takes a tensor of the stack, whose shape is [experts, rows, cols], and then `last` unless that is 0.
static const StoredTensor *take_stack(const StoredMatrix *m, const char *suffix, int rows, int cols, int last,
                                      Error *error) {
    StoredTensor *tensor = stored_part(m, suffix);
    const int64_t shape[] = {m->module->matrices, rows, cols, last};
    int dims = last ? 4 : 3;
    char end[16] = "";
    if (last) snprintf(end, sizeof end, ", %d", last);
    if (tensor) tensor->used = true;
    if (tensor && tensor->dims == dims && memcmp(tensor->shape, shape, dims * sizeof *shape) == 0)
        return tensor;
    if (tensor)
        error_set(error, "%s: tensor %s must have shape [%d, %d, %d%s]", m->files->path, tensor->name,
                  m->module->matrices, rows, cols, end);
    else
        error_set(error, "%s: tensor %s is missing", m->files->path, stored_name(m, suffix).text);
    return NULL;
}

// Reads the values, and the scales if there are any, as they are stored.
static bool read_as_stored(HostMatrix *host, const TensorFiles *files, const StoredTensor *values,
                           const StoredTensor *scales, Error *error) {
    host->values = host->place.values;
    host->scales = host->place.scales;
    if (!host->values) {
        host->values = memory_resize(NULL, values->bytes, 1);
        host->scales = scales ? memory_resize(NULL, scales->bytes, 1) : NULL;
    }
    return tensor_files_read_into(host->values, files, values, error) &&
           (!scales || tensor_files_read_into(host->scales, files, scales, error));
}

// BF16, F16 and F32

static bool holds_bf16(const StoredMatrix *m) {
    return has_dtype(weight_of(m), "BF16");
}

static bool check_plain(const Format *format, const StoredMatrix *m, Error *error) {
    if (!m->stack)
        return tensor_files_take(m->files, stored_name(m, format->values).text, m->rows, m->cols, error);
    int rows = m->module->stack.parts * m->rows;
    return m->module->stack.is_transposed ? take_stack(m, "", m->cols, rows, 0, error)
                                          : take_stack(m, "", rows, m->cols, 0, error);
}

static bool read_values(HostMatrix *host, const StoredMatrix *m, StoredTensor block, Error *error) {
    if (host->type == DTYPE_F32) {
        host->values = tensor_files_read_floats(m->files, &block, error);
        return host->values != NULL;
    }
    if (!read_as_stored(host, m->files, &block, NULL, error)) return false;
    const int16_t *halves = host->values;
    int16_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < block.bytes / sizeof *halves; i++) most = (int16_t)MAX(most, halves[i] & 0x7FFF);
    return isfinite(bf16_decode(most)) ||
           FAIL(error, "%s: tensor %s holds a value that isn't finite", m->files->path, block.name);
}

// out[row, col] = in[col, row * step], where `in` has `pitch` columns.
static void transpose(void *out, const void *in, DType type, Slice slice, size_t step, size_t pitch) {
    enum { BAND = 32 }; // rows of `in`, whose cache lines then serve many rows of `out`
    for (size_t first = 0, cols = slice.cols; first < cols; first += BAND)
        for (size_t row = 0; row < (size_t)slice.rows; row++)
            for (size_t col = first; col < MIN(first + BAND, cols); col++) {
                size_t to = row * cols + col, from = col * pitch + row * step;
                if (type == DTYPE_F32)
                    ((float *)out)[to] = ((const float *)in)[from];
                else
                    ((uint16_t *)out)[to] = ((const uint16_t *)in)[from];
            }
}

static bool read_plain(const Format *format, HostMatrix *host, const StoredMatrix *m, Slice slice,
                       Error *error) {
    const Module *module = m->module;
    if (!m->stack || !module->stack.is_transposed)
        return read_values(host, m, block_of(m, weight_of(m), slice, 1), error);
    int first = stacked_row(module, slice.first_row), step = stacked_row(module, 1) - stacked_row(module, 0),
        span = (slice.rows - 1) * step + 1;
    int64_t first_input = (int64_t)m->matrix * m->cols + slice.first_col;
    HostMatrix by_input = {format->type};
    bool read =
        read_values(&by_input, m, stored_block(m->stack, first_input, slice.cols, first, span), error);
    host->values = memory_resize(NULL, (size_t)slice.rows * slice.cols, dtype_size(format->type));
    if (read) transpose(host->values, by_input.values, format->type, slice, step, span);
    host_matrix_free(&by_input);
    return read;
}

// NVFP4: two E2M1 codes a byte, an E4M3 scale for 16 columns, and one scale for the tensor

static bool holds_modelopt_nvfp4(const StoredMatrix *m) {
    return !m->stack && (has_dtype(weight_of(m), "U8") || stored_part(m, ".weight_scale"));
}

static bool holds_packed_nvfp4(const StoredMatrix *m) {
    return !m->stack && stored_part(m, ".weight_packed");
}

static bool take_nvfp4_part(const StoredMatrix *m, const char *suffix, const char *dtype, int cols,
                            Error *error) {
    const StoredTensor *tensor =
        tensor_files_take(m->files, stored_name(m, suffix).text, m->rows, cols, error);
    return tensor &&
           (has_dtype(tensor, dtype) || FAIL(error, "%s: tensor %s has dtype %s, but NVFP4 needs %s",
                                             m->files->path, tensor->name, tensor->dtype, dtype));
}

static bool check_nvfp4(const Format *format, const StoredMatrix *m, Error *error) {
    return take_nvfp4_part(m, format->values, "U8", m->cols / 2, error) &&
           take_nvfp4_part(m, format->scales, "F8_E4M3", m->cols / NVFP4_BLOCK, error) &&
           tensor_files_take(m->files, stored_name(m, format->tensor_scale).text, 0, 0, error);
}

static bool read_nvfp4(const Format *format, HostMatrix *host, const StoredMatrix *m, Slice slice,
                       Error *error) {
    const TensorFiles *files = m->files;
    StoredTensor codes = block_of(m, stored_part(m, format->values), slice, 2);
    StoredTensor scales = block_of(m, stored_part(m, format->scales), slice, NVFP4_BLOCK);
    if (!read_as_stored(host, files, &codes, &scales, error)) return false;
    float *tensor_scale = tensor_files_read_floats(files, stored_part(m, format->tensor_scale), error);
    if (!tensor_scale) return false;
    host->tensor_scale = format->divides ? 1 / *tensor_scale : *tensor_scale;
    free(tensor_scale);
    uint8_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < scales.bytes; i++) most = MAX(most, host->scales[i]);
    if (most >= 0x7F)
        return FAIL(error, "%s: tensor %s holds a scale that is negative or NaN", files->path, scales.name);
    return isfinite(host->tensor_scale) ||
           FAIL(error, "%s: the global scale of %s is zero", files->path, codes.name);
}

// MXFP4, of stacked experts: the same codes, and a power of two for 32 columns, 2^(scale - 127). It is read
// as NVFP4, with the matrix's largest scale as E4M3's 2^8. That is exact down to 2^-9.

enum { MXFP4_BLOCK = 32, TOP_EXPONENT = 8, EXPONENT_SPAN = 17 };

static bool holds_mxfp4(const StoredMatrix *m) {
    return m->stack && m->stack == stored_part(m, "_blocks");
}

static bool check_mxfp4(const Format *format, const StoredMatrix *m, Error *error) {
    if (m->cols % MXFP4_BLOCK)
        return FAIL(error, "%s: tensor %s can't be MXFP4: its %d inputs aren't a multiple of %d",
                    m->files->path, m->stack->name, m->cols, MXFP4_BLOCK);
    int rows = m->module->stack.parts * m->rows, blocks = m->cols / MXFP4_BLOCK;
    const StoredTensor *scales = take_stack(m, format->values, rows, blocks, MXFP4_BLOCK / 2, error)
                                     ? take_stack(m, format->scales, rows, blocks, 0, error)
                                     : NULL;
    if (!scales) return false;
    const StoredTensor *odd = has_dtype(m->stack, "U8") ? scales : m->stack;
    return has_dtype(odd, "U8") || FAIL(error, "%s: tensor %s has dtype %s, but MXFP4 needs U8",
                                        m->files->path, odd->name, odd->dtype);
}

// Divides 16 codes by 2^shift, and returns how many of them that rounds.
static int shrink_codes(uint8_t *codes, int shift) {
    int rounded = 0;
    for (int i = 0; i < NVFP4_BLOCK; i++) {
        int place = i % 2 * 4;
        double value = ldexp(e2m1_decode(codes[i / 2] >> place & 15), -shift);
        unsigned code = e2m1_encode((float)value);
        rounded += e2m1_decode(code) != value;
        codes[i / 2] = (uint8_t)((codes[i / 2] & ~(15 << place)) | code << place);
    }
    return rounded;
}

// It reads the whole matrix's scales, so that every slice has the same weights.
static bool read_mxfp4(const Format *format, HostMatrix *host, const StoredMatrix *m, Slice slice,
                       Error *error) {
    StoredTensor codes = block_of(m, m->stack, slice, 2);
    StoredTensor scales =
        block_of(m, stored_part(m, format->scales), (Slice){.rows = m->rows, .cols = m->cols}, MXFP4_BLOCK);
    host->values = tensor_files_read(m->files, &codes, error);
    uint8_t *exponents = host->values ? tensor_files_read(m->files, &scales, error) : NULL;
    if (!exponents) return false;
    uint8_t top = 1 + TOP_EXPONENT; // the least that leaves the tensor scale a normal number
#pragma omp simd reduction(max : top)
    for (size_t i = 0; i < scales.bytes; i++) top = MAX(top, exponents[i]);
    host->tensor_scale = ldexpf(1, top - 127 - TOP_EXPONENT);
    host->scales = memory_resize(NULL, codes.bytes / (NVFP4_BLOCK / 2), 1);
    uint8_t scale_below[EXPONENT_SPAN + 1];
    for (int i = 0; i <= EXPONENT_SPAN; i++) scale_below[i] = e4m3_encode(ldexpf(1, TOP_EXPONENT - i));
    for (size_t row = slice.first_row, at = 0; row < (size_t)slice.first_row + slice.rows; row++) {
        for (int col = slice.first_col; col < slice.first_col + slice.cols; col += NVFP4_BLOCK, at++) {
            int below = top - exponents[(row * m->cols + col) / MXFP4_BLOCK];
            host->scales[at] = scale_below[MIN(below, EXPONENT_SPAN)];
            if (below > EXPONENT_SPAN)
                host->rounded +=
                    shrink_codes((uint8_t *)host->values + at * (NVFP4_BLOCK / 2), below - EXPONENT_SPAN);
        }
    }
    free(exponents);
    return isfinite(ldexpf(E2M1_MAX, top - 127)) ||
           FAIL(error, "%s: tensor %s holds a scale that is NaN or too large", m->files->path, scales.name);
}

// FP8: E4M3 codes, times a scale for the tensor, for each row, or for each block. Edge blocks are ragged.

static bool holds_fp8(const StoredMatrix *m) {
    return !m->stack && has_dtype(weight_of(m), "F8_E4M3");
}

static bool holds_deepseek_fp8(const StoredMatrix *m) {
    return holds_fp8(m) && stored_part(m, ".weight_scale_inv");
}

static int blocks_in(int size, int block) {
    return (size - 1) / block + 1;
}

// What each scale covers, or no rows if their shape is none of the three. Axes of size 1 don't count.
static BlockSize fp8_block(const StoredMatrix *m, const StoredTensor *scales) {
    const BlockSize choices[] = {{m->rows, m->cols}, m->fp8_block, {1, m->cols}};
    int64_t count = (int64_t)(scales->bytes / stored_dtype_size(scales->dtype));
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        int64_t down = blocks_in(m->rows, choices[i].rows), across = blocks_in(m->cols, choices[i].cols);
        if (count == down * across && (count == 1 || scales->shape[0] == down)) return choices[i];
    }
    return (BlockSize){0};
}

static bool check_fp8(const Format *format, const StoredMatrix *m, Error *error) {
    if (!check_plain(format, m, error)) return false;
    StoredTensor *scales = stored_part(m, format->scales);
    if (!scales)
        return FAIL(error, "%s: tensor %s is missing", m->files->path, stored_name(m, format->scales).text);
    scales->used = true;
    return fp8_block(m, scales).rows ||
           FAIL(error,
                "%s: tensor %s must have one scale, or one for each row or block of %d x %d in [%d, %d]",
                m->files->path, scales->name, m->fp8_block.rows, m->fp8_block.cols, m->rows, m->cols);
}

// Returns whether every value is finite.
static bool widen_fp8(float *values, const uint8_t *codes, const float *scales, int cols, BlockSize block,
                      Slice slice) {
    float decoded[256];
    for (int code = 0; code < 128; code++) {
        decoded[code] = code < 0x7F ? e4m3_decode((uint8_t)code) : NAN;
        decoded[code + 128] = -decoded[code];
    }
    bool finite = true;
    for (int row = slice.first_row; row < slice.first_row + slice.rows; row++) {
        const float *row_scales = scales + (size_t)(row / block.rows) * blocks_in(cols, block.cols);
        for (int col = slice.first_col, last = col + slice.cols; col < last;) {
            float scale = row_scales[col / block.cols];
            for (int end = MIN(col - col % block.cols + block.cols, last); col < end; col++, values++) {
                *values = decoded[*codes++] * scale;
                finite &= isfinite(*values) != 0;
            }
        }
    }
    return finite;
}

static bool read_fp8(const Format *format, HostMatrix *host, const StoredMatrix *m, Slice slice,
                     Error *error) {
    const StoredTensor *stored_scales = stored_part(m, format->scales);
    StoredTensor block = block_of(m, weight_of(m), slice, 1);
    uint8_t *codes = tensor_files_read(m->files, &block, error);
    float *scales = codes ? tensor_files_read_floats(m->files, stored_scales, error) : NULL;
    host->values = scales ? memory_resize(NULL, block.bytes, sizeof(float)) : NULL;
    bool read =
        scales && (widen_fp8(host->values, codes, scales, m->cols, fp8_block(m, stored_scales), slice) ||
                   FAIL(error, "%s: tensor %s holds a value that isn't finite", m->files->path, block.name));
    free(codes);
    free(scales);
    return read;
}

// The first that holds a matrix is its format.
static const Format formats[] = {
    {DTYPE_NVFP4, .is_quantized = true, .holds = holds_mxfp4, check_mxfp4, read_mxfp4, "_blocks", "_scales"},
    // compressed-tensors' NVFP4
    {DTYPE_NVFP4, .is_quantized = true, .divides = true, holds_packed_nvfp4, check_nvfp4, read_nvfp4,
     ".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale"},
    // DeepSeek's FP8, whose scales multiply despite their name
    {DTYPE_F32, .is_quantized = true, .holds = holds_deepseek_fp8, check_fp8, read_fp8, ".weight",
     ".weight_scale_inv"},
    // ModelOpt's and compressed-tensors' FP8
    {DTYPE_F32, .is_quantized = true, .holds = holds_fp8, check_fp8, read_fp8, ".weight", ".weight_scale",
     .input_scale = ".input_scale"},
    // ModelOpt's NVFP4
    {DTYPE_NVFP4, .is_quantized = true, .holds = holds_modelopt_nvfp4, check_nvfp4, read_nvfp4, ".weight",
     ".weight_scale", ".weight_scale_2", ".input_scale"},
    {DTYPE_BF16, .holds = holds_bf16, check_plain, read_plain, ".weight"},
    {DTYPE_F32, .check = check_plain, read_plain, ".weight"},
};

const Format *format_of(const StoredMatrix *matrix) {
    const Format *format = formats;
    while (format->holds && !format->holds(matrix)) format++;
    return format;
}

bool stored_read(HostMatrix *host, const StoredMatrix *matrix, Slice slice, Error *error) {
    const Format *format = format_of(matrix);
    host->type = format->type;
    return format->read(format, host, matrix, slice, error);
}

void host_matrix_free(HostMatrix *host) {
    if (host_matrix_is_in_place(host)) return;
    free(host->values);
    free(host->scales);
}

static void decode_range(float *restrict values, const HostMatrix *host, size_t start, size_t end) {
    if (host->type == DTYPE_F32)
        memcpy(values + start, (const float *)host->values + start, (end - start) * sizeof *values);
    for (size_t i = start; host->type == DTYPE_BF16 && i < end; i++)
        values[i] = bf16_decode(((const uint16_t *)host->values)[i]);
    for (size_t i = start; host->type == DTYPE_NVFP4 && i < end; i += NVFP4_BLOCK) {
        // A block has only 16 values to choose from, and looking them up has no branch on the sign.
        float choices[16], scale = e4m3_decode(host->scales[i / NVFP4_BLOCK]);
        for (unsigned code = 0; code < 16; code++)
            choices[code] = e2m1_decode(code) * scale * host->tensor_scale;
        const uint8_t *codes = (const uint8_t *)host->values + i / 2;
        for (int k = 0; k < NVFP4_BLOCK; k++) values[i + k] = choices[codes[k / 2] >> k % 2 * 4 & 15];
    }
}

bool stored_decode(float *values, const StoredMatrix *matrix, Slice slice, size_t *rounded, Error *error) {
    enum { WORTH_THREADS = 1 << 17 };
    HostMatrix host = {0};
    bool read = stored_read(&host, matrix, slice, error);
    if (rounded) *rounded += host.rounded;
    size_t rows = read ? slice.rows : 0, cols = slice.cols;
#pragma omp parallel for if (rows * cols > WORTH_THREADS)
    for (size_t row = 0; row < rows; row++) decode_range(values, &host, row * cols, (row + 1) * cols);
    host_matrix_free(&host);
    return read;
}
