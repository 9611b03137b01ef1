// The harness of the unit tests: CHECK reports a failure and goes on, and main returns check_status().
#pragma once

#include <stdio.h>

#include "kernels/numbers.h"

static int failed_checks;

#define CHECK(condition)                                                                                     \
    ((condition) || failed_checks++ >= 20                                                                    \
         ? (void)0                                                                                           \
         : (void)printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #condition))

static inline int check_status(void) {
    return failed_checks > 0;
}

// A seeded draw from `low` to `high`.
static inline int draw(int low, int high) {
    static uint64_t count;
    return low + (int)(noise_bits(2024, count++) % (uint64_t)(high - low + 1));
}
