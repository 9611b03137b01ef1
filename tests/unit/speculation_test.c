// Runs the sampler on a simulated GPU with a simulated clock, and compares "auto" with plain decoding. The
// linker sends the clock, the passes and the table of n-grams through this file.
#include <time.h>

#include "host/sample/sampler.h"
#include "host/weights/load.h"
#include "tests/unit/check.h"
#include "tests/unit/description.h"

enum { VOCABULARY = 64, STOP = 0, GROUP = 8, PROMPT_TOKENS = 48, MOST_PROMPTS = 128, MOST_ROWS = 2048 };

// In seconds.
typedef struct {
    double step, row;         // on the device
    double host_row, capture; // on the host
    double lookup;            // in the table
    int layers;               // beside an MTP layer, or 0 without one
} Machine;

typedef struct {
    Machine machine;
    int sequences, rollouts, max_tokens;
    float sure;       // the share of tokens that nearly settle the next
    float other_sure; // that of a second request, which has half the prompts; or 0 for no such request
    bool never_stops;
    double slice, pause; // of sampling, and between those
    double suspension;   // in the first rollout's upkeep
} Work;

struct Graph {
    Passes passes;
    StepMemory memory;
};

struct Download {
    double ready;
    size_t bytes;
    char reports[];
};

static Machine machine;
static double now, device_free, suspension;
static Graph *capture;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void __real_ngrams_test(Ngrams *, const Sequence *, int);
void __real_ngrams_learn(Ngrams *, const Sequence *, int);
Drafts __real_ngrams_draft(const Ngrams *, const Sequence *, int, float);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    *time = (struct timespec){(time_t)now, (long)((now - (double)(time_t)now) * 1e9)};
    return 0;
}

void __wrap_ngrams_test(Ngrams *ngrams, const Sequence *sequence, int position) {
    now += machine.lookup + suspension;
    suspension = 0;
    __real_ngrams_test(ngrams, sequence, position);
}

void __wrap_ngrams_learn(Ngrams *ngrams, const Sequence *sequence, int position) {
    now += machine.lookup;
    __real_ngrams_learn(ngrams, sequence, position);
}

Drafts __wrap_ngrams_draft(const Ngrams *ngrams, const Sequence *sequence, int most, float least_chance) {
    Drafts drafts = __real_ngrams_draft(ngrams, sequence, most, least_chance);
    now += machine.lookup * (1 + drafts.count);
    return drafts;
}

static int32_t successor(int32_t token) {
    return 1 + (token * 20 + 7) % (VOCABULARY - 1);
}

// `top_p` stands for the share of sure tokens. A sample stops after 200 tokens on average.
static int32_t next_token(int32_t token, Choice choice) {
    if (choice.uniform < 0.005f) return STOP;
    if ((float)token < choice.top_p * VOCABULARY && choice.uniform < 0.95f) return successor(token);
    return 1 + (int32_t)(choice.uniform * 0x1p24f) % (VOCABULARY - 1);
}

static void run_step(const Passes *p, const StepMemory *memory) {
    static int32_t drawn[MOST_ROWS], tokens[MOST_ROWS];
    for (int row = 0; p->shape.mtp_drafts && row < p->shape.drafting.rows; row++)
        for (int i = 0, token = drawn[p->state_rows[row]]; i < p->shape.mtp_drafts; i++)
            token = memory->report[first_draft_slot(p->shape) + i * p->shape.drafting.rows + row].token =
                successor(token);
    for (int i = 0; i < p->draws.count; i++) {
        int32_t row = p->draws.rows[i], source = p->trunk.sources[row];
        tokens[i] = source < 0 ? p->trunk.pass.tokens[row] : memory->report[source].token;
    }
    for (int i = 0; i < p->draws.count; i++)
        p->draws.scores[i] = (Score){drawn[i] = next_token(tokens[i], p->draws.choices.rows[i])};

    double seconds = machine.step + machine.row * p->shape.rows.rows;
    if (p->shape.with_mtp) seconds *= 1 + (1 + 3.0 * p->shape.mtp_drafts) / machine.layers;
    now += machine.host_row * (p->shape.rows.rows + 100) * (draw(0, 100) ? 1 : 10);
    device_free = MAX(device_free, now) + seconds * draw(97, 103) / 100;
}

void __wrap_passes_run(Passes *passes, const StepMemory *memory) {
    if (passes->trunk.pass.device->in_dry_run) return;
    if (capture) {
        *capture = (Graph){*passes, *memory};
    } else {
        run_step(passes, memory);
        now += machine.capture / 4;
    }
}
// NOLINTEND(bugprone-reserved-identifier)

