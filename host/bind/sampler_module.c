#include "host/bind/model_module.h"
#include "host/bind/tokenizer_module.h"
#include "host/sample/sampler.h"
#include "kernels/numbers.h"

enum { SAMPLER = 1, ADAPTER, PROMPTS, OPTIONS, EPISODES }; // the arguments of submit
enum { MAX_SEQUENCES = 1 << 24 };

static const HandleKind sampler_handle;

// The history that prompt `i` goes on from. `seen` is a table of those that the request has named.
static History *read_history(lua_State *L, Scheduler *scheduler, int i, int seen) {
    lua_rawgeti(L, EPISODES, 2 * i + 1);
    lua_rawgeti(L, EPISODES, 2 * i + 2);
    int number = (int)bind_integer(L, -2, "an episode", 1, (int64_t)scheduler->histories.count + 1);
    History *history = scheduler_history(scheduler, number - 1);
    size_t known = bind_integer(L, -1, "an episode's tokens", 0, INT32_MAX);
    lua_rawgeti(L, seen, number);
    if (history->is_in_use || !lua_isnil(L, -1)) bind_raisef(L, "episode %d is in a turn already", number);
    if (!known) history_clear(history);
    if (known != history->tokens.count)
        bind_raisef(L, "episode %d has %zu tokens, not %zu", number, history->tokens.count, known);
    lua_pop(L, 2);
    lua_rawseti(L, seen, number);
    return history;
}

// The token buffers stay alive in a table that is left on the stack.
static const PromptTokens *read_prompts(lua_State *L, Sampler *sampler, int count) {
    const ModelConfig *config = &sampler->runner.model->config;
    PromptTokens *prompts = bind_buffer(L, count, sizeof *prompts);
    lua_newtable(L);
    int seen = lua_gettop(L);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        if (lua_istable(L, EPISODES)) prompts[i].history = read_history(L, &sampler->scheduler, i, seen);
        const char *name = lua_pushfstring(L, "prompts[%d]", i + 1);
        lua_rawgeti(L, PROMPTS, i + 1);
        prompts[i].tokens = bind_token_ids(L, -1, name, config->vocabulary, &prompts[i].length);
        int length = prompts[i].length + (prompts[i].history ? (int)prompts[i].history->tokens.count : 0);
        if (length < 1 || length >= config->max_positions)
            bind_raisef(L,
                        "%s has %d token ids, but a prompt takes from 1 to %d (max_position_embeddings - 1)",
                        name, length, config->max_positions - 1);
        lua_rawseti(L, -4, i + 1);
        lua_pop(L, 2);
    }
    return prompts;
}

static Stops read_stops(lua_State *L, int vocabulary) {
    Stops stops = {0};
    lua_getfield(L, OPTIONS, "stop_ids");
    stops.ids = bind_token_ids(L, -1, "stop", vocabulary, &stops.id_count);
    lua_getfield(L, OPTIONS, "stop_strings");
    int list = lua_gettop(L);
    if (!lua_istable(L, list)) bind_raisef(L, "stop_strings must be a list");
    stops.string_count = (int)lua_objlen(L, list);
    Text *strings = bind_buffer(L, stops.string_count, sizeof *strings);
    for (int i = 0; i < stops.string_count; i++) {
        lua_rawgeti(L, list, i + 1);
        if (lua_type(L, -1) != LUA_TSTRING || !lua_objlen(L, -1))
            bind_raisef(L, "a stop string can't be empty");
        strings[i].bytes = lua_tolstring(L, -1, &strings[i].size);
        lua_pop(L, 1);
    }
    stops.strings = strings;
    lua_getfield(L, OPTIONS, "tokenizer");
    if (stops.string_count) stops.tokenizer = bind_handle(L, -1, &tokenizer_handle);
    return stops;
}

