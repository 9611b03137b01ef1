// The socket of `qhost attach`. lua/types/socket.lua describes each function.
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/bind/bind.h"
#include "host/bind/interrupt_module.h"
#include "host/io/local_socket.h"

enum { RECEIVE_BYTES = 1 << 16, LOOK_INSTRUCTIONS = 50 };
static const double LOOK_SECONDS = 0.01;

static const HandleKind socket_kind;

static int descriptor_at(lua_State *L, int index) {
    return ((LocalSocket *)bind_handle(L, index, &socket_kind))->descriptor;
}

static int open_with(lua_State *L, LocalSocket *(*open_socket)(const char *, const char *, Error *)) {
    const char *folder = luaL_checkstring(L, 1), *name = luaL_checkstring(L, 2);
    void **slot = bind_new_handle(L, &socket_kind);
    Error error;
    *slot = open_socket(folder, name, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int socket_listen(lua_State *L) {
    return open_with(L, local_socket_listen);
}

static int socket_connect(lua_State *L) {
    return open_with(L, local_socket_connect);
}

static int socket_accept(lua_State *L) {
    const LocalSocket *listener = bind_handle(L, 1, &socket_kind);
    void **slot = bind_new_handle(L, &socket_kind);
    *slot = local_socket_accept(listener);
    return *slot != NULL;
}

static int socket_send(lua_State *L) {
    size_t size;
    const char *bytes = luaL_checklstring(L, 2, &size);
    ssize_t sent = send(descriptor_at(L, 1), bytes, size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return 0;
    lua_pushinteger(L, sent < 0 ? 0 : sent);
    return 1;
}

static int socket_receive(lua_State *L) {
    char bytes[RECEIVE_BYTES];
    ssize_t size = recv(descriptor_at(L, 1), bytes, sizeof bytes, 0);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) return 0;
    lua_pushlstring(L, bytes, size < 0 ? 0 : size);
    return 1;
}

// While socket_call runs. There is one Lua state, and calls don't nest.
static struct {
    struct pollfd peer;
    double next_look;
    bool is_interrupted;
} calling;

static bool is_in_library(lua_State *L, lua_Debug *place) {
    return lua_getinfo(L, "S", place) && string_starts_with(place->source, "@lua/qhost/");
}

// A hook that raises "interrupted" once the client or a signal asks. The library's code gets the error once,
// so it can clean up. The user's gets it at every instruction, so that no pcall can swallow it.
static void look_for_interruption(lua_State *L, lua_Debug *place) {
    if (bind_interrupt_is_held()) return;
    if (calling.is_interrupted) {
        if (is_in_library(L, place)) return;
    } else {
        if (clock_seconds() < calling.next_look) return;
        calling.next_look = clock_seconds() + LOOK_SECONDS;
        calling.is_interrupted = bind_stop_is_pending() || poll(&calling.peer, 1, 0) > 0;
        if (!calling.is_interrupted) return;
        lua_sethook(L, look_for_interruption, LUA_MASKCOUNT, 1);
    }
    bind_raisef(L, "interrupted");
}

static int socket_call(lua_State *L) {
    calling.peer = (struct pollfd){descriptor_at(L, 1), POLLIN};
    calling.is_interrupted = false;
    luaL_checktype(L, 2, LUA_TFUNCTION);
    lua_settop(L, 2);
    lua_sethook(L, look_for_interruption, LUA_MASKCOUNT, LOOK_INSTRUCTIONS);
    bool ok = lua_pcall(L, 0, 1, 0) == 0;
    if (lua_gethook(L) == look_for_interruption) lua_sethook(L, NULL, 0, 0); // or else it is Ctrl-C's
    lua_pushboolean(L, ok);
    lua_insert(L, -2);
    return 2;
}

static int socket_wait(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    int milliseconds = (int)fmin(fmax(luaL_checknumber(L, 2) * 1000, 0), INT32_MAX),
        count = (int)lua_objlen(L, 1);
    struct pollfd *watched = bind_buffer(L, count, sizeof *watched);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, 1, i + 1);
        watched[i] = (struct pollfd){descriptor_at(L, -1), POLLIN};
        lua_pop(L, 1);
    }
    poll(watched, count, milliseconds);
    return 0;
}

static void destroy(void *local) {
    local_socket_close(local);
}

static const luaL_Reg methods[] = {{"accept", socket_accept},
                                   {"send", socket_send},
                                   {"receive", socket_receive},
                                   {"call", socket_call},
                                   {0}};
static const HandleKind socket_kind = {"socket", destroy, methods};

int bind_socket_module(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"listen", socket_listen}, {"connect", socket_connect}, {"wait", socket_wait}, {0}};
    return bind_push_module(L, functions);
}
