// What the Lua bindings share. Only bindings raise Lua errors, and only once they hold nothing to free.
#pragma once

#include <lauxlib.h>
#include <lua.h>
#include <stdint.h>

#include "host/base/error.h"

#define BIND_MAX_INTEGER (INT64_C(1) << 53) // that a Lua number holds exactly

// As luaL_newstate. Under AddressSanitizer its objects come from malloc, so that they are checked too.
lua_State *bind_new_state(void);

// Registers the native modules, "qhost.native.NAME", and the modules of lua/ in package.preload.
void bind_register_modules(lua_State *L);

// Raise a message without a source position. They never return.
_Noreturn void bind_raise(lua_State *L, const Error *error);
_Noreturn void bind_raisef(lua_State *L, const char *format, ...) PRINTF_LIKE(2);

// Whether the value at `index` is a whole number from `low` to `high`. 1.9 and "1" are not.
bool bind_is_integer(lua_State *L, int index, int64_t low, int64_t high);
int64_t bind_integer(lua_State *L, int index, const char *name, int64_t low, int64_t high);

// Fields of the table at `table`, which must be present. Only bind_flag_field reads nil, as false.
int64_t bind_integer_field(lua_State *L, int table, const char *name, int64_t low, int64_t high);
double bind_number_field(lua_State *L, int table, const char *name, double low, double high);
bool bind_flag_field(lua_State *L, int table, const char *name);

// Sets a field of the table on top of the stack.
void bind_set_number(lua_State *L, const char *name, double value);
void bind_set_flag(lua_State *L, const char *name, bool value);
void bind_set_string(lua_State *L, const char *name, const char *value);
void bind_set_bytes(lua_State *L, const char *name, const char *bytes, size_t size); // NULL if there are none

// Pushes a table of the functions, and returns 1, as a module's opener does.
int bind_push_module(lua_State *L, const luaL_Reg *functions);

// Zeroed memory that the collector owns, so that raising can't leak it. It is pushed on the stack, and
// lives while it stays there.
void *bind_buffer(lua_State *L, size_t count, size_t size);

// Reads `count` entries from `first` on, with NaN for a non-number. `list` is a positive stack index.
void bind_read_numbers(lua_State *L, int list, int first, int count, double *values);
enum { BIND_CHUNK = 256 }; // entries to read at a time into a buffer on the C stack

// Copies the list of token ids at `index` into a bind_buffer. Each must be below `vocabulary`.
int32_t *bind_token_ids(lua_State *L, int index, const char *name, int vocabulary, int *count);

// A handle is a userdata that owns one C object. Every kind has an idempotent :close(), which __gc backs up.
typedef struct {
    const char *name;
    void (*destroy)(void *object);
    const luaL_Reg *methods;
} HandleKind;

// Pushes a closed handle, and returns the slot in which to put its object.
void **bind_new_handle(lua_State *L, const HandleKind *kind);
// The object of the handle at `index`. Raises for another type or a closed handle.
void *bind_handle(lua_State *L, int index, const HandleKind *kind);