static SampleOptions read_options(lua_State *L, int vocabulary, int prompt_count) {
    SampleOptions options = {
        .n = (int)bind_integer_field(L, OPTIONS, "n", 1, MAX_SEQUENCES / MAX(prompt_count, 1)),
        .max_tokens = (int)bind_integer_field(L, OPTIONS, "max_tokens", 1, INT32_MAX),
        .choice.temperature = (float)bind_number_field(L, OPTIONS, "temperature", 1e-6, 1e6),
        .choice.top_k = (int32_t)bind_integer_field(L, OPTIONS, "top_k", 0, INT32_MAX),
        .choice.top_p = (float)bind_number_field(L, OPTIONS, "top_p", 0, 1),
        .seed = noise_bits(bind_integer_field(L, OPTIONS, "seed", -BIND_MAX_INTEGER, BIND_MAX_INTEGER),
                           bind_integer_field(L, OPTIONS, "stream", 0, BIND_MAX_INTEGER)),
        .with_likeliest = bind_flag_field(L, OPTIONS, "with_likeliest"),
    };
    static const char *const modes[] = {"never", "auto", "siblings", "mtp", NULL};
    lua_getfield(L, OPTIONS, "speculate");
    options.speculate = lua_toboolean(L, -1) ? luaL_checkoption(L, -1, NULL, modes) : SPECULATE_NEVER;
    lua_getfield(L, OPTIONS, "most_drafts");
    if (!lua_isnil(L, -1)) options.most_drafts = (int)bind_integer(L, -1, "most_drafts", 1, MOST_DRAFTS);
    options.stops = read_stops(L, vocabulary);
    lua_getfield(L, OPTIONS, "allowed");
    if (lua_isnil(L, -1)) return options;
    options.allowed = bind_token_ids(L, -1, "allowed", vocabulary, &options.allowed_count);
    if (!options.allowed_count) bind_raisef(L, "allowed must list at least one token id");
    return options;
}

static int submit(lua_State *L) {
    Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    const Model *model = sampler->runner.model;
    Adapter *adapter = bind_optional_adapter(L, ADAPTER, model);
    luaL_checktype(L, PROMPTS, LUA_TTABLE);
    if (!lua_isnoneornil(L, EPISODES)) luaL_checktype(L, EPISODES, LUA_TTABLE);
    lua_settop(L, EPISODES);
    int count = (int)lua_objlen(L, PROMPTS);
    SampleOptions options = read_options(L, model->config.vocabulary, count);
    const PromptTokens *prompts = read_prompts(L, sampler, count);
    Error error;
    int64_t id = sampler_submit(sampler, adapter, prompts, count, &options, &error);
    if (!id) bind_raise(L, &error);
    lua_pushnumber(L, (double)id);
    return 1;
}

enum { SECONDS = 2, LISTS, EVENTS, REQUEST, TOKENS, LOGP }; // the stack of advance

static void push_list(lua_State *L, int table, double key) {
    lua_pushnumber(L, key);
    lua_rawget(L, table);
    luaL_checktype(L, -1, LUA_TTABLE);
}

static void append(lua_State *L, int list, int at, double value) {
    lua_pushnumber(L, value);
    lua_rawseti(L, list, at);
}

// Appends all of a sequence's draws to its lists of tokens and log-probs, while those are in the CPU's cache.
// Only a draw that Lua must act on, such as the last, also goes to EVENTS.
static void append_draws(lua_State *L, const Draw *draws, const Draw *draw, int *events) {
    push_list(L, LISTS, (double)draw->request);
    push_list(L, REQUEST, 2 * draw->sequence + 1);
    push_list(L, REQUEST, 2 * draw->sequence + 2);
    for (; draw; draw = draw->next ? draws + draw->next : NULL) {
        append(L, TOKENS, draw->count, draw->token);
        append(L, LOGP, draw->count, draw->logp);
        if (draw->ending == GOES_ON && !draw->has_likeliest && !draw->was_drafted) continue;
        const double fields[] = {(double)draw->request, draw->sequence + 1,   draw->count,      draw->ending,
                                 draw->likeliest,       draw->likeliest_logp, draw->was_drafted};
        for (size_t field = 0; field < COUNT_OF(fields); field++) append(L, EVENTS, ++*events, fields[field]);
    }
    lua_settop(L, EVENTS);
}

