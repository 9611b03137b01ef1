#include "kernels/cpu/panel.h"

#include "kernels/cpu/context.h"

enum { ROWS_AHEAD = 8 };

// The E2M1 code in the low four bits of each lane.
INLINE Floats e2m1_values(Ints codes) {
    const Floats magnitudes = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return (Floats)((Ints)look_up(magnitudes, codes) ^ (codes >> 3 << 31));
}

// Up to a vector's worth of bytes, and zeros after them.
INLINE Floats load_bytes(const char *from, int64_t bytes) {
    if (__builtin_expect(bytes >= (int64_t)sizeof(Floats), 1)) return load((const float *)from, LANES);
    Floats v = {0};
    if (bytes > 0) memcpy(&v, from, bytes);
    return v;
}

// A strip's width of one row, from element `at` of the matrix.
INLINE void decode_line(Floats line[2], const Matrix *right, DType type, int64_t at, int count) {
    const char *from = (const char *)right->data + bytes_of(type, at);
    if (type == DTYPE_NVFP4) {
        const Ints shifts = {0, 4, 8, 12, 16, 20, 24, 28};
        float scale = e4m3_decode(right->block_scales[at / NVFP4_BLOCK]);
        for (int half = 0; half < 2; half++) {
            int32_t word;
            memcpy(&word, from + half * sizeof word, sizeof word);
            line[half] = scale * e2m1_values(((Ints){0} + word) >> shifts);
        }
    } else if (count < STRIP_COLS) {
        line[0] = line[1] = splat(0);
        cpu_widen((float *)line, from, type, count);
    } else {
        for (int64_t half = 0; half < 2; half++)
            line[half] = type == DTYPE_BF16 ? widen((const uint16_t *)from + half * LANES)
                                            : load((const float *)from + half * LANES, LANES);
    }
}

INLINE void decode_rows(Panel *panel, Matrix right, DType type, int first_col, int cols, int first,
                        int depth) {
    for (int k = 0; k < depth; k++) {
        int64_t at = matrix_offset(&right, first + k) + first_col;
        int64_t later = matrix_offset(&right, first + smaller(k + ROWS_AHEAD, depth - 1)) + first_col;
        for (int col = 0; col < cols; col += STRIP_COLS) {
            __builtin_prefetch((const char *)right.data + bytes_of(type, later + col));
            decode_line(panel->strips[col / STRIP_COLS].at[k], &right, type, at + col, cols - col);
        }
        if (type == DTYPE_NVFP4) __builtin_prefetch(right.block_scales + later / NVFP4_BLOCK);
    }
}

// The scale of each lane's block at depth `k`, as e4m3_decode gives it.
INLINE Floats block_scales(const Matrix *right, const int64_t starts[LANES], int k) {
    Ints bytes;
    for (int i = 0; i < LANES; i++) bytes[i] = right->block_scales[(size_t)(starts[i] + k) / NVFP4_BLOCK];
    return where(bytes < 8, __builtin_convertvector(bytes, Floats) * E4M3_MIN,
                 (Floats)((bytes + 120 * 8) << 20));
}

// Half a strip, from the columns at elements `starts`. Transposing moves whole 32-bit words, so it costs less
// before they are unpacked.
INLINE void decode_columns(Strip *strip, int half, Matrix right, DType type, const int64_t starts[LANES],
                           int depth) {
    const int per_word = type == DTYPE_NVFP4 ? 8 : type == DTYPE_BF16 ? 2 : 1;
    const char *columns[LANES];
    for (int i = 0; i < LANES; i++) columns[i] = (const char *)right.data + bytes_of(type, starts[i]);
    for (int first = 0; first < depth; first += LANES * per_word) {
        Floats words[LANES], scales = {0};
        for (int i = 0; i < LANES; i++)
            words[i] = load_bytes(columns[i] + bytes_of(type, first), bytes_of(type, depth - first));
        transpose(words);
        PRAGMA(GCC unroll 8)
        for (int i = 0; i < LANES; i++) {
            int k = first + i * per_word;
            Ints word = (Ints)words[i];
            if (type == DTYPE_F32) {
                strip->at[k][half] = words[i];
            } else if (type == DTYPE_BF16) {
                strip->at[k][half] = (Floats)(word << 16);
                strip->at[k + 1][half] = (Floats)(word & ~0xFFFF);
            } else if (k < depth) {
                if (i % 2 == 0) scales = block_scales(&right, starts, k);
                for (int code = 0; code < per_word; code++)
                    strip->at[k + code][half] = scales * e2m1_values(word >> 4 * code);
            }
        }
    }
}

// Both branch on the type, so that each loop is compiled for one.

void panel_from_rows(Panel *panel, const Matrix *right, int first_col, int cols, int first, int depth) {
    if (right->type == DTYPE_F32) decode_rows(panel, *right, DTYPE_F32, first_col, cols, first, depth);
    if (right->type == DTYPE_BF16) decode_rows(panel, *right, DTYPE_BF16, first_col, cols, first, depth);
    if (right->type == DTYPE_NVFP4) decode_rows(panel, *right, DTYPE_NVFP4, first_col, cols, first, depth);
}

void panel_from_columns(Panel *panel, const Matrix *right, int first_col, int cols, int first, int depth) {
    for (int col = 0; col < cols || col % STRIP_COLS; col += LANES) {
        Strip *strip = &panel->strips[col / STRIP_COLS];
        int half = col / LANES % 2;
        int64_t starts[LANES];
        for (int i = 0; i < LANES; i++)
            starts[i] = matrix_offset(right, first_col + smaller(col + i, cols - 1)) + first;
        if (right->type == DTYPE_F32) decode_columns(strip, half, *right, DTYPE_F32, starts, depth);
        if (right->type == DTYPE_BF16) decode_columns(strip, half, *right, DTYPE_BF16, starts, depth);
        if (right->type == DTYPE_NVFP4) decode_columns(strip, half, *right, DTYPE_NVFP4, starts, depth);
    }
}
