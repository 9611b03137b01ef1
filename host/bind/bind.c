#include "host/bind/bind.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "host/base/memory.h"

void bind_raise(lua_State *L, const Error *error) {
    lua_pushstring(L, error->message);
    lua_error(L);
    abort();
}

void bind_raisef(lua_State *L, const char *format, ...) {
    Error error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    bind_raise(L, &error);
}

bool bind_is_integer(lua_State *L, int index, int64_t low, int64_t high) {
    if (lua_type(L, index) != LUA_TNUMBER) return false;
    double value = lua_tonumber(L, index);
    return value >= (double)low && value <= (double)high && value == floor(value);
}

// A number as itself, anything else by its type.
static const char *describe(lua_State *L, int index) {
    return lua_type(L, index) == LUA_TNUMBER ? lua_tostring(L, index) : luaL_typename(L, index);
}

int64_t bind_integer(lua_State *L, int index, const char *name, int64_t low, int64_t high) {
    if (!bind_is_integer(L, index, low, high))
        bind_raisef(L, "%s must be an integer from %" PRId64 " to %" PRId64 ", got %s", name, low, high,
                    describe(L, index));
    return (int64_t)lua_tonumber(L, index);
}

static void push_field(lua_State *L, int table, const char *name) {
    luaL_checktype(L, table, LUA_TTABLE);
    lua_getfield(L, table, name);
}

int64_t bind_integer_field(lua_State *L, int table, const char *name, int64_t low, int64_t high) {
    push_field(L, table, name);
    int64_t value = bind_integer(L, -1, name, low, high);
    lua_pop(L, 1);
    return value;
}

double bind_number_field(lua_State *L, int table, const char *name, double low, double high) {
    push_field(L, table, name);
    double value = lua_tonumber(L, -1);
    if (lua_type(L, -1) != LUA_TNUMBER || !(value >= low && value <= high))
        bind_raisef(L, "%s must be a number from %g to %g, got %s", name, low, high, describe(L, -1));
    lua_pop(L, 1);
    return value;
}

bool bind_flag_field(lua_State *L, int table, const char *name) {
    push_field(L, table, name);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

void bind_set_number(lua_State *L, const char *name, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, name);
}

void bind_set_flag(lua_State *L, const char *name, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, name);
}

void bind_set_string(lua_State *L, const char *name, const char *value) {
    lua_pushstring(L, value);
    lua_setfield(L, -2, name);
}

void bind_set_bytes(lua_State *L, const char *name, const char *bytes, size_t size) {
    lua_pushlstring(L, size ? bytes : "", size);
    lua_setfield(L, -2, name);
}

int bind_push_module(lua_State *L, const luaL_Reg *functions) {
    lua_newtable(L);
    luaL_register(L, NULL, functions);
    return 1;
}

void *bind_buffer(lua_State *L, size_t count, size_t size) {
    luaL_checkstack(L, LUA_MINSTACK, "too many buffers");
    return memset(lua_newuserdata(L, count * size), 0, count * size);
}

void bind_read_numbers(lua_State *L, int list, int first, int count, double *values) {
    enum { BATCH = 16 }; // popped together, to save calls into Lua
    luaL_checkstack(L, BATCH, "too many values");
    for (int i = 0; i < count; i += BATCH) {
        int size = MIN(BATCH, count - i);
        for (int k = 0; k < size; k++) lua_rawgeti(L, list, first + i + k);
        for (int k = 0; k < size; k++)
            values[i + k] = lua_type(L, k - size) == LUA_TNUMBER ? lua_tonumber(L, k - size) : NAN;
        lua_pop(L, size);
    }
}

int32_t *bind_token_ids(lua_State *L, int index, const char *name, int vocabulary, int *count) {
    if (index < 0) index += lua_gettop(L) + 1;
    if (!lua_istable(L, index))
        bind_raisef(L, "%s must be a list of token ids, got %s", name, luaL_typename(L, index));
    *count = (int)lua_objlen(L, index);
    int32_t *ids = bind_buffer(L, *count, sizeof *ids);
    double values[BIND_CHUNK];
    for (int i = 0; i < *count; i++) {
        if (i % BIND_CHUNK == 0) bind_read_numbers(L, index, i + 1, MIN(BIND_CHUNK, *count - i), values);
        double id = values[i % BIND_CHUNK];
        ids[i] = id >= 0 && id < vocabulary ? (int32_t)id : 0;
        if (ids[i] == id) continue;
        lua_rawgeti(L, index, i + 1);
        bind_raisef(L, "%s[%d] is %s, but token ids are integers in the range 0 to %d", name, i + 1,
                    describe(L, -1), vocabulary - 1);
    }
    return ids;
}

static int close_handle(lua_State *L) {
    const HandleKind *kind = lua_touserdata(L, lua_upvalueindex(1));
    void **slot = luaL_checkudata(L, 1, kind->name);
    if (*slot) kind->destroy(*slot);
    *slot = NULL;
    return 0;
}

void **bind_new_handle(lua_State *L, const HandleKind *kind) {
    void **slot = lua_newuserdata(L, sizeof *slot);
    *slot = NULL;
    if (luaL_newmetatable(L, kind->name)) {
        lua_newtable(L);
        luaL_register(L, NULL, kind->methods);
        lua_pushlightuserdata(L, (void *)kind);
        lua_pushcclosure(L, close_handle, 1);
        lua_pushvalue(L, -1);
        lua_setfield(L, -4, "__gc");
        lua_setfield(L, -2, "close");
        lua_setfield(L, -2, "__index");
    }
    lua_setmetatable(L, -2);
    return slot;
}

void *bind_handle(lua_State *L, int index, const HandleKind *kind) {
    void **slot = luaL_checkudata(L, index, kind->name);
    if (!*slot) bind_raisef(L, "this %s is closed", kind->name);
    return *slot;
}
