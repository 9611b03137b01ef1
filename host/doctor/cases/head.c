// Scores, their gradient and sampling.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "host/doctor/harness.h"

typedef struct {
    int rows, vocabulary;
} HeadCase;

// The rows cycle through three allowed sets: every id, a third of them, and only the last two.
typedef struct {
    Tensor logits;
    const float *values;
    Choice *choices;
    uint32_t *allowed;
    int words;
} Head;

static bool allows(const Head *head, int row, int id) {
    int set = head->choices[row].allowed_set;
    return set < 0 || head->allowed[set * head->words + id / 32] >> id % 32 & 1;
}

static Head draw_head(Run *run, const HeadCase *c) {
    Head head = {typed_tensor(run, DTYPE_F32, c->rows, 1, c->vocabulary), .words = (c->vocabulary + 31) / 32};
    fill_random(run, head.logits, 4);
    head.values = read_tensor(run, head.logits);
    head.allowed = host_array(run, 2 * sizeof(uint32_t) * head.words);
    for (int id = 0; id < c->vocabulary; id++) {
        head.allowed[id / 32] |= (uint32_t)(id == 0 || random_below(run, 3) == 0) << id % 32;
        head.allowed[head.words + id / 32] |= (uint32_t)(id >= c->vocabulary - 2) << id % 32;
    }
    head.choices = host_array(run, c->rows * sizeof(Choice));
    for (int r = 0; r < c->rows; r++) {
        Choice *choice = &head.choices[r];
        *choice =
            (Choice){.allowed_set = r % 3 - 1, .temperature = 0.6f + 0.4f * (float)random_below(run, 3)};
        do choice->token = random_below(run, c->vocabulary);
        while (!allows(&head, r, choice->token));
        choice->top_k = (int[]){0, 0, 1, 7, 50, 1000}[random_below(run, 6)];
        choice->top_p = (float[]){1, 1, 0.9f, 0.5f, 1e-6f}[random_below(run, 5)];
    }
    return head;
}

static Choices upload_choices(Run *run, const Head *head) {
    Choices choices = {uploaded_array(run, head->choices, head->logits.rows * sizeof(Choice))};
    choices.allowed = uploaded_array(run, head->allowed, 2 * sizeof(uint32_t) * head->words);
    return choices;
}

static Score *download_scores(Run *run, const Score *scores, int rows) {
    Score *host = host_array(run, rows * sizeof *host);
    run->ops->download(run->backend, host, scores, rows * sizeof *host);
    return host;
}

static void expect_scores(Run *run, const Score *scores, int rows) {
    const Score *host = download_scores(run, scores, rows);
    float *tokens = host_array(run, rows * sizeof(float)),
          (*numbers)[3] = host_array(run, rows * sizeof *numbers);
    for (int r = 0; r < rows; r++) {
        tokens[r] = (float)host[r].token;
        memcpy(numbers[r], (float[]){host[r].logp, host[r].entropy, host[r].log_sum}, sizeof *numbers);
    }
    expect_host_floats(run, "tokens", tokens, rows, EXACT);
    expect_host_floats(run, "logp, entropy and log_sum", *numbers, 3 * (size_t)rows, FP32_ROUNDING);
}

static void log_softmax_case(Run *run, const void *parameters) {
    const HeadCase *c = parameters;
    Head head = draw_head(run, c);
    Choices choices = upload_choices(run, &head);
    Score *scores = poisoned_array(run, c->rows * sizeof *scores);
    run->ops->log_softmax(run->backend, scores, head.logits, choices);
    expect_scores(run, scores, c->rows);

    GradientProducts *products = poisoned_array(run, c->rows * sizeof *products);
    run->ops->gradient_products(run->backend, products, scores, head.logits, choices);
    expect_floats(run, "gradient products", (const float *)products, 3 * (size_t)c->rows, FP32_ROUNDING);

    Tensor d_logits = poisoned_tensor(run, c->rows, 1, c->vocabulary);
    const ScoreGradient *gradients = (const ScoreGradient *)random_floats(run, 2 * (size_t)c->rows, 1);
    run->ops->log_softmax_backward(run->backend, d_logits, gradients, scores, head.logits, choices);
    // One element of each row holds most of the norm, so roundings don't average out.
    expect_close(run, "d_logits", d_logits, (Tolerance){BF16_ROUNDING.worst, BF16_ROUNDING.worst});
}

typedef struct {
    double mass;
    int id;
} Candidate;

static int by_falling_mass(const void *a, const void *b) {
    double left = ((const Candidate *)a)->mass, right = ((const Candidate *)b)->mass;
    return (left < right) - (left > right);
}

