// What the binary knows of itself. lua/types/program.lua describes each function.
#include <limits.h>
#include <unistd.h>

#include "host/bind/bind.h"
#include "host/bind/modules.h"

static int sources(lua_State *L) {
    lua_newtable(L);
    for (const EmbeddedModule *module = embedded_modules; module->name; module++) {
        bind_set_bytes(L, module->chunk_name, (const char *)module->source, module->size);
    }
    return 1;
}

static int path(lua_State *L) {
    char text[PATH_MAX];
    ssize_t size = readlink("/proc/self/exe", text, sizeof text);
    if (size <= 0) return 0;
    lua_pushlstring(L, text, size);
    return 1;
}

int bind_program_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"sources", sources}, {"path", path}, {0}});
}
