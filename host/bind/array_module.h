// A flat array of numbers that Lua's collector owns.
#pragma once

#include "host/bind/bind.h"

typedef struct {
    size_t count, capacity;
    double values[];
} Array;

Array *bind_new_array(lua_State *L, size_t count); // pushes it, zeroed