static void begin_capture(Backend *backend) {
    (void)backend;
    capture = NEW(Graph, 1);
}

static const char *end_capture(Backend *backend, Graph **graph) {
    (void)backend;
    *graph = capture;
    capture = NULL;
    now += machine.capture;
    return NULL;
}

static void launch_graph(Backend *backend, Graph *graph) {
    (void)backend;
    run_step(&graph->passes, &graph->memory);
}

static void release_graph(Backend *backend, Graph *graph) {
    (void)backend;
    free(graph);
}

static Download *start_download(Backend *backend, const void *memory, size_t bytes) {
    (void)backend;
    Download *download = memory_zeroed(1, sizeof *download + bytes);
    *download = (Download){device_free, bytes};
    memcpy(download->reports, memory, bytes);
    return download;
}

static const char *finish_download(Backend *backend, void *host, Download *download) {
    (void)backend;
    now = MAX(now, download->ready);
    memcpy(host, download->reports, download->bytes);
    free(download);
    return NULL;
}

static Model *open_model(void) {
    static BackendOps ops;
    Error error;
    Model *model = declare_sized((Sizes){VOCABULARY, 1, 1, 32}, &error);
    if (!model || !device_open(&model->device, "cpu", &error) ||
        !model_allocate(model, &(WeightSource){.seed = 1}, mesh_place((Parallel){1, 1, 1, 1}, 0), &error))
        exit((puts(error.message), 1));
    ops = *model->device.backend->ops;
    ops.start_download = start_download;
    ops.finish_download = finish_download;
    ops.begin_capture = begin_capture;
    ops.end_capture = end_capture;
    ops.launch_graph = launch_graph;
    ops.release_graph = release_graph;
    model->device.backend->ops = &ops;
    model->device.backend->exact = true;
    model->device.batch_rows = 16384;
    model->device.head_rows = 1024;
    return model;
}

typedef struct {
    double seconds;
    int64_t tokens, accepted;
    uint64_t digest; // of the samples
} Outcome;

static void submit(Sampler *sampler, const Work *work, int count, float sure, int seed, Speculate speculate) {
    static int32_t tokens[MOST_PROMPTS][PROMPT_TOKENS];
    PromptTokens prompts[MOST_PROMPTS];
    for (int i = 0; i < count; i++) {
        for (int at = 0; at < PROMPT_TOKENS; at++)
            tokens[i][at] = (int32_t)(noise_bits(seed, i * PROMPT_TOKENS + at) % VOCABULARY);
        prompts[i] = (PromptTokens){tokens[i], PROMPT_TOKENS};
    }
    SampleOptions options = {MIN(work->sequences, GROUP),
                             work->max_tokens,
                             {.top_p = sure},
                             .stops = {&(int32_t){STOP}, !work->never_stops},
                             .seed = seed,
                             .speculate = speculate};
    CHECK(sampler_submit(sampler, NULL, prompts, count, &options, &(Error){0}));
}

static void roll_out(Sampler *sampler, const Work *work, int rollout, Speculate speculate, Outcome *outcome) {
    int prompts = MAX(work->sequences / GROUP, 1), others = work->other_sure ? prompts / 2 : 0;
    double began = now;
    submit(sampler, work, prompts - others, work->sure, 2 * rollout, speculate);
    if (others) submit(sampler, work, others, work->other_sure, 2 * rollout + 1, speculate);
    while (sampler->requests.count) {
        CHECK(sampler_advance(sampler, work->slice ? work->slice : 0.1, &(Error){0}));
        for (const Draw *d = sampler->draws.items; d < ARRAY_END(sampler->draws); d++) {
            outcome->digest += noise_bits(d->request << 32 | d->sequence << 16 | d->count, d->token);
            outcome->accepted += d->was_drafted;
        }
        outcome->tokens += (int64_t)sampler->draws.count;
        now += work->pause + 1e-7 * (double)sampler->draws.count;
    }
    outcome->seconds += now - began;
    now += 1; // to train
}

