#include "host/bind/model_module.h"
#include "host/bind/tokenizer_module.h"
#include "host/sample/sampler.h"
#include "kernels/numbers.h"

enum { SAMPLER = 1, PROMPTS, OPTIONS }; // the arguments
enum { MAX_REQUESTS = 1 << 24 };

static const HandleKind sampler_handle;

// What the bind_buffers hold lives as long as a table that stays on the stack refers to them.
static const PromptTokens *read_prompts(lua_State *L, const ModelConfig *config, int count) {
    PromptTokens *prompts = bind_buffer(L, count, sizeof *prompts);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        const char *name = lua_pushfstring(L, "prompts[%d]", i + 1);
        lua_rawgeti(L, PROMPTS, i + 1);
        prompts[i].tokens = bind_token_ids(L, -1, name, config->vocabulary, &prompts[i].length);
        if (prompts[i].length < 1 || prompts[i].length >= config->max_positions)
            bind_raisef(L,
                        "%s has %d token ids, but a prompt takes from 1 to %d (max_position_embeddings - 1)",
                        name, prompts[i].length, config->max_positions - 1);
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
        .n = (int)bind_integer_field(L, OPTIONS, "n", 1, MAX_REQUESTS / MAX(prompt_count, 1)),
        .max_tokens = (int)bind_integer_field(L, OPTIONS, "max_tokens", 1, INT32_MAX),
        .choice.temperature = (float)bind_number_field(L, OPTIONS, "temperature", 1e-6, 1e6),
        .choice.top_k = (int32_t)bind_integer_field(L, OPTIONS, "top_k", 0, INT32_MAX),
        .choice.top_p = (float)bind_number_field(L, OPTIONS, "top_p", 0, 1),
        .seed = noise_bits(bind_integer_field(L, OPTIONS, "seed", -BIND_MAX_INTEGER, BIND_MAX_INTEGER),
                           bind_integer_field(L, OPTIONS, "stream", 0, BIND_MAX_INTEGER)),
    };
    options.stops = read_stops(L, vocabulary);
    lua_getfield(L, OPTIONS, "allowed");
    if (lua_isnil(L, -1)) return options;
    options.allowed = bind_token_ids(L, -1, "allowed", vocabulary, &options.allowed_count);
    if (!options.allowed_count) bind_raisef(L, "allowed must list at least one token id");
    return options;
}

static void push_completion(lua_State *L, const Request *request) {
    int count = (int)request->tokens.count;
    lua_createtable(L, 0, 3);
    lua_createtable(L, count, 0);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, request->tokens.items[i]);
        lua_rawseti(L, -3, i + 1);
        lua_pushnumber(L, request->logp.items[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -3, "logp");
    lua_setfield(L, -2, "tokens");
    bind_set_string(L, "finish", request->stopped ? "stop" : "length");
}

static int sample(lua_State *L) {
    Sampler *sampler = bind_handle(L, SAMPLER, &sampler_handle);
    const Model *model = sampler->model;
    luaL_checktype(L, PROMPTS, LUA_TTABLE);
    int prompt_count = (int)lua_objlen(L, PROMPTS);
    SampleOptions options = read_options(L, model->config.vocabulary, prompt_count);
    const PromptTokens *prompts = read_prompts(L, &model->config, prompt_count);

    int count = prompt_count * options.n;
    Request *requests = bind_buffer(L, count, sizeof *requests);
    Error error;
    bool sampled = sampler_run(sampler, requests, prompts, prompt_count, &options, &error);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        push_completion(L, &requests[i]);
        lua_rawseti(L, -2, i + 1);
        request_free(&requests[i]);
    }
    if (!sampled) bind_raise(L, &error);
    return 1;
}

static int create(lua_State *L) {
    lua_settop(L, 2);
    void **slot = bind_new_handle(L, &sampler_handle);
    Model *model = bind_loaded_model(L, 1);
    *slot = sampler_create(model, bind_optional_adapter(L, 2, model));
    return 1;
}

static void destroy(void *sampler) {
    sampler_free(sampler);
}

static const HandleKind sampler_handle = {"model or policy", destroy,
                                          (const luaL_Reg[]){{"sample", sample}, {0}}};

int bind_sampler_module(lua_State *L) {
    lua_newtable(L);
    luaL_register(L, NULL, (const luaL_Reg[]){{"create", create}, {0}});
    return 1;
}
