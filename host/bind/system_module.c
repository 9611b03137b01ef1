// What Lua's os library lacks. lua/types/system.lua describes each function.
#include <unistd.h>

#include "host/base/clock.h"
#include "host/bind/bind.h"

static int system_clock(lua_State *L) {
    lua_pushnumber(L, clock_seconds());
    return 1;
}

static int system_sleep(lua_State *L) {
    sleep(bind_integer(L, 1, "seconds", 0, INT32_MAX));
    return 0;
}

int bind_system_module(lua_State *L) {
    lua_newtable(L);
    luaL_register(L, NULL, (const luaL_Reg[]){{"clock", system_clock}, {"sleep", system_sleep}, {0}});
    lua_pushliteral(L, QHOST_VERSION);
    lua_setfield(L, -2, "version");
    return 1;
}
