// Reads the routed experts that rollout servers return. lua/types/routes.lua describes each function.
#include <openssl/evp.h>
#include <string.h>

#include "host/bind/model_module.h"
#include "host/train/route.h"

// Decodes `count` bytes of base64 from byte `first` on, and returns where they are in `buffer`, which needs
// room for four more.
static const char *decode_part(lua_State *L, char *buffer, const char *text, size_t size, size_t first,
                               size_t count) {
    size_t from = first / 3 * 4, to = (first + count + 2) / 3 * 4;
    if (to > size || EVP_DecodeBlock((unsigned char *)buffer, (const unsigned char *)text + from,
                                     (int)(to - from)) != (int)(to - from) / 4 * 3)
        bind_raisef(L, "they aren't base64");
    return buffer + first % 3;
}

static int decode_base64(lua_State *L) {
    size_t size;
    const char *text = luaL_checklstring(L, 1, &size);
    size_t count = bind_integer(L, 2, "count", 0, 1 << 20);
    lua_pushlstring(L, decode_part(L, bind_buffer(L, count + 4, 1), text, size, 0, count), count);
    return 1;
}

// An expert beyond 16 bits becomes one that no model has.
static inline void narrow(uint16_t *restrict route, const char *restrict bytes, size_t picks, size_t width) {
    for (size_t i = 0; i < picks; i++) {
        uint64_t expert = 0;
        memcpy(&expert, bytes + i * width, width);
        route[i] = (uint16_t)MIN(expert, UINT16_MAX);
    }
}

// A token at a time, so that nothing but the routes themselves leaves the cache or takes fresh pages.
static int split(lua_State *L) {
    const ModelConfig *config = &((const Model *)bind_handle(L, 1, &model_handle))->config;
    size_t size, picks = (size_t)config->layers * config->moe.top_k;
    const char *text = luaL_checklstring(L, 2, &size);
    size_t first = bind_integer(L, 3, "the header's bytes", 0, (int64_t)size);
    size_t width = bind_integer(L, 4, "an expert's bytes", 1, sizeof(uint64_t));
    int tokens = (int)bind_integer(L, 5, "tokens", 0, (int64_t)MIN(size, INT32_MAX));
    if (!picks) bind_raisef(L, "the model has no experts");
    char *buffer = bind_buffer(L, picks * width + 4, 1);
    uint16_t *route = bind_buffer(L, picks, sizeof *route);
    lua_createtable(L, tokens + 1, 0);
    for (int token = 1; token <= tokens; token++, first += picks * width) {
        const char *bytes = decode_part(L, buffer, text, size, first, picks * width);
        if (width == 1) // the servers' usual widths are constants, so that no pick costs a call
            narrow(route, bytes, picks, 1);
        else if (width == 2)
            narrow(route, bytes, picks, 2);
        else if (width == 4)
            narrow(route, bytes, picks, 4);
        else
            narrow(route, bytes, picks, width);
        Error error;
        if (!route_check(route, config, &error)) bind_raisef(L, "token %d: %s", token, error.message);
        lua_pushlstring(L, (const char *)route, picks * sizeof *route);
        lua_rawseti(L, -2, token);
    }
    return 1;
}

static int route_size(lua_State *L) {
    const ModelConfig *config = &((const Model *)bind_handle(L, 1, &model_handle))->config;
    lua_pushinteger(L, (lua_Integer)config->layers * config->moe.top_k);
    return 1;
}

int bind_routes_module(lua_State *L) {
    return bind_push_module(
        L, (const luaL_Reg[]){{"decode_base64", decode_base64}, {"split", split}, {"size", route_size}, {0}});
}
