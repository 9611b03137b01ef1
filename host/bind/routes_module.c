// Reads the routed experts that rollout servers return. lua/types/routes.lua describes each function.
#include <openssl/evp.h>
#include <string.h>

#include "host/bind/model_module.h"
#include "host/train/route.h"

static int decode_base64(lua_State *L) {
    size_t size;
    const char *text = luaL_checklstring(L, 1, &size);
    unsigned char *bytes = bind_buffer(L, size / 4 * 3 + 3, 1);
    int length = size > INT32_MAX ? -1 : EVP_DecodeBlock(bytes, (const unsigned char *)text, (int)size);
    if (length < 0) bind_raisef(L, "they aren't base64");
    for (size_t i = 1; i <= 2 && length > 0 && text[size - i] == '='; i++) length--; // OpenSSL counts padding
    lua_pushlstring(L, (const char *)bytes, length);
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

static int split(lua_State *L) {
    const ModelConfig *config = &((const Model *)bind_handle(L, 1, &model_handle))->config;
    size_t size, picks = (size_t)config->layers * config->moe.top_k;
    const char *bytes = luaL_checklstring(L, 2, &size);
    size_t width = bind_integer(L, 3, "an expert's bytes", 1, sizeof(uint64_t));
    if (!picks) bind_raisef(L, "the model has no experts");
    if (size % (picks * width))
        bind_raisef(L, "%zu bytes aren't whole tokens of %d layers and %d experts", size, config->layers,
                    config->moe.top_k);
    uint16_t *route = bind_buffer(L, picks, sizeof *route);
    lua_newtable(L);
    for (int token = 1; size > 0; token++, size -= picks * width, bytes += picks * width) {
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
