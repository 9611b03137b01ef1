#include "host/sample/request.h"

#include <string.h>

#include "host/base/name_map.h"
#include "kernels/numbers.h"

static void *copy_of(const void *items, size_t count, size_t size) {
    void *copy = memory_zeroed(count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

static Stops copy_stops(Stops stops) {
    Text *strings = copy_of(stops.strings, stops.string_count, sizeof *strings);
    for (int i = 0; i < stops.string_count; i++)
        strings[i].bytes = copy_of(strings[i].bytes, strings[i].size, 1);
    stops.strings = strings;
    stops.ids = copy_of(stops.ids, stops.id_count, sizeof *stops.ids);
    tokenizer_retain(stops.tokenizer);
    return stops;
}

static uint64_t hash_of(PromptTokens prompt) {
    uint64_t hash = 0;
    for (int i = 0; i < prompt.length; i++) hash = hash * 0x100000001B3u + prompt.tokens[i] + 1;
    return noise_bits(hash, 0);
}

// Unless the model is exact, a row's result depends on its batch, which "auto" would leave to the clock.
static Speculate speculate_of(const Model *model, const SampleOptions *options) {
    bool is_unsafe = options->speculate == SPECULATE_AUTO && !model->device.backend->exact;
    return is_unsafe || options->max_tokens < 3 ? SPECULATE_NEVER : options->speculate;
}

// An episode's prompt borrows its history's tokens.
static Prompt prompt_of(Request *request, PromptTokens given, int max_tokens, int positions) {
    const History *history = given.history;
    int length = history ? (int)history->tokens.count : given.length;
    return (Prompt){history ? history->tokens.items : copy_of(given.tokens, length, sizeof(int32_t)),
                    length,
                    MIN(max_tokens, positions - length),
                    adapter_variant(request->adapter),
                    history ? history->hash : hash_of(given),
                    request,
                    .learned = history ? history->learned : 0};
}

static void start_turn(PromptTokens given) {
    if (!given.history->tokens.count) given.history->hash = hash_of(given);
    history_extend(given.history, given.tokens, given.length);
    given.history->is_in_use = true;
}

static void end_turn(const Sequence *sequence) {
    const Prompt *prompt = sequence->prompt;
    sequence->history->learned = prompt->learned + (prompt->learned == prompt->length) * sequence->learned;
    sequence->history->is_in_use = false;
}

static void merge_equal_prompts(Request *request, const PromptTokens *given, int count,
                                const SampleOptions *options, int positions) {
    NameMap seen = {0};
    Sequence *sequence = request->sequences;
    for (int i = 0; i < count; i++) {
        History *history = given[i].history;
        if (history) start_turn(given[i]);
        const char *key = history ? (const char *)&history->digest : (const char *)given[i].tokens;
        size_t size = history ? sizeof history->digest : given[i].length * sizeof(int32_t);
        int index = i ? name_map_get(&seen, key, size) : -1;
        if (index < 0) {
            index = request->prompt_count++;
            if (i < count - 1) name_map_put(&seen, key, size, index);
            request->prompts[index] = prompt_of(request, given[i], options->max_tokens, positions);
        }
        sequence->history = history;
        for (int sample = 0; sample < options->n; sample++, sequence++) {
            sequence->prompt = &request->prompts[index];
            ARRAY_PUSH(sequence->prompt->sequences, sequence);
        }
    }
    name_map_free(&seen);
}

Request *request_create(const Model *model, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                        const SampleOptions *options) {
    Request *request = NEW(Request, 1);
    int sequence_count = prompt_count * options->n;
    *request = (Request){
        .adapter = adapter ? adapter_retain(adapter) : NULL,
        .choice = options->choice,
        .stops = copy_stops(options->stops),
        .seed = options->seed,
        .with_likeliest = options->with_likeliest,
        .speculate = speculate_of(model, options),
        .most_drafts = options->most_drafts,
        .sequences = NEW(Sequence, sequence_count),
        .prompts = NEW(Prompt, prompt_count),
        .sequence_count = sequence_count,
        .unfinished = sequence_count,
    };
    if (options->allowed_count)
        allowed_sets_add(&request->allowed, model->config.vocabulary, options->allowed,
                         options->allowed_count);
    merge_equal_prompts(request, prompts, prompt_count, options, model->config.max_positions);
    return request;
}

void request_free(Request *request) {
    for (int i = 0; i < request->sequence_count; i++) {
        if (request->sequences[i].history) end_turn(&request->sequences[i]);
        free(request->sequences[i].tokens.items);
    }
    for (int i = 0; i < request->prompt_count; i++) {
        Prompt *prompt = &request->prompts[i];
        if (!prompt->sequences.items[0]->history) free((void *)prompt->tokens);
        free(prompt->sequences.items);
        free(prompt->running.items);
        free(prompt->waiting.items);
    }
    for (int i = 0; i < request->stops.string_count; i++) free((void *)request->stops.strings[i].bytes);
    free((void *)request->stops.strings);
    free((void *)request->stops.ids);
    tokenizer_release(request->stops.tokenizer);
    free(request->allowed.words.items);
    free(request->sequences);
    free(request->prompts);
    if (request->adapter) adapter_release(request->adapter);
    free(request);
}

Choice request_choice(const Sequence *sequence, int index) {
    const Request *request = sequence->prompt->request;
    uint64_t bits = noise_bits(noise_bits(request->seed, sequence - request->sequences), index);
    Choice choice = request->choice;
    choice.uniform = (float)(bits >> 40) * 0x1p-24f;
    return choice;
}
