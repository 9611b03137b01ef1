// From logits to log-probs, entropies and samples.
#include "kernels/cpu/context.h"

enum { SHORT_RUN = 1024 }; // ids that are summed in fp32; a whole vocabulary needs doubles

// One row's distribution, in a thread's scratch. Both arrays are padded to whole vectors.
typedef struct {
    float *scaled; // logits / temperature, and -inf for an id that isn't allowed
    float *mass;   // exp(scaled - its maximum)
    int size, padded;
} Distribution;

static size_t room_for(Tensor logits) {
    return 2 * ((size_t)logits.cols + LANES + 16); // whole vectors, and a cache line between threads
}

static Distribution scale_row(float *scratch, Tensor logits, Choices choices, int row) {
    float *own = scratch + omp_get_thread_num() * room_for(logits);
    Distribution d = {own, own + room_for(logits) / 2, logits.cols,
                      (logits.cols + LANES - 1) / LANES * LANES};
    Choice choice = choices.rows[row];
    const float *values = floats_at(logits, row, 0);
    for (int id = 0; id < d.size; id++) d.scaled[id] = values[id] / choice.temperature;
    for (int id = d.size; id < d.padded; id++) d.scaled[id] = -INFINITY;
    if (choice.allowed_set >= 0) {
        const uint32_t *allowed = choices.allowed + (size_t)choice.allowed_set * ((d.size + 31) / 32);
        for (int id = 0; id < d.size; id++)
            if (!(allowed[id / 32] >> id % 32 & 1)) d.scaled[id] = -INFINITY;
    }
    return d;
}

// Fills in the masses, and returns a Score without its token.
static Score summarize(Distribution d) {
    Floats tops = splat(-INFINITY);
    for (int id = 0; id < d.padded; id += LANES) tops = larger(load(d.scaled + id, LANES), tops);
    float top = largest(tops);

    double sum = 0, weighted = 0;
    for (int first = 0; first < d.padded; first += SHORT_RUN) {
        Floats sums = {0}, weighted_sums = {0};
        for (int id = first; id < smaller(first + SHORT_RUN, d.padded); id += LANES) {
            Floats gap = load(d.scaled + id, LANES) - top, mass = exponential(gap);
            store(d.mass + id, LANES, mass);
            sums += mass;
            weighted_sums += where(mass == 0.0f, mass, mass * gap);
        }
        sum += total(sums);
        weighted += total(weighted_sums);
    }
    return (Score){.entropy = (float)(log(sum) - weighted / sum), .log_sum = (float)(top + log(sum))};
}

static double mass_from(Distribution d, float threshold) {
    double sum = 0;
    for (int id = 0; id < d.size; id++) sum += d.scaled[id] >= threshold ? d.mass[id] : 0;
    return sum;
}

static int draw(Distribution d, Choice choice) {
    float threshold = -INFINITY;
    if (choice.top_k > 0 && choice.top_k < d.size)
        threshold = cpu_threshold(d.scaled, NULL, d.size, (float)choice.top_k);
    if (choice.top_p < 1) {
        float wanted = fmaxf((float)(choice.top_p * mass_from(d, threshold)), 1); // the likeliest id weighs 1
        threshold = fmaxf(threshold, cpu_threshold(d.scaled, d.mass, d.size, wanted));
    }
    double left = choice.uniform * mass_from(d, threshold);
    int token = 0;
    for (int id = 0; id < d.size && left >= 0; id++) {
        if (d.scaled[id] >= threshold && d.mass[id] > 0) {
            token = id;
            left -= d.mass[id];
        }
    }
    return token;
}

static void score_rows(Backend *backend, Score *scores, Tensor logits, Choices choices, bool sampling) {
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room_for(logits));
    if (!scratch) return;
    PARALLEL_FOR(4 * elements(logits))
    for (int row = 0; row < logits.rows; row++) {
        Distribution d = scale_row(scratch, logits, choices, row);
        Score score = summarize(d);
        score.token = sampling ? draw(d, choices.rows[row]) : choices.rows[row].token;
        score.logp = d.scaled[score.token] - score.log_sum;
        scores[row] = score;
    }
}

static void log_softmax(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    score_rows(backend, scores, logits, choices, false);
}

static void sample(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    score_rows(backend, scores, logits, choices, true);
}

// d logp / dz_j = [j = token] - p_j, and d entropy / dz_j = -p_j (log p_j + entropy).
static void log_softmax_backward(Backend *backend, Tensor d_logits, const ScoreGradient *gradients,
                                 const Score *scores, Tensor logits, Choices choices) {
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room_for(logits));
    if (!scratch) return;
    PARALLEL_FOR(4 * elements(logits))
    for (int row = 0; row < logits.rows; row++) {
        Distribution d = scale_row(scratch, logits, choices, row);
        float *out = floats_at(d_logits, row, 0), temperature = choices.rows[row].temperature;
        float d_logp = gradients[row].logp / temperature, d_entropy = gradients[row].entropy / temperature;
        for (int id = 0; id < d.size; id += LANES) {
            Floats logp = load(d.scaled + id, LANES) - scores[row].log_sum, p = exponential(logp);
            store(out + id, d.size - id,
                  where(p == 0.0f, p, -p * (d_logp + d_entropy * (logp + scores[row].entropy))));
        }
        out[scores[row].token] += d_logp;
    }
}

// Each gradient adds up to 0, so its entry at the token follows from the others. That keeps it accurate where
// the token is all but certain.
static GradientProducts row_products(Distribution d, Score score, float temperature) {
    d.scaled[score.token] = -INFINITY;
    double u = 0, v = 0, uu = 0, uv = 0, vv = 0; // u and v: the gradients, negated
    for (int first = 0; first < d.padded; first += SHORT_RUN) {
        Floats run_u = {0}, run_v = {0}, run_uu = {0}, run_uv = {0}, run_vv = {0};
        for (int id = first; id < smaller(first + SHORT_RUN, d.padded); id += LANES) {
            Floats logp = load(d.scaled + id, LANES) - score.log_sum, p = exponential(logp),
                   entropy_term = where(p == 0.0f, p, p * (logp + score.entropy));
            run_u += p;
            run_v += entropy_term;
            run_uu += p * p;
            run_uv += p * entropy_term;
            run_vv += entropy_term * entropy_term;
        }
        u += total(run_u), v += total(run_v);
        uu += total(run_uu), uv += total(run_uv), vv += total(run_vv);
    }
    double scale = 1 / (temperature * temperature);
    return (GradientProducts){(float)(scale * (uu + u * u)), (float)(scale * (uv + u * v)),
                              (float)(scale * (vv + v * v))};
}

static void gradient_products(Backend *backend, GradientProducts *products, const Score *scores,
                              Tensor logits, Choices choices) {
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room_for(logits));
    if (!scratch) return;
    PARALLEL_FOR(4 * elements(logits))
    for (int row = 0; row < logits.rows; row++)
        products[row] = row_products(scale_row(scratch, logits, choices, row), scores[row],
                                     choices.rows[row].temperature);
}

void cpu_add_head_ops(BackendOps *ops) {
    ops->log_softmax = log_softmax;
    ops->log_softmax_backward = log_softmax_backward;
    ops->gradient_products = gradient_products;
    ops->sample = sample;
}
