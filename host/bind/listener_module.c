// The native half of lua/qhost/serve. lua/types/listener.lua describes each function.
#include <errno.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>

#include "host/bind/bind.h"
#include "host/io/listener.h"

enum { LISTENER = 1, REQUEST }; // the methods' first arguments
enum { MOST_FIELDS = 8 };

static const HandleKind listener_handle;

static Listener *listener_of(lua_State *L) {
    return bind_handle(L, LISTENER, &listener_handle);
}

static int64_t request_of(lua_State *L) {
    return bind_integer(L, REQUEST, "request", 1, BIND_MAX_INTEGER);
}

static int poll_events(lua_State *L) {
    static const char *const kinds[] = {"head", "data", "end", "gone"};
    const RequestEvent *events;
    size_t count;
    bool had_work = listener_poll(listener_of(L), MAX(luaL_checknumber(L, 2), 0), &events, &count);
    lua_createtable(L, (int)count, 0);
    for (size_t i = 0; i < count; i++) {
        lua_createtable(L, 0, 3);
        bind_set_string(L, "kind", kinds[events[i].kind]);
        bind_set_number(L, "request", (double)events[i].request);
        bind_set_bytes(L, "bytes", events[i].bytes.items, events[i].bytes.count);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_pushboolean(L, had_work);
    return 2;
}

static int read_body(lua_State *L) {
    listener_read_body(listener_of(L), request_of(L));
    return 0;
}

static int respond(lua_State *L) {
    enum { STATUS = 3, HEADERS, BODY };
    size_t size = 0;
    const char *body = luaL_optlstring(L, BODY, NULL, &size);
    luaL_checktype(L, HEADERS, LUA_TTABLE);
    HeaderField fields[MOST_FIELDS];
    int count = 0;
    for (lua_pushnil(L); lua_next(L, HEADERS); lua_pop(L, 1)) {
        if (count == MOST_FIELDS || lua_type(L, -2) != LUA_TSTRING || lua_type(L, -1) != LUA_TSTRING)
            bind_raisef(L, "headers are at most %d strings, by name", MOST_FIELDS);
        fields[count++] = (HeaderField){lua_tostring(L, -2), lua_tostring(L, -1)};
    }
    listener_respond(listener_of(L), request_of(L), (int)bind_integer(L, STATUS, "status", 200, 599), fields,
                     count, body, size);
    return 0;
}

static int write_body(lua_State *L) {
    size_t size;
    const char *bytes = luaL_checklstring(L, 3, &size);
    listener_write(listener_of(L), request_of(L), bytes, size, lua_toboolean(L, 4));
    return 0;
}

static int backlog(lua_State *L) {
    lua_pushnumber(L, (double)listener_backlog(listener_of(L), request_of(L)));
    return 1;
}

static int hang_up(lua_State *L) {
    listener_hang_up(listener_of(L), request_of(L));
    return 0;
}

static int open_listener(lua_State *L) {
    ListenerOptions options = {
        .host = luaL_checkstring(L, 1),
        .port = (int)bind_integer_field(L, 2, "port", 0, 65535),
        .loopback_only = bind_flag_field(L, 2, "loopback_only"),
        .connections = (int)bind_integer_field(L, 2, "connections", 1, 1 << 16),
        .idle_seconds = (int)bind_integer_field(L, 2, "idle_seconds", 1, 1 << 20),
    };
    void **slot = bind_new_handle(L, &listener_handle);
    Error error;
    if (!(*slot = listener_open(options, &error))) bind_raise(L, &error);
    lua_pushinteger(L, listener_port(*slot));
    return 2;
}

// Compares their hashes in constant time, so that timing reveals not even a length.
static int secrets_match(lua_State *L) {
    unsigned char hashes[2][SHA256_DIGEST_LENGTH];
    for (int i = 0; i < 2; i++) {
        size_t size;
        const char *secret = luaL_checklstring(L, i + 1, &size);
        SHA256((const unsigned char *)secret, size, hashes[i]);
    }
    lua_pushboolean(L, CRYPTO_memcmp(hashes[0], hashes[1], sizeof *hashes) == 0);
    return 1;
}

static int real_path(lua_State *L) {
    size_t size;
    const char *path = luaL_checklstring(L, 1, &size);
    char resolved[PATH_MAX];
    lua_pushstring(L, strlen(path) == size ? realpath(path, resolved) : NULL);
    return 1;
}

static int make_private_folder(lua_State *L) {
    const char *prefix = luaL_checkstring(L, 1);
    size_t size = strlen(prefix) + sizeof "XXXXXX";
    char *path = bind_buffer(L, size, 1);
    snprintf(path, size, "%sXXXXXX", prefix);
    if (!mkdtemp(path)) bind_raisef(L, "can't make a folder at %s: %s", prefix, strerror(errno));
    lua_pushstring(L, path);
    return 1;
}

static void destroy(void *listener) {
    listener_close(listener);
}

static const luaL_Reg methods[] = {{"poll", poll_events},
                                   {"read_body", read_body},
                                   {"respond", respond},
                                   {"write", write_body},
                                   {"backlog", backlog},
                                   {"hang_up", hang_up},
                                   {0}};
static const HandleKind listener_handle = {"listener", destroy, methods};

int bind_listener_module(lua_State *L) {
    static const luaL_Reg functions[] = {{"open", open_listener},
                                         {"secrets_match", secrets_match},
                                         {"real_path", real_path},
                                         {"make_private_folder", make_private_folder},
                                         {0}};
    return bind_push_module(L, functions);
}
