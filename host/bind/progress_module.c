// The native half of lua/qhost/progress.lua.
#include "host/base/memory.h"
#include "host/base/progress.h"
#include "host/bind/bind.h"

static const HandleKind progress_kind;

static int update(lua_State *L) {
    Progress *progress = bind_handle(L, 1, &progress_kind);
    progress->seconds_left = luaL_optnumber(L, 4, 0);
    progress_update(progress, luaL_checknumber(L, 2), luaL_optstring(L, 3, NULL));
    return 0;
}

static int finish(lua_State *L) {
    progress_end(bind_handle(L, 1, &progress_kind));
    return 0;
}

static const luaL_Reg methods[] = {{"update", update}, {"finish", finish}, {0}};
static const HandleKind progress_kind = {"progress line", free, methods};

static int begin(lua_State *L) {
    Progress progress = progress_begin(luaL_checkstring(L, 1), luaL_optnumber(L, 2, 0));
    void **slot = bind_new_handle(L, &progress_kind);
    *slot = NEW(Progress, 1);
    *(Progress *)*slot = progress;
    return 1;
}

static int say(lua_State *L) {
    size_t size;
    const char *text = luaL_checklstring(L, 1, &size);
    char *copy = bind_buffer(L, size + 1, 1);
    for (size_t i = 0; i < size; i++) copy[i] = (char)(text[i] ? text[i] : '?');
    progress_say(copy);
    return 0;
}

static int clear(lua_State *L) {
    (void)L;
    progress_clear();
    return 0;
}

static int is_live(lua_State *L) {
    lua_pushboolean(L, progress_is_live());
    return 1;
}

int bind_progress_module(lua_State *L) {
    return bind_push_module(
        L, (const luaL_Reg[]){{"new", begin}, {"say", say}, {"clear", clear}, {"is_live", is_live}, {0}});
}