static int advance(lua_State *L) {
    Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    if (!lua_isnoneornil(L, LISTS)) luaL_checktype(L, LISTS, LUA_TTABLE);
    Error error;
    if (!sampler_advance(sampler, luaL_checknumber(L, SECONDS), &error)) bind_raise(L, &error);
    if (lua_isnoneornil(L, LISTS)) return 0;
    lua_settop(L, LISTS);
    lua_newtable(L);
    int events = 0;
    for (const Draw *draw = sampler->draws.items; draw < ARRAY_END(sampler->draws); draw++)
        if (!draw->follows) append_draws(L, sampler->draws.items, draw, &events);
    lua_pushinteger(L, (lua_Integer)sampler->draws.count);
    return 2;
}

static int abort_request(lua_State *L) {
    Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    if (lua_isnoneornil(L, 2))
        sampler_abort_all(sampler);
    else
        sampler_abort(sampler, bind_integer(L, 2, "request", 1, BIND_MAX_INTEGER));
    return 0;
}

static int forget(lua_State *L) {
    Scheduler *scheduler = &((Sampler *)bind_handle(L, SAMPLER, &sampler_handle))->scheduler;
    int number = (int)bind_integer(L, 2, "an episode", 1, (int64_t)scheduler->histories.count);
    if (scheduler_history(scheduler, number - 1)->is_in_use)
        bind_raisef(L, "episode %d is in a turn", number);
    scheduler_forget(scheduler, number - 1);
    return 0;
}

static int reserve(lua_State *L) {
    Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    Reservation reservation = {
        .context = (int)bind_integer_field(L, 2, "context", 2, sampler->runner.model->config.max_positions),
        .n = (int)bind_integer_field(L, 2, "n", 1, MAX_SEQUENCES),
        .cache_tokens = (int)bind_integer_field(L, 2, "cache_tokens", 1, 1 << 29),
    };
    Error error;
    if (!sampler_reserve(sampler, reservation, &error)) bind_raise(L, &error);
    return 0;
}

static int flush(lua_State *L) {
    sampler_flush(bind_handle(L, SAMPLER, &sampler_handle));
    return 0;
}

static int counts(lua_State *L) {
    const Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    lua_newtable(L);
    bind_set_number(L, "steps", (double)sampler->runner.steps);
    bind_set_number(L, "preemptions", (double)sampler->scheduler.preemptions);
    bind_set_number(L, "prompt_tokens", (double)sampler->prompt_tokens);
    bind_set_number(L, "rows", (double)sampler->rows);
    bind_set_number(L, "homes", sampler->budget.homes);
    bind_set_number(L, "home_tokens", (double)sampler->budget.size.pages * PAGE_ROWS);
    return 1;
}

static int mtp_drafts(lua_State *L) {
    const Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    lua_newtable(L);
    for (int i = 0; i < sampler->mtp_draft_count; i++) {
        lua_newtable(L);
        bind_set_number(L, "token", sampler->mtp_drafts[i].token);
        bind_set_number(L, "logp", sampler->mtp_drafts[i].logp);
        bind_set_number(L, "entropy", sampler->mtp_drafts[i].entropy);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static int create(lua_State *L) {
    lua_settop(L, 2);
    void **slot = bind_new_handle(L, &sampler_handle);
    *slot = sampler_create(bind_loaded_model(L, 1), lua_toboolean(L, 2));
    return 1;
}

static void destroy(void *sampler) {
    sampler_free(sampler);
}

static const luaL_Reg methods[] = {{"submit", submit},   {"advance", advance},       {"abort", abort_request},
                                   {"reserve", reserve}, {"flush", flush},           {"forget", forget},
                                   {"counts", counts},   {"mtp_drafts", mtp_drafts}, {0}};
static const HandleKind sampler_handle = {"model or policy", destroy, methods};

int bind_sampler_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"create", create}, {0}});
}
