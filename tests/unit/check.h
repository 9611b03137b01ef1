// The harness of the unit tests: CHECK reports a failure and goes on, and main returns check_status().
#pragma once

#include <stdio.h>
#include <stdlib.h>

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

// The exit status of a test whose GPU didn't open: skipped, or failed where QHOST_REQUIRE_GPU is set.
static inline int no_gpu_status(const char *why) {
    bool is_required = getenv("QHOST_REQUIRE_GPU");
    printf("%s: %s\n", is_required ? "failed, since QHOST_REQUIRE_GPU is set" : "skipped", why);
    return is_required ? 1 : 77;
}
