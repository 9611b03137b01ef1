// What Lua's os library lacks. lua/types/system.lua describes each function.
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host/base/clock.h"
#include "host/bind/bind.h"

static const char GENERATOR[] = "qhost.generator"; // in the registry

static int system_clock(lua_State *L) {
    lua_pushnumber(L, clock_seconds());
    return 1;
}

static int system_sleep(lua_State *L) {
    double seconds = luaL_checknumber(L, 1);
    luaL_argcheck(L, seconds >= 0 && seconds <= INT32_MAX, 1, "out of range");
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
    return 0;
}

static int system_setenv(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    if (setenv(name, luaL_checkstring(L, 2), true) != 0) bind_raisef(L, "can't set the variable %s", name);
    return 0;
}

static int system_process_name(lua_State *L) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    lua_pushfstring(L, "process %d on %s", (int)getpid(), host);
    return 1;
}

static int system_working_folder(lua_State *L) {
    char path[PATH_MAX];
    if (!getcwd(path, sizeof path)) bind_raisef(L, "the working folder no longer has a path");
    lua_pushstring(L, path);
    return 1;
}

// LuaJIT keeps the generator in a userdata, which is the first upvalue of math.random.
static void find_generator(lua_State *L) {
    lua_getglobal(L, "math");
    lua_getfield(L, -1, "random");
    if (!lua_getupvalue(L, -1, 1)) lua_pushnil(L);
    lua_setfield(L, LUA_REGISTRYINDEX, GENERATOR);
    lua_pop(L, 2);
}

static int system_random_state(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, GENERATOR);
    lua_pushlstring(L, lua_touserdata(L, -1), lua_objlen(L, -1));
    return 1;
}

static int system_set_random_state(lua_State *L) {
    size_t size;
    const char *state = luaL_checklstring(L, 1, &size);
    lua_getfield(L, LUA_REGISTRYINDEX, GENERATOR);
    if (size && size == lua_objlen(L, -1)) memcpy(lua_touserdata(L, -1), state, size);
    return 0;
}

int bind_system_module(lua_State *L) {
    find_generator(L);
    bind_push_module(L, (const luaL_Reg[]){{"clock", system_clock},
                                           {"sleep", system_sleep},
                                           {"setenv", system_setenv},
                                           {"working_folder", system_working_folder},
                                           {"process_name", system_process_name},
                                           {"random_state", system_random_state},
                                           {"set_random_state", system_set_random_state},
                                           {0}});
    lua_pushliteral(L, QHOST_VERSION);
    lua_setfield(L, -2, "version");
    return 1;
}
