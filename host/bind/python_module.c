// The processes of the bridge to Python, and their source. lua/types/python.lua describes each function.
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "host/bind/bind.h"
#include "host/bind/modules.h"
#include "host/io/child.h"

enum {
    RECEIVE_BYTES = 1 << 16,
    REPORT_BYTES = 1 << 14,
    REPORT_MILLISECONDS = 50,
    REPORT_TRIES = 40,
    EXIT_SECONDS = 2
};

static const HandleKind process_kind;

static int start(lua_State *L) {
    const char *arguments[] = {luaL_checkstring(L, 1), "-u", "-c", luaL_checkstring(L, 2), NULL};
    void **slot = bind_new_handle(L, &process_kind);
    Error error;
    *slot = child_start((char *const *)arguments, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int send_bytes(lua_State *L) {
    const Child *child = bind_handle(L, 1, &process_kind);
    size_t size;
    const char *bytes = luaL_checklstring(L, 2, &size);
    size_t skipped = (size_t)bind_integer(L, 3, "skipped", 0, (int64_t)size);
    ssize_t sent = send(child->socket, bytes + skipped, size - skipped, MSG_NOSIGNAL | MSG_DONTWAIT);
    lua_pushinteger(L, sent < 0 ? 0 : sent);
    return 1;
}

static int receive(lua_State *L) {
    const Child *child = bind_handle(L, 1, &process_kind);
    char bytes[RECEIVE_BYTES];
    ssize_t size = recv(child->socket, bytes, sizeof bytes, MSG_DONTWAIT);
    if (size <= 0) return 0;
    lua_pushlstring(L, bytes, (size_t)size);
    return 1;
}

static int ending(lua_State *L) {
    char how[64];
    lua_pushstring(L, child_has_ended(bind_handle(L, 1, &process_kind), how) ? how : NULL);
    return 1;
}

// The worker has Python's faulthandler write its tracebacks on SIGUSR2, and when it crashes.
static int tracebacks(lua_State *L) {
    const Child *child = bind_handle(L, 1, &process_kind);
    char how[64], text[REPORT_BYTES];
    off_t start_offset = 0;
    if (!child_has_ended(child, how)) {
        start_offset = lseek(child->report, 0, SEEK_END);
        kill(child->id, SIGUSR2);
        // It has finished once it has written something, and then nothing for a moment.
        off_t end = start_offset, before;
        int tries = REPORT_TRIES;
        do {
            poll(NULL, 0, REPORT_MILLISECONDS);
            before = end, end = lseek(child->report, 0, SEEK_END);
        } while (--tries && (end == start_offset || end > before) && !child_has_ended(child, how));
    }
    ssize_t size = pread(child->report, text, sizeof text, start_offset);
    lua_pushlstring(L, text, size < 0 ? 0 : (size_t)size);
    return 1;
}

static int kill_process(lua_State *L) {
    const Child *child = bind_handle(L, 1, &process_kind);
    kill(-child->id, SIGKILL);
    return 0;
}

static int wait_for_any(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    luaL_checktype(L, 2, LUA_TTABLE);
    int milliseconds = (int)fmin(fmax(ceil(luaL_checknumber(L, 3) * 1000), 0), INT32_MAX);
    int readers = (int)lua_objlen(L, 1), count = readers + (int)lua_objlen(L, 2);
    struct pollfd *watched = bind_buffer(L, count, sizeof *watched);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, i < readers ? 1 : 2, i < readers ? i + 1 : i - readers + 1);
        const Child *child = bind_handle(L, -1, &process_kind);
        watched[i] = (struct pollfd){child->socket, i < readers ? POLLIN : POLLOUT};
        lua_pop(L, 1);
    }
    poll(watched, count, milliseconds);
    return 0;
}

static void destroy(void *child) {
    child_stop(child, EXIT_SECONDS);
}

static const luaL_Reg methods[] = {{"send", send_bytes},       {"receive", receive},   {"ending", ending},
                                   {"tracebacks", tracebacks}, {"kill", kill_process}, {0}};
static const HandleKind process_kind = {"Python process", destroy, methods};

int bind_python_module(lua_State *L) {
    bind_push_module(L, (const luaL_Reg[]){{"start", start}, {"wait", wait_for_any}, {0}});
    lua_newtable(L);
    for (const EmbeddedModule *module = python_modules; module->name; module++)
        bind_set_string(L, module->name, (const char *)module->source);
    lua_setfield(L, -2, "sources");
    return 1;
}
