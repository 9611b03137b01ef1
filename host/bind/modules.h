// The modules that are compiled into the binary.
#pragma once

#include <lua.h>
#include <stddef.h>

// A file of lua/. The build generates the list, which ends with a NULL name.
typedef struct {
    const char *name, *chunk_name;
    const unsigned char *source;
    size_t size;
} EmbeddedModule;

extern const EmbeddedModule embedded_modules[];

// host/bind/NAME_module.c defines bind_NAME_module, which pushes the table of "qhost.native.NAME".
// The build generates this list too.
typedef struct {
    const char *name;
    lua_CFunction open;
} NativeModule;

extern const NativeModule native_modules[];
extern const EmbeddedModule python_modules[]; // those of python/, for the workers
