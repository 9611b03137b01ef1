#include "host/bind/modules.h"

#include <stdlib.h>

#include "host/bind/bind.h"

#ifdef QHOST_SANITIZED
#include <sanitizer/lsan_interface.h>

// LeakSanitizer skips Lua's objects: the JIT points to some from outside them, so they would seem to leak.
static void *allocate(void *context, void *memory, size_t old_size, size_t size) {
    (void)context, (void)old_size;
    if (!size) {
        free(memory);
        return NULL;
    }
    __lsan_disable();
    memory = realloc(memory, size);
    __lsan_enable();
    return memory;
}
#endif

lua_State *bind_new_state(void) {
#ifdef QHOST_SANITIZED
    return lua_newstate(allocate, NULL);
#else
    return luaL_newstate();
#endif
}

static int load_embedded(lua_State *L) {
    const EmbeddedModule *module = lua_touserdata(L, lua_upvalueindex(1));
    if (luaL_loadbuffer(L, (const char *)module->source, module->size, module->chunk_name)) lua_error(L);
    lua_pushstring(L, module->name);
    lua_call(L, 1, 1);
    return 1;
}

void bind_register_modules(lua_State *L) {
    lua_getglobal(L, "package");
    lua_getfield(L, -1, "preload");
    for (const NativeModule *module = native_modules; module->name; module++) {
        lua_pushcfunction(L, module->open);
        lua_setfield(L, -2, module->name);
    }
    for (const EmbeddedModule *module = embedded_modules; module->name; module++) {
        lua_pushlightuserdata(L, (void *)module);
        lua_pushcclosure(L, load_embedded, 1);
        lua_setfield(L, -2, module->name);
    }
    lua_pop(L, 2);
}
