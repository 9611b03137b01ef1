#include "kernels/cpu/context.h"

enum { PARTS = 64 }; // fixed, so that the sum doesn't depend on the number of threads

static void sum_squares(Backend *backend, double *sum, const float *values, size_t count) {
    (void)backend;
    double parts[PARTS];
    size_t vectors = count / LANES;
    PARALLEL_FOR(count / 2)
    for (int part = 0; part < PARTS; part++) {
        double lanes[LANES] = {0};
        for (size_t v = vectors * part / PARTS; v < vectors * (part + 1) / PARTS; v++)
            for (int i = 0; i < LANES; i++) lanes[i] += (double)values[v * LANES + i] * values[v * LANES + i];
        parts[part] = 0;
        for (int i = 0; i < LANES; i++) parts[part] += lanes[i];
    }
    *sum = 0;
    for (int part = 0; part < PARTS; part++) *sum += parts[part];
}

INLINE Floats load_moment(const Update *u, const void *moment, size_t at) {
    return u->moment_type == DTYPE_F32 ? load((const float *)moment + at, LANES)
                                       : widen((const uint16_t *)moment + at);
}

INLINE void store_moments(const Update *u, size_t at, Floats mean, Floats variance) {
    if (u->moment_type == DTYPE_F32) {
        store((float *)u->mean + at, LANES, mean);
        store((float *)u->variance + at, LANES, variance);
        return;
    }
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t noise = noise_bits(u->seed, at + lane);
        ((uint16_t *)u->mean)[at + lane] = bf16_dither(mean[lane], noise);
        ((uint16_t *)u->variance)[at + lane] = bf16_dither(variance[lane], noise >> 32);
    }
}

static void update(Backend *backend, const Update *given) {
    (void)backend;
    const Update u = *given;
    PARALLEL_FOR(3 * u.count)
    for (size_t i = 0; i < u.count; i += LANES) {
        Floats direction = u.gradient_scale * load(u.gradient + i, LANES);
        if (u.mean) {
            Floats mean = u.beta1 * load_moment(&u, u.mean, i) + (1 - u.beta1) * direction;
            Floats variance =
                u.beta2 * load_moment(&u, u.variance, i) + (1 - u.beta2) * direction * direction;
            store_moments(&u, i, mean, variance);
            Floats deviation = variance / u.correction2;
            for (int lane = 0; lane < LANES; lane++) deviation[lane] = sqrtf(deviation[lane]);
            direction = mean / u.correction1 / (deviation + u.epsilon);
        }
        Floats master = load(u.master + i, LANES) * (1 - u.lr * u.weight_decay) - u.lr * direction;
        store(u.master + i, LANES, master);
        store(u.gradient + i, LANES, splat(0));
        for (int lane = 0; lane < LANES; lane++) u.rounded[i + lane] = bf16_encode(master[lane]);
    }
}

void cpu_add_optimizer_ops(BackendOps *ops) {
    ops->sum_squares = sum_squares;
    ops->update = update;
}
