// Top-k and top-p without sorting: a search over the bits of the threshold.
#include "kernels/cpu/context.h"

// The float at this place in ascending order.
static float float_at(uint32_t place) {
    return float_from_bits(place >> 31 ? place ^ 0x80000000u : ~place);
}

static float weight_from(float threshold, const float *values, const float *weights, int count) {
    const Ints lane = {0, 1, 2, 3, 4, 5, 6, 7};
    Floats sum = {0};
    for (int i = 0, rest = count; rest > 0; i += LANES, rest -= LANES) {
        Ints counted = (load(values + i, rest) >= threshold) & (lane < rest);
        sum += where(counted, weights ? load(weights + i, rest) : splat(1), splat(0));
    }
    return total(sum);
}

float cpu_threshold(const float *values, const float *weights, int count, float wanted) {
    uint32_t place = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
        if (weight_from(float_at(place | bit), values, weights, count) >= wanted) place |= bit;
    return isnan(float_at(place)) ? -INFINITY : float_at(place);
}
