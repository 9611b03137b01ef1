#include <lualib.h>

#include "host/bind/bind.h"

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: qhost RECIPE.lua\n", stderr);
        return 2;
    }
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    bind_register_modules(L);
    int status = luaL_dofile(L, argv[1]);
    if (status) fprintf(stderr, "qhost: %s\n", lua_tostring(L, -1));
    lua_close(L);
    return status;
}