// Runs the kinds of work one after another on one sampler, and gives the last one's outcome.
static Outcome simulate(const Work *works, int count, Speculate speculate) {
    Model *model = open_model();
    int blocks = model->trunk.count;
    machine = works->machine;
    suspension = works->suspension;
    if (machine.layers) model->trunk.count = machine.layers, model->mtp.stack.count = 1; // no pass reads them
    Sampler *sampler = sampler_create(model, true);
    Outcome outcome = {0};
    for (int i = 0, rollout = 0; i < count; i++) {
        outcome = (Outcome){0};
        for (int end = rollout + works[i].rollouts; rollout < end; rollout++)
            roll_out(sampler, &works[i], rollout, speculate, &outcome);
    }
    sampler_free(sampler);
    model->trunk.count = blocks, model->mtp.stack.count = 0;
    model_release(model);
    return outcome;
}

static void check_speed(const char *name, double least, const Work *works, int count) {
    Outcome plain = simulate(works, count, SPECULATE_NEVER), drafted = simulate(works, count, SPECULATE_AUTO);
    printf("%.3f of plain decoding's speed, at %.2f tokens a step, over %.0f s: %s\n",
           plain.seconds / drafted.seconds, (double)plain.tokens / (double)(plain.tokens - drafted.accepted),
           plain.seconds, name);
    CHECK(drafted.digest == plain.digest && drafted.tokens == plain.tokens);
    CHECK(plain.seconds / drafted.seconds >= least);
}

#define CHECK_SPEED(name, least, ...)                                                                        \
    check_speed(name, least, (Work[]){__VA_ARGS__}, COUNT_OF(((Work[]){__VA_ARGS__})))

int main(void) {
    const Machine small = {2e-3, 4e-6, 6e-7, 8e-3, 4e-7}, slow_table = {2e-3, 4e-6, 6e-7, 8e-3, 1e-5},
                  slow_host = {2e-3, 4e-6, 1.5e-5, 8e-3, 4e-7}, slow_capture = {2e-3, 4e-6, 6e-7, 0.1, 4e-7},
                  busy = {1e-3, 1e-3, 6e-7, 8e-3, 4e-7}, large = {8e-3, 1.5e-4, 6e-7, 2e-2, 4e-7, 60},
                  shallow = {2e-3, 4e-6, 6e-7, 8e-3, 4e-7, 8};
    const double safe = 0.97; // over enough time to repay what "auto" may borrow
    CHECK_SPEED("1,024 sequences, useless drafts", safe, {small, 1024, 3, 384, 0});
    CHECK_SPEED("1,024 sequences, poor drafts", safe, {small, 1024, 3, 384, 0.2f});
    CHECK_SPEED("1,024 sequences, fair drafts", safe, {small, 1024, 4, 384, 0.5f});
    CHECK_SPEED("1,024 sequences, good drafts", safe, {small, 1024, 4, 384, 0.9f});
    CHECK_SPEED("128 sequences, fair drafts", 1.4, {small, 128, 12, 384, 0.5f});
    CHECK_SPEED("16 sequences, useless drafts", safe, {small, 16, 12, 384, 0});
    CHECK_SPEED("16 sequences, fair drafts", 2, {small, 16, 12, 384, 0.5f});
    CHECK_SPEED("the same after useless ones", 2, {small, 16, 12, 384, 0}, {small, 16, 12, 384, 0.5f});
    CHECK_SPEED("the same a while after an hour's sleep", 2, {small, 16, 80, 384, 0.5f, .suspension = 3600},
                {small, 16, 12, 384, 0.5f});
    CHECK_SPEED("useless ones after good ones", safe, {small, 16, 12, 384, 0.9f}, {small, 16, 6, 384, 0});
    CHECK_SPEED("one sequence, sure drafts", 2.5, {small, 1, 12, 384, 1});
    CHECK_SPEED("a slow table", safe, {slow_table, 128, 12, 384, 0.5f});
    CHECK_SPEED("a host as slow as the device", safe, {slow_host, 32, 16, 384, 0.4f});
    CHECK_SPEED("a caller as slow as the device", safe,
                {small, 16, 16, 384, 0.3f, .slice = 1e-9, .pause = 2e-3});
    CHECK_SPEED("slow captures", safe, {slow_capture, 128, 48, 384, 0.3f});
    CHECK_SPEED("every row takes its time", safe, {busy, 64, 4, 384, 0.7f});
    CHECK_SPEED("drafts for half, which then wait for the rest", safe, {small, 128, 12, 256, 1, 0.01f, true});
    CHECK_SPEED("a good MTP layer", 2, {large, 16, 6, 384, 0.9f});
    CHECK_SPEED("a useless MTP layer", safe, {large, 16, 12, 384, 0});
    CHECK_SPEED("a useless MTP layer on few others", safe, {shallow, 16, 40, 384, 0});
    return check_status();
}
