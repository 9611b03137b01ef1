#include "host/sample/load.h"

#include "host/sample/cache.h"

// A step of prefill holds up every request that is decoding, so a server's are this many times shorter.
enum { SERVED_CHUNKS = 4 };

enum { DRAFT_STATES = 32, SERVED_TOKENS_PER_STATE = 1024 };

// The recurrent states to ask for: one and a snapshot for each running sequence, and a snapshot for each
// prompt.
static int states_for(const Model *model, size_t sequences, size_t prompts, bool with_drafts) {
    if (!cache_state_bytes(model)) return 0;
    size_t running = MIN(sequences, (size_t)model->device.head_rows);
    return (int)(2 * running + MIN(prompts, running) + 1 +
                 (with_drafts ? MIN(running * MOST_DRAFTS, DRAFT_STATES) : 0));
}

bool reservation_holds(Reservation reservation, const Request *request) {
    for (int i = 0; reservation.context && i < request->prompt_count; i++) {
        const Prompt *prompt = &request->prompts[i];
        if (prompt->length + prompt->max_tokens > reservation.context ||
            prompt->sequences.count > (size_t)reservation.n)
            return false;
    }
    return true;
}

static Load load_of_reservation(const Model *model, int homes, Reservation reservation) {
    size_t places = model->device.head_rows;
    return (Load){.sequences = places + reservation.n,
                  .largest_group = reservation.n,
                  .prefill_rows = model->device.batch_rows / 2 / SERVED_CHUNKS,
                  .keys = reservation.context,
                  .allowed_words = model->mesh.sequences.count * places * (model->config.vocabulary / 32 + 1),
                  .with_likeliest = true,
                  .with_drafts = true,
                  .homes = homes,
                  .likely_pages = pages_for(reservation.cache_tokens) / homes / 2,
                  .least_pages = pages_for(reservation.context),
                  .most_pages = pages_for((reservation.cache_tokens - 1) / homes + 1),
                  .states = states_for(
                      model, reservation.cache_tokens / SERVED_TOKENS_PER_STATE + reservation.n, 1, true),
                  .remedy = "lower context="};
}

// The cache need only hold the longest prompt. It would like to hold the longest outcome of as many
// sequences as can run at once.
static Load load_of_requests(const Model *model, int homes, Request *const *requests, size_t count) {
    Load load = {.homes = homes, .may_grow = true, .remedy = "lower max_tokens or shorten the prompts"};
    int64_t pages = 0, group_pages = 0, prompt_pages = 0, places = model->device.head_rows / homes;
    size_t prompts = 0;
    int64_t all_homes = (int64_t)model->mesh.sequences.count * homes;
    for (size_t i = 0; i < count; i++) {
        const Request *request = requests[i];
        load.sequences += request->sequence_count;
        prompts += request->prompt_count;
        load.allowed_words += request->allowed.words.count;
        load.with_drafts |= request->speculate != SPECULATE_NEVER;
        load.with_likeliest |= request->with_likeliest;
        for (const Prompt *p = request->prompts; p < request->prompts + request->prompt_count; p++) {
            int keys = p->length + p->max_tokens - 1; // the last token never enters the cache
            int64_t own = p->max_tokens > 1 ? pages_for(keys) - p->length / PAGE_ROWS : 0;
            int64_t group = pages_for(p->length) + MIN((int64_t)p->sequences.count, places) * own;
            pages += group;
            prompt_pages += pages_for(p->length);
            group_pages = MAX(group_pages, group);
            load.prefill_rows += keys;
            load.largest_group = MAX(load.largest_group, p->sequences.count);
            load.keys = MAX(load.keys, (size_t)keys);
            load.least_pages = MAX(load.least_pages, pages_for(p->length));
        }
    }
    load.likely_pages = (prompt_pages + pages) / 2 / all_homes;
    pages = MIN(pages, pages / all_homes + group_pages); // groups don't divide evenly
    load.most_pages = (int)MIN(MIN(pages, places * pages_for((int)load.keys)), INT32_MAX);
    load.states = states_for(model, MIN(load.sequences, load.sequences / all_homes + load.largest_group),
                             prompts, load.with_drafts);
    load.likely_pages = MIN(load.likely_pages, load.most_pages);
    return load;
}

void load_add_waiting_episodes(Load *load, const Model *model, History *const *histories, size_t count) {
    int64_t pages = 0, episodes = 0, all_homes = (int64_t)model->mesh.sequences.count * load->homes;
    for (size_t i = 0; i < count; i++) {
        if (!histories[i] || histories[i]->is_in_use) continue;
        pages += pages_for((int)histories[i]->tokens.count);
        episodes++;
    }
    load->most_pages = (int)MIN(load->most_pages + pages / all_homes, INT32_MAX);
    if (load->states) load->states += (int)(MIN(episodes / all_homes, model->device.head_rows) * 2);
}

static void add_adapter(Load *load, Adapter *adapter) {
    for (size_t i = 0; i < load->adapters.count; i++)
        if (load->adapters.items[i] == adapter) return;
    ARRAY_PUSH(load->adapters, adapter);
}

bool load_borrow(const Load *load) {
    bool has_lent = false;
    for (size_t i = 0; i < load->adapters.count; i++)
        has_lent |= load->adapters.items[i] && adapter_lend(load->adapters.items[i]);
    return has_lent;
}

// Dividing the cache by tokens adds two collectives to each layer, so the adapters' memory is tried first.
static bool is_worth_dividing(Model *model, const Load *load) {
    if (model->mesh.sizes.kv || load->homes > 1 || !model_can_divide_cache(model)) return false;
    size_t bytes = (size_t)load->likely_pages * PAGE_ROWS * model_state_bytes(model, STATE_PER_TOKEN);
    if (bytes <= workspace_room(&model->device)) return false;
    return !load_borrow(load) || bytes > workspace_room(&model->device);
}

Load load_of(Model *model, int homes, Reservation reservation, Request *const *requests, size_t count) {
    homes = MAX(homes, model->mesh.sizes.kv);
    Load load = reservation.context ? load_of_reservation(model, homes, reservation)
                                    : load_of_requests(model, homes, requests, count);
    if (model->window) // a step's prefill borrows pages for all its rows
        load.states += pages_for((int)MIN(load.prefill_rows, (size_t)model->device.batch_rows / 2)) /
                       window_share(model->window);
    for (size_t i = 0; i < count; i++) add_adapter(&load, requests[i]->adapter);
    if (!count) add_adapter(&load, NULL);
    if (!is_worth_dividing(model, &load)) return load;
    free(load.adapters.items);
    return load_of(model, model->mesh.sizes.tp, reservation, requests, count);
}
