// Calls that every rank makes. lua/types/ranks.lua describes each function.
#include <string.h>

#include "host/base/memory.h"
#include "host/bind/bind.h"
#include "host/bind/interrupt_module.h"
#include "host/dist/job.h"
#include "host/dist/world.h"

// A message is one value: a byte for its Lua type, and then what that type needs.
enum { VALUE = 1, HANDLES }; // the arguments of encode and decode
enum { MAX_DEPTH = 5 };      // call, arguments, batch, sequence, tokens; deeper tables arrive empty
enum { HANDLE = LUA_TTHREAD + 1 };

typedef ARRAY(char) Bytes;

static void put(Bytes *out, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) ARRAY_PUSH(*out, ((const char *)bytes)[i]);
}

static void put_tagged(Bytes *out, char tag, double number) {
    put(out, &tag, 1);
    put(out, &number, sizeof number);
}

static void put_value(lua_State *L, Bytes *out, int depth);

// Its length, its items, and its other fields up to a nil.
static void put_table(lua_State *L, Bytes *out, int depth) {
    int length = depth < MAX_DEPTH ? (int)lua_objlen(L, -1) : 0;
    put_tagged(out, LUA_TTABLE, length);
    for (int i = 1; i <= length; i++) {
        lua_rawgeti(L, -1, i);
        put_value(L, out, depth + 1);
    }
    if (depth < MAX_DEPTH) {
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            if (bind_is_integer(L, -2, 1, length) || !lua_isstring(L, -2)) continue;
            lua_pushvalue(L, -2);
            put_value(L, out, depth + 1);
            lua_pushvalue(L, -1);
            put_value(L, out, depth + 1);
        }
    }
    put_tagged(out, LUA_TNIL, 0);
}

static double handle_id(lua_State *L) {
    lua_pushvalue(L, -1);
    lua_rawget(L, HANDLES);
    double id = lua_tonumber(L, -1);
    lua_pop(L, 1);
    return id;
}

// Pops it. Nothing here raises.
static void put_value(lua_State *L, Bytes *out, int depth) {
    int type = lua_type(L, -1);
    if (type == LUA_TTABLE && handle_id(L) > 0) {
        put_tagged(out, HANDLE, handle_id(L));
    } else if (type == LUA_TTABLE) {
        put_table(L, out, depth);
    } else if (type == LUA_TSTRING) {
        put_tagged(out, LUA_TSTRING, (double)lua_objlen(L, -1));
        put(out, lua_tostring(L, -1), lua_objlen(L, -1));
    } else {
        put_tagged(out, (char)type, type == LUA_TNUMBER ? lua_tonumber(L, -1) : lua_toboolean(L, -1));
    }
    lua_pop(L, 1);
}

static int encode(lua_State *L) {
    luaL_checktype(L, HANDLES, LUA_TTABLE);
    luaL_checkstack(L, 4 * (MAX_DEPTH + 1), "encoding a call");
    Bytes out = {0};
    lua_pushvalue(L, VALUE);
    put_value(L, &out, 0);
    lua_pushlstring(L, out.items, out.count);
    free(out.items);
    return 1;
}

// What is left of a message.
typedef struct {
    const char *at;
    size_t size;
} Reader;

static void require_sound(lua_State *L, bool is_sound) {
    if (!is_sound) bind_raisef(L, "that is no message from ranks.encode");
}

static const char *take(lua_State *L, Reader *in, double size) {
    require_sound(L, size >= 0 && size <= (double)in->size);
    in->at += (size_t)size;
    in->size -= (size_t)size;
    return in->at - (size_t)size;
}

static void take_value(lua_State *L, Reader *in, int depth);

static void take_table(lua_State *L, Reader *in, double length, int depth) {
    require_sound(L, depth <= MAX_DEPTH && length >= 0 && length <= (double)in->size);
    lua_createtable(L, (int)length, 0);
    for (int i = 1; i <= (int)length; i++) {
        take_value(L, in, depth + 1);
        lua_rawseti(L, -2, i);
    }
    for (take_value(L, in, depth + 1); !lua_isnil(L, -1); take_value(L, in, depth + 1)) {
        take_value(L, in, depth + 1);
        lua_rawset(L, -3);
    }
    lua_pop(L, 1);
}

static int unsent_function(lua_State *L) {
    bind_raisef(L, "a function can't be sent to other ranks");
}

// Pushes the value.
static void take_value(lua_State *L, Reader *in, int depth) {
    char tag = *take(L, in, 1);
    double number;
    memcpy(&number, take(L, in, sizeof number), sizeof number);
    switch (tag) {
    case LUA_TTABLE:
        take_table(L, in, number, depth);
        break;
    case LUA_TSTRING: {
        const char *bytes = take(L, in, number);
        lua_pushlstring(L, bytes, (size_t)number);
        break;
    }
    case LUA_TNIL:
        lua_pushnil(L);
        break;
    case LUA_TBOOLEAN:
        lua_pushboolean(L, number != 0);
        break;
    case LUA_TNUMBER:
        lua_pushnumber(L, number);
        break;
    case LUA_TFUNCTION:
        lua_pushcfunction(L, unsent_function);
        break;
    case HANDLE:
        lua_pushnumber(L, number);
        lua_rawget(L, HANDLES);
        break;
    default:
        lua_pushlightuserdata(L, NULL);
    }
}

static int decode(lua_State *L) {
    luaL_checktype(L, HANDLES, LUA_TTABLE);
    luaL_checkstack(L, 4 * (MAX_DEPTH + 1), "decoding a call");
    Reader in;
    in.at = luaL_checklstring(L, VALUE, &in.size);
    take_value(L, &in, 0);
    return 1;
}

// Calls the function under the message on the stack, and leaves its results. Returns when every rank has.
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

int bind_ranks_module(lua_State *L) {
    static const luaL_Reg functions[] = {{"place", place},
                                         {"launch", launch},
                                         {"encode", encode},
                                         {"decode", decode},
                                         {"call", call},
                                         {"serve", serve},
                                         {0}};
    lua_newtable(L);
    luaL_register(L, NULL, functions);
    return 1;
}
