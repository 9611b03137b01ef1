#include <math.h>
#include <string.h>

#include "host/bind/array_module.h"
#include "host/bind/model_module.h"
#include "host/dist/world.h"
#include "host/train/micro_batches.h"
#include "host/train/route.h"

enum { MODEL = 1, ADAPTER, BATCH, OPTIONS }; // the arguments of begin
// Tables that it keeps beside them: the set of each `allowed` list, and the strings that routes point into.
enum { KNOWN_SETS = OPTIONS + 1, HELD_ROUTES };

static const HandleKind loop_handle;

// Pushes a field of the sequence, with no metamethod, so that no Lua code runs while the batch is read.
static bool has_field(lua_State *L, int sequence, const char *name) {
    lua_pushstring(L, name);
    lua_rawget(L, sequence);
    return !lua_isnil(L, -1);
}

static float read_temperature(lua_State *L, int sequence, int number) {
    if (!has_field(L, sequence, "temperature")) return 1;
    double temperature = lua_type(L, -1) == LUA_TNUMBER ? lua_tonumber(L, -1) : 0;
    if (!(temperature >= 1e-6 && temperature <= 1e6))
        bind_raisef(L, "sequence %d: temperature must be a number from 1e-6 to 1e6", number);
    return (float)temperature;
}

static int read_allowed_set(lua_State *L, MicroBatches *loop, int sequence, int number) {
    if (!has_field(L, sequence, "allowed")) return -1;
    int vocabulary = loop->model->config.vocabulary, list = lua_gettop(L), count;
    lua_pushvalue(L, list);
    lua_rawget(L, KNOWN_SETS);
    if (lua_isnumber(L, -1)) return (int)lua_tointeger(L, -1);
    const char *name = lua_pushfstring(L, "sequence %d: allowed", number);
    const int32_t *ids = bind_token_ids(L, list, name, vocabulary, &count);
    int set = allowed_sets_add(&loop->allowed, vocabulary, ids, count);
    lua_pushvalue(L, list);
    lua_pushinteger(L, set);
    lua_rawset(L, KNOWN_SETS);
    return set;
}

// A flag for each token. The first is never set, since nothing predicts it.
static const bool *read_mask(lua_State *L, int sequence, int number, int length) {
    bool *mask = bind_buffer(L, length, sizeof *mask), given = has_field(L, sequence, "mask");
    if (given && (!lua_istable(L, -1) || (int)lua_objlen(L, -1) != length))
        bind_raisef(L, "sequence %d: mask must be a list with an entry for each of its %d tokens", number,
                    length);
    double values[BIND_CHUNK];
    for (int i = 0, list = lua_gettop(L); i < length; i++) {
        if (given && i % BIND_CHUNK == 0)
            bind_read_numbers(L, list, i + 1, MIN(BIND_CHUNK, length - i), values);
        double value = given ? values[i % BIND_CHUNK] : 1;
        if (value != 0 && value != 1) bind_raisef(L, "sequence %d: mask[%d] must be 0 or 1", number, i + 1);
        mask[i] = i > 0 && value == 1;
    }
    return mask;
}

