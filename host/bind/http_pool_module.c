// The native half of lua/qhost/http.lua. lua/types/http_pool.lua describes each function.
#include <string.h>

#include "host/bind/bind.h"
#include "host/io/http_pool.h"

enum { POOL = 1, CALL };
enum { MAX_SECONDS = 2000000 }; // libcurl counts milliseconds in an int

static const HandleKind pool_kind;

// A string field of the request, whose table keeps it alive. Without `size`, it must hold no NUL.
static const char *string_field(lua_State *L, const char *key, size_t *size) {
    size_t length = 0;
    lua_getfield(L, CALL, key);
    const char *bytes = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, &length) : NULL;
    if (!bytes && !lua_isnil(L, -1)) bind_raisef(L, "a request's %s must be a string", key);
    if (bytes && !size && strlen(bytes) != length) bind_raisef(L, "a request's %s holds a NUL byte", key);
    if (size) *size = length;
    lua_pop(L, 1);
    return bytes;
}

static int pool_start(lua_State *L) {
    HttpPool *pool = bind_handle(L, POOL, &pool_kind);
    HttpCall call = {
        .id = bind_integer_field(L, CALL, "id", 0, BIND_MAX_INTEGER),
        .lane = (int)bind_integer_field(L, CALL, "lane", 0, HTTP_POOL_LANES - 1),
        .delay = bind_number_field(L, CALL, "delay", 0, MAX_SECONDS),
        .timeout = bind_number_field(L, CALL, "timeout", 0.001, MAX_SECONDS),
        .stall_seconds = (int)bind_integer_field(L, CALL, "stall_timeout", 0, MAX_SECONDS),
        .max_reply_size = bind_integer_field(L, CALL, "max_reply_bytes", 0, BIND_MAX_INTEGER),
    };
    call.method = string_field(L, "method", NULL);
    call.url = string_field(L, "url", NULL);
    call.token = string_field(L, "token", NULL);
    call.content_type = string_field(L, "content_type", NULL);
    call.body = string_field(L, "body", &call.body_size);
    call.body_path = string_field(L, "file", NULL);
    call.download_path = string_field(L, "download", NULL);
    if (!call.url) bind_raisef(L, "a request needs a url");
    Error error;
    if (!http_pool_start(pool, &call, &error)) bind_raise(L, &error);
    return 0;
}

static int pool_cancel(lua_State *L) {
    http_pool_cancel(bind_handle(L, POOL, &pool_kind), bind_integer(L, 2, "id", 0, BIND_MAX_INTEGER));
    return 0;
}

static int pool_next(lua_State *L) {
    static const char *const outcomes[] = {"answered", "broke off", "timed out", "too large", "unsendable"};
    HttpPool *pool = bind_handle(L, POOL, &pool_kind);
    double seconds = luaL_checknumber(L, 2);
    luaL_argcheck(L, seconds >= 0 && seconds <= MAX_SECONDS, 2, "out of range");
    HttpReply reply;
    if (!http_pool_next(pool, seconds, &reply)) return 0;
    lua_newtable(L);
    bind_set_number(L, "id", (double)reply.id);
    bind_set_number(L, "status", reply.status);
    bind_set_number(L, "retry_after", reply.retry_after);
    bind_set_string(L, "outcome", outcomes[reply.outcome]);
    bind_set_bytes(L, "body", reply.body, reply.body_size);
    bind_set_bytes(L, "headers", reply.headers, reply.headers_size);
    if (reply.redirect) bind_set_string(L, "redirect", reply.redirect);
    return 1;
}

static void pool_destroy(void *pool) {
    http_pool_close(pool);
}

static const luaL_Reg methods[] = {{"start", pool_start}, {"cancel", pool_cancel}, {"next", pool_next}, {0}};
static const HandleKind pool_kind = {"HTTP pool", pool_destroy, methods};

static int pool_open(lua_State *L) {
    int lane_limit = (int)bind_integer(L, 1, "max_in_flight", 1, INT32_MAX);
    Error error;
    void **slot = bind_new_handle(L, &pool_kind);
    *slot = http_pool_open(lane_limit, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

int bind_http_pool_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"open", pool_open}, {0}});
}
