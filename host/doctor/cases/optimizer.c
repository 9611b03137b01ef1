#include "host/doctor/harness.h"

static void sum_squares_case(Run *run, const void *size) {
    size_t count = *(const size_t *)size;
    const float *values = random_floats(run, count, 1e25f); // whose squares overflow fp32
    double *sums = poisoned_array(run, 2 * sizeof *sums), host[2];
    for (int i = 0; i < 2; i++) run->ops->sum_squares(run->backend, &sums[i], values, count);
    run->ops->download(run->backend, host, sums, sizeof host);
    expect_host_floats(run, "sum", &(float){(float)(host[0] * 1e-50)}, 1, (Tolerance){2e-7, 2e-7});
    expect_true(run, "a second run gives the same sum", host[0] == host[1]);
}

static float *zeros(Run *run, size_t count) {
    float *values = poisoned_array(run, count * sizeof *values);
    run->ops->zero(run->backend, values, count * sizeof *values);
    return values;
}

static void take_steps(Run *run, size_t count, bool adam, DType moment_type) {
    Update u = {.count = count,
                .master = random_floats(run, count, 0.1f),
                .rounded = poisoned_array(run, count * sizeof(uint16_t)),
                .mean = adam ? zeros(run, count) : NULL,
                .variance = adam ? zeros(run, count) : NULL,
                .gradient_scale = 0.3f,
                .lr = 0.05f,
                .weight_decay = 0.2f,
                .beta1 = 0.9f,
                .beta2 = 0.95f,
                .epsilon = 0.01f,
                .moment_type = moment_type,
                .seed = 7};
    for (int step = 0; step < 2; step++) {
        u.gradient = random_floats(run, count, 1);
        u.correction1 = 1 - u.beta1 * (1 - u.correction1);
        u.correction2 = 1 - u.beta2 * (1 - u.correction2);
        run->ops->update(run->backend, &u);
    }
    // A last bit of fp32 can tip a rounding to bf16, in one value out of thousands.
    Tolerance tolerance = moment_type == DTYPE_F32 ? FP32_ROUNDING : (Tolerance){3e-4, 0x1p-7};
    expect_floats(run, "master", u.master, count, tolerance);
    expect_floats(run, "gradient", u.gradient, count, EXACT);
    if (adam) expect_close(run, "mean", tensor_matrix(u.mean, moment_type, 1, (int)count), tolerance);
    if (adam) expect_close(run, "variance", tensor_matrix(u.variance, moment_type, 1, (int)count), tolerance);

    Tensor rounded = typed_tensor(run, DTYPE_BF16, 1, 1, (int)count);
    write_tensor(run, rounded, read_tensor(run, tensor_matrix(u.master, DTYPE_F32, 1, (int)count)));
    expect_identical(run, "rounded", tensor_matrix(u.rounded, DTYPE_BF16, 1, (int)count), rounded);
}

static void update_case(Run *run, const void *size) {
    take_steps(run, *(const size_t *)size, false, DTYPE_F32);
    take_steps(run, *(const size_t *)size, true, DTYPE_F32);
    take_steps(run, *(const size_t *)size, true, DTYPE_BF16);
}

void optimizer_cases(void) {
    static const size_t counts[] = {8, 5000, 2200008};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        run_case(sum_squares_case, &counts[i], "optimizer/sum_squares/%zu", counts[i]);
        run_case(update_case, &counts[i], "optimizer/update/%zu", counts[i]);
    }
}
