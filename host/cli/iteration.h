// LuaJIT's compiled `next` can end a hot `pairs` loop early, without an error. Debian 12's build does
// (https://github.com/LuaJIT/LuaJIT/issues/827), and later ones have a like fault (issue 1510 there). The
// compiler knows `next` by its identity, so plain C functions in the place of these two keep it out of that
// path.
#pragma once

#include <lua.h>

// Replaces the globals `next` and `pairs`, before any Lua runs.
void iteration_install(lua_State *L);