// Each entry is false, or a string of 16-bit experts, [layers, top_k].
static void read_routes(lua_State *L, MicroBatches *loop, Sequence *sequence, int number) {
    const ModelConfig *config = &loop->model->config;
    if (!config->moe.top_k) bind_raisef(L, "sequence %d has routes, but the model has no experts", number);
    if (!lua_istable(L, -1)) bind_raisef(L, "sequence %d: routes must be a list", number);
    micro_batches_add_routes(loop, sequence);
    size_t bytes = sequence->route_size * sizeof(uint16_t);
    int list = lua_gettop(L);
    lua_createtable(L, sequence->length, 0);
    for (int i = 0; i < sequence->length; lua_rawseti(L, -2, ++i)) {
        lua_rawgeti(L, list, i + 1);
        if (!lua_toboolean(L, -1)) continue;
        if (lua_type(L, -1) != LUA_TSTRING || lua_objlen(L, -1) != bytes)
            bind_raisef(L, "sequence %d: routes[%d] must be false or a string of %zu bytes", number, i + 1,
                        bytes);
        sequence->routes[i] = (const uint16_t *)lua_tostring(L, -1); // Lua aligns its strings
    }
    for (int i = 0; i < sequence->length; i++) {
        // The strings lie anywhere in Lua's heap, so the processor can't foresee the next.
        const char *later = i + 4 < sequence->length ? (const char *)sequence->routes[i + 4] : NULL;
        for (size_t at = 0; later && at < bytes; at += 64) __builtin_prefetch(later + at);
        Error error;
        if (sequence->routes[i] && !route_check(sequence->routes[i], config, &error))
            bind_raisef(L, "sequence %d: routes[%d]: %s", number, i + 1, error.message);
    }
    lua_rawseti(L, HELD_ROUTES, number);
}

// Scoring covers every token, and training the masked ones. Allowed ids restrict only masked tokens.
static void read_sequence(lua_State *L, MicroBatches *loop, int number) {
    const ModelConfig *config = &loop->model->config;
    int table = lua_gettop(L), length;
    if (!lua_istable(L, table) || !has_field(L, table, "tokens"))
        bind_raisef(L, "sequence %d must be a table with a field 'tokens'", number);
    const char *name = lua_pushfstring(L, "sequence %d: tokens", number);
    const int32_t *tokens = bind_token_ids(L, table + 1, name, config->vocabulary, &length);
    if (length < 1 || length > config->max_positions)
        bind_raisef(L,
                    "sequence %d has %d tokens, but the model takes from 1 to %d (max_position_embeddings)",
                    number, length, config->max_positions);
    const bool *mask = read_mask(L, table, number, length);
    float temperature = read_temperature(L, table, number);
    int allowed_set = read_allowed_set(L, loop, table, number);

    Sequence *sequence = micro_batches_add_sequence(loop, length);
    sequence->temperature = temperature;
    sequence->allowed_set = allowed_set;
    for (int i = 0; i < length; i++) {
        bool is_restricted = mask[i] && allowed_set >= 0;
        if (is_restricted && !allowed_sets_hold(&loop->allowed, config->vocabulary, allowed_set, tokens[i]))
            bind_raisef(L, "sequence %d: tokens[%d] is %d, which isn't among its allowed ids", number, i + 1,
                        tokens[i]);
        sequence->tokens[i] = tokens[i];
        sequence->roles[i] = is_restricted                        ? RESTRICTED_TARGET
                             : mask[i] || !loop->options.training ? TARGET
                                                                  : NOT_TARGET;
    }
    // Routes are a policy's. The base, as the KL reference, keeps to its own.
    if (loop->adapter && has_field(L, table, "routes")) read_routes(L, loop, sequence, number);
}

static int begin(lua_State *L) {
    MicroBatchOptions options = {
        .training = bind_flag_field(L, OPTIONS, "training"),
        .gradient_products = bind_flag_field(L, OPTIONS, "gradient_products"),
        .likeliest = bind_flag_field(L, OPTIONS, "likeliest"),
        .row_limit = (int)bind_integer_field(L, OPTIONS, "row_limit", 0, 1 << 24),
    };
    lua_getfield(L, OPTIONS, "recompute");
    options.recompute = lua_isnil(L, -1)       ? RECOMPUTE_IF_NEEDED
                        : lua_toboolean(L, -1) ? RECOMPUTE_ALWAYS
                                               : RECOMPUTE_NEVER;
    if (world_rank() == 0) luaL_checktype(L, BATCH, LUA_TTABLE);
    lua_settop(L, OPTIONS);
    lua_newtable(L);
    lua_newtable(L);
    void **slot = bind_new_handle(L, &loop_handle);
    lua_pushvalue(L, HELD_ROUTES);
    lua_setfenv(L, -2);
    Model *model = bind_loaded_model(L, MODEL);
    Adapter *adapter = bind_optional_adapter(L, ADAPTER, model);
    if (options.training && !adapter) bind_raisef(L, "training needs an adapter");
    MicroBatches *loop = *slot = micro_batches_create(model, adapter, options);
    for (int number = 1, top = lua_gettop(L); number <= (int)lua_objlen(L, BATCH); number++) {
        lua_rawgeti(L, BATCH, number);
        read_sequence(L, loop, number);
        lua_settop(L, top);
    }
    return 1;
}

