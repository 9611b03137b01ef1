// Reading models and adapters from Lua's stack, for the bindings that take them.
#pragma once

#include "host/adapter/adapter.h"
#include "host/bind/bind.h"

extern const HandleKind model_handle;

Model *bind_loaded_model(lua_State *L, int index);

// The adapter at `index`, which must be one of `model`, or NULL for nil.
Adapter *bind_optional_adapter(lua_State *L, int index, const Model *model);
