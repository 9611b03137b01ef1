// Eight floats at a time, in the compiler's portable vectors. A row's tail goes through the same
// instructions as the rest of it, so an element's bits never depend on where it falls.
#pragma once

#include "kernels/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__}) // GCC 11 lacks the other
#endif

#define INLINE static inline __attribute__((always_inline))

INLINE Floats splat(float x) {
    return (Floats){x, x, x, x, x, x, x, x};
}

// The first `count` lanes, or all of them if there are more; the others are zero.
INLINE Floats load(const float *from, int64_t count) {
    Floats v = {0};
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(&v, from, sizeof v);
    } else {
        for (int i = 0; i < count; i++) v[i] = from[i];
    }
    return v;
}

INLINE void store(float *to, int64_t count, Floats v) {
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(to, &v, sizeof v);
    } else {
        for (int i = 0; i < count; i++) to[i] = v[i];
    }
}

// a * b + c
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask));
}

// `b` where `a` is NaN
INLINE Floats larger(Floats a, Floats b) {
    return where(a > b, a, b);
}

// table[index % 8], lane by lane
INLINE Floats look_up(Floats table, Ints index) {
#ifdef __AVX2__
    return _mm256_permutevar8x32_ps(table, (__m256i)index);
#else
    Floats v;
    for (int i = 0; i < LANES; i++) v[i] = table[index[i] & 7];
    return v;
#endif
}

INLINE Floats widen(const uint16_t *bf16) {
#ifdef __AVX2__
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)bf16)), 16);
#else
    Floats v;
    for (int i = 0; i < LANES; i++) v[i] = bf16_decode(bf16[i]);
    return v;
#endif
}

INLINE float total(Floats v) {
    v += SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3);
    v += SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5);
    return v[0] + v[1];
}

INLINE float largest(Floats v) {
    v = larger(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = larger(v, SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return v[0] > v[1] ? v[0] : v[1];
}

// e^x to about one unit in the last place; 0 below -87, and e^88 above 88.
INLINE Floats exponential(Floats x) {
    const float rounder = 12582912; // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    Floats bounded = where(x < -87.0f, splat(-87), where(x > 88.0f, splat(88), x));
    Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(rounder));
    Floats twos = shifted - rounder;
    Floats rest = multiply_add(twos, splat(-0.693359375f), bounded); // ln 2 in two parts
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats series = splat(1.0f / 5040);
    for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(taylor[i]));
    Floats power = (Floats)((((Ints)shifted + 127) & 255) << 23);
    return where(x < -87.0f, splat(0), series * power);
}

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + exponential(-x));
}

INLINE float dot(const float *a, const float *b, int count) {
    Floats even = {0}, odd = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = multiply_add(load(a + i, LANES), load(b + i, LANES), even);
        odd = multiply_add(load(a + i + LANES, LANES), load(b + i + LANES, LANES), odd);
    }
    for (; i < count; i += LANES) even = multiply_add(load(a + i, count - i), load(b + i, count - i), even);
    return total(even + odd);
}

// out += factor * in
INLINE void add_scaled(float *out, float factor, const float *in, int count) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, count - i,
              multiply_add(splat(factor), load(in + i, count - i), load(out + i, count - i)));
}

INLINE void transpose(Floats v[LANES]) {
    Floats pairs[LANES], quads[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = SHUFFLE(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < LANES; i += 2) {
        int first = i / 4 * 4 + i % 4 / 2;
        quads[i] = SHUFFLE(pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = SHUFFLE(pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        v[i] = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}