// How many of the sorted candidates the cuts keep. It moves top_p to the middle of the run of ties that it
// ends in, where rounding can't change the outcome.
static int apply_cuts(const Candidate *sorted, int count, Choice *choice) {
    int kept = choice->top_k && choice->top_k < count ? choice->top_k : count;
    while (kept < count && sorted[kept].mass == sorted[kept - 1].mass) kept++;
    if (choice->top_p == 1) return kept;
    double total = 0, before = 0, through = 0;
    for (int i = 0; i < kept; i++) total += sorted[i].mass;
    int end = 0;
    while (through < choice->top_p * total) {
        before = through;
        for (int first = end; end < kept && sorted[end].mass == sorted[first].mass; end++)
            through += sorted[end].mass;
    }
    if (before > 0) choice->top_p = (float)((before + through) / 2 / total);
    return end;
}

// Chooses one of the likeliest kept ids, and sets `uniform` to the middle of its share.
static void aim(Run *run, Head *head, int row, Candidate *sorted) {
    Choice *choice = &head->choices[row];
    int count = 0, vocabulary = head->logits.cols;
    for (int id = 0; id < vocabulary; id++)
        if (allows(head, row, id))
            sorted[count++] = (Candidate){
                exp((double)head->values[(size_t)row * vocabulary + id] / choice->temperature), id};
    qsort(sorted, count, sizeof *sorted, by_falling_mass);
    int kept = apply_cuts(sorted, count, choice), likely = 0;
    while (likely < kept && sorted[likely].mass > 0.1 * sorted[0].mass) likely++;
    Candidate target = sorted[random_below(run, likely)];
    double total = 0, before = 0;
    for (int i = 0; i < kept; i++) {
        total += sorted[i].mass;
        if (sorted[i].id < target.id) before += sorted[i].mass;
    }
    choice->token = target.id;
    choice->uniform = (float)((before + target.mass / 2) / total);
}

static void sample_case(Run *run, const void *parameters) {
    const HeadCase *c = parameters;
    Head head = draw_head(run, c);
    Candidate *candidates = host_array(run, c->vocabulary * sizeof *candidates);
    for (int r = 0; r < c->rows; r++) aim(run, &head, r, candidates);
    Choices choices = upload_choices(run, &head);
    size_t bytes = c->rows * sizeof(Score);
    Score *sampled = poisoned_array(run, bytes), *scored = poisoned_array(run, bytes);
    run->ops->sample(run->backend, sampled, head.logits, choices);
    run->ops->log_softmax(run->backend, scored, head.logits, choices);
    expect_scores(run, sampled, c->rows);
    expect_true(
        run, "sample picks the ids aimed at, and scores them as log_softmax does",
        !memcmp(download_scores(run, sampled, c->rows), download_scores(run, scored, c->rows), bytes));
}

static void extremes_case(Run *run, const void *parameters) {
    const HeadCase *c = parameters;
    Head head = draw_head(run, c);
    float *values = read_tensor(run, head.logits);
    for (int r = 0; r < c->rows; r++) {
        head.choices[r].uniform = r % 2 ? nextafterf(1, 0) : 0;
        if (r >= c->rows / 2) values[(size_t)r * c->vocabulary + head.choices[r].token] = NAN;
    }
    write_tensor(run, head.logits, values);
    Score *scores = poisoned_array(run, c->rows * sizeof *scores);
    run->ops->sample(run->backend, scores, head.logits, upload_choices(run, &head));
    const Score *host = download_scores(run, scores, c->rows);
    for (int r = 0; r < c->rows; r++) {
        expect_true(run, "the token is in the vocabulary",
                    host[r].token >= 0 && host[r].token < c->vocabulary);
        expect_true(run, "logp is NaN after a NaN logit, and finite otherwise",
                    r >= c->rows / 2 ? isnan(host[r].logp) : isfinite(host[r].logp));
    }
}

static void feed_case(Run *run, const void *parameters) {
    const HeadCase *c = parameters;
    Score *scores = host_array(run, c->rows * sizeof *scores);
    int32_t *sources = host_array(run, c->rows * sizeof *sources);
    for (int r = 0; r < c->rows; r++) {
        scores[r].token = random_below(run, c->vocabulary);
        sources[r] = r % 3 ? random_below(run, c->rows) : -1;
    }
    int32_t *tokens = uploaded_array(run, sources, c->rows * sizeof *tokens);
    run->ops->feed_tokens(
        run->backend, tokens, c->rows, uploaded_array(run, sources, c->rows * sizeof *sources),
        uploaded_array(run, scores, c->rows * sizeof *scores), c->vocabulary / 3, c->vocabulary / 3);
    expect_ints(run, "tokens", tokens, c->rows);
}

void head_cases(void) {
    const HeadCase cases[] = {{1, 5},      {60, 33},     {2000, 259}, {90, 8193},
                              {40, 49152}, {16, 154880}, {9, 262147}, {3, 1100003}};
    for (const HeadCase *c = cases; c < cases + COUNT_OF(cases); c++) {
        run_case(log_softmax_case, c, "log_softmax %d x %d", c->rows, c->vocabulary);
        run_case(sample_case, c, "sample %d x %d", c->rows, c->vocabulary);
    }
    run_case(feed_case, &(HeadCase){300, 30}, "feed_tokens");
    run_case(extremes_case, &(HeadCase){48, 5001}, "sample at the ends of the range, and from NaN logits");
}
