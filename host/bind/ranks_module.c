// Calls that every rank makes. lua/types/ranks.lua describes each function.
#include <stdlib.h>

#include "host/bind/bind.h"
#include "host/bind/interrupt_module.h"
#include "host/dist/fabric.h"
#include "host/dist/job.h"
#include "host/dist/world.h"

// Calls the function below the message on the stack, leaves its results, and waits for every rank.
static bool act(lua_State *L, Error *error) {
    bool ok = lua_pcall(L, 1, LUA_MULTRET, 0) == 0;
    if (!ok) error_set(error, "%s", lua_isstring(L, -1) ? lua_tostring(L, -1) : "unknown error");
    return world_end_call(ok, error);
}

static int call(lua_State *L) {
    static bool is_calling;
    size_t size;
    const char *message = luaL_checklstring(L, 2, &size);
    if (is_calling) bind_raisef(L, "a finalizer can't use a model that is spread over ranks");
    lua_settop(L, 2);
    Error error;
    bind_hold_interrupt(is_calling = true); // or the others would make a call that this rank skips
    world_send_call(message, size);
    bool ok = act(L, &error);
    bind_hold_interrupt(is_calling = false);
    if (!ok) bind_raise(L, &error);
    return lua_gettop(L);
}

static int serve(lua_State *L) {
    luaL_checktype(L, 1, LUA_TFUNCTION);
    if (world_rank() == 0) bind_raisef(L, "rank 0 makes the calls, and serves none");
    size_t size;
    for (char *message; (message = world_receive_call(&size));) {
        lua_settop(L, 1);
        lua_pushvalue(L, 1);
        lua_pushlstring(L, message, size);
        free(message);
        Error error; // rank 0 raises it
        act(L, &error);
    }
    return 0;
}

static int launch(lua_State *L) {
    Error error;
    if (!job_launch((int)bind_integer(L, 1, "--ranks", 1, MAX_RANKS), luaL_optstring(L, 2, NULL), &error))
        bind_raise(L, &error);
    return 0;
}

static int place(lua_State *L) {
    lua_pushinteger(L, world_size());
    lua_pushinteger(L, world_rank());
    lua_pushinteger(L, world_local_rank());
    return 3;
}

static int describe(lua_State *L) {
    int nodes = (job.size - 1) / job.local_size + 1;
    const char *between_cpus = nodes > 1 ? "MPI" : "MPI's shared memory";
    lua_pushfstring(L, "%d ranks on %d node%s, connected by %s", job.size, nodes, nodes > 1 ? "s" : "",
                    *fabric_description() ? fabric_description() : between_cpus);
    return 1;
}

int bind_ranks_module(lua_State *L) {
    static const luaL_Reg functions[] = {{"place", place}, {"describe", describe}, {"launch", launch},
                                         {"call", call},   {"serve", serve},       {0}};
    return bind_push_module(L, functions);
}
