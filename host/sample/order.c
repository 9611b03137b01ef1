#include "host/sample/order.h"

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

static void merge_equal_prompts(Order *order, const PromptTokens *given, int count,
                                const SampleOptions *options, int positions) {
    NameMap seen = {0};
    Request *request = order->requests;
    for (int i = 0; i < count; i++) {
        const char *key = (const char *)given[i].tokens;
        size_t size = given[i].length * sizeof(int32_t);
        int index = name_map_get(&seen, key, size);
        if (index < 0) {
            index = order->prompt_count++;
            name_map_put(&seen, key, size, index);
            order->prompts[index] = (Prompt){copy_of(key, size, 1), given[i].length,
                                             MIN(options->max_tokens, positions - given[i].length),
                                             adapter_variant(order->adapter), order};
        }
        for (int sample = 0; sample < options->n; sample++, request++) {
            request->prompt = &order->prompts[index];
            ARRAY_PUSH(request->prompt->requests, request);
        }
    }
    name_map_free(&seen);
}

Order *order_create(const Model *model, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                    const SampleOptions *options, Share replica) {
    Order *order = NEW(Order, 1);
    int request_count = prompt_count * options->n;
    *order = (Order){
        .adapter = adapter ? adapter_retain(adapter) : NULL,
        .choice = options->choice,
        .stops = copy_stops(options->stops),
        .seed = options->seed,
        .with_likeliest = options->with_likeliest,
        .requests = NEW(Request, request_count),
        .prompts = NEW(Prompt, prompt_count),
        .request_count = request_count,
        .unfinished = request_count,
    };
    if (options->allowed_count)
        allowed_sets_add(&order->allowed, model->config.vocabulary, options->allowed, options->allowed_count);
    merge_equal_prompts(order, prompts, prompt_count, options, model->config.max_positions);
    order->first_own = share_start(replica, order->prompt_count);
    order->own_count = share_size(replica, order->prompt_count);
    return order;
}

void order_free(Order *order) {
    for (int i = 0; i < order->request_count; i++) free(order->requests[i].tokens.items);
    for (int i = 0; i < order->prompt_count; i++) {
        free((void *)order->prompts[i].tokens);
        free(order->prompts[i].requests.items);
    }
    for (int i = 0; i < order->stops.string_count; i++) free((void *)order->stops.strings[i].bytes);
    free((void *)order->stops.strings);
    free((void *)order->stops.ids);
    tokenizer_release(order->stops.tokenizer);
    free(order->allowed.words.items);
    free(order->requests);
    free(order->prompts);
    if (order->adapter) adapter_release(order->adapter);
    free(order);
}

Choice order_choice(const Order *order, const Request *request) {
    uint64_t bits = noise_bits(noise_bits(order->seed, request - order->requests), request->tokens.count);
    Choice choice = order->choice;
    choice.uniform = (float)(bits >> 40) * 0x1p-24f;
    return choice;
}