static void push_products(lua_State *L, const GradientProducts *products, int count) {
    lua_createtable(L, 3, 0);
    Array *columns[3];
    for (int k = 0; k < 3; k++) {
        columns[k] = bind_new_array(L, count);
        lua_rawseti(L, -2, k + 1);
    }
    for (int i = 0; i < count; i++) {
        columns[0]->values[i] = products[i].logp;
        columns[1]->values[i] = products[i].cross;
        columns[2]->values[i] = products[i].entropy;
    }
}

static int forward(lua_State *L) {
    MicroBatches *loop = bind_handle(L, 1, &loop_handle);
    Error error;
    if (!micro_batches_forward(loop, &error)) bind_raise(L, &error);
    if (!loop->member_count || world_rank() > 0) return 0;
    lua_createtable(L, loop->member_count, 0);
    for (int i = 0; i < loop->member_count; i++) {
        lua_pushinteger(L, loop->members[i] + 1);
        lua_rawseti(L, -2, i + 1);
    }
    int count = loop->target_count;
    Array *logp = bind_new_array(L, count), *entropy = bind_new_array(L, count);
    for (int i = 0; i < count; i++) {
        if (!isfinite(loop->scores[i].logp)) bind_raisef(L, "the model's logits aren't finite");
        logp->values[i] = loop->scores[i].logp;
        entropy->values[i] = loop->scores[i].entropy;
    }
    if (!loop->products) return 3;
    push_products(L, loop->products, count);
    return 4;
}

static int likeliest(lua_State *L) {
    const MicroBatches *loop = bind_handle(L, 1, &loop_handle);
    int count = loop->likeliest ? loop->target_count : 0;
    Array *tokens = bind_new_array(L, count), *logp = bind_new_array(L, count);
    for (int i = 0; i < count; i++) {
        tokens->values[i] = loop->likeliest[i].token;
        logp->values[i] = loop->likeliest[i].logp;
    }
    return 2;
}

static const float *read_gradient(lua_State *L, int index, int count) {
    size_t size;
    const float *gradient = (const float *)luaL_checklstring(L, index, &size);
    if (size != count * sizeof *gradient) bind_raisef(L, "expected the gradients of %d tokens", count);
    for (int i = 0; i < count; i++)
        if (!isfinite(gradient[i]))
            bind_raisef(L, "the loss's gradient at a token doesn't fit in a 32-bit float");
    return gradient;
}

static int backward(lua_State *L) {
    MicroBatches *loop = bind_handle(L, 1, &loop_handle);
    if (!loop->options.training) bind_raisef(L, "this micro-batch loop only scores");
    int count = loop->target_count;
    const float *d_logp = read_gradient(L, 2, count), *d_entropy = read_gradient(L, 3, count);
    ScoreGradient *gradients = bind_buffer(L, count, sizeof *gradients);
    for (int i = 0; i < count; i++) gradients[i] = (ScoreGradient){d_logp[i], d_entropy[i]};
    Error error;
    if (!micro_batches_backward(loop, gradients, &error)) bind_raise(L, &error);
    return 0;
}

static void destroy(void *loop) {
    micro_batches_free(loop);
}

static const HandleKind loop_handle = {
    "micro-batch loop", destroy,
    (const luaL_Reg[]){{"forward", forward}, {"likeliest", likeliest}, {"backward", backward}, {0}}};

int bind_micro_batches_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"begin", begin}, {0}});
}
