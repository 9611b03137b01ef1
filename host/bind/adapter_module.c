#include <float.h>
#include <math.h>

#include "host/adapter/peft.h"
#include "host/adapter/save.h"
#include "host/bind/model_module.h"
#include "host/dist/joint_file.h"

static const HandleKind adapter_handle, save_handle;
static const char *const buffer_names[] = {"masters", "gradient", "adam_mean", "adam_variance", NULL};

Adapter *bind_optional_adapter(lua_State *L, int index, const Model *model) {
    if (lua_isnoneornil(L, index)) return NULL;
    Adapter *adapter = bind_handle(L, index, &adapter_handle);
    if (adapter->model != model) bind_raisef(L, "this adapter belongs to another model");
    return adapter;
}

// The shapes lie on the stack.
static const LoraShape *read_shapes(lua_State *L, int list, const Model *model) {
    luaL_checktype(L, list, LUA_TTABLE);
    if (!lua_objlen(L, list)) bind_raisef(L, "an adapter needs at least one module");
    LoraShape *shapes = bind_buffer(L, model->modules.count, sizeof *shapes);
    for (int i = 1, item = lua_gettop(L) + 1; i <= (int)lua_objlen(L, list); i++, lua_settop(L, item - 1)) {
        lua_rawgeti(L, list, i);
        int64_t module = bind_integer_field(L, item, "module", 1, (int64_t)trunk_modules(model)) - 1;
        if (!role_takes_adapter(model->modules.items[module]->role))
            bind_raisef(L, "module %d can't be chosen", (int)module + 1);
        shapes[module].rank = (int)bind_integer_field(L, item, "rank", 1, MAX_RANK);
        shapes[module].scale = (float)bind_number_field(L, item, "scale", 0, FLT_MAX);
    }
    return shapes;
}

static int create(lua_State *L) {
    Model *model = bind_loaded_model(L, 1);
    AdapterShape shape = {
        .shared_outer = bind_flag_field(L, 3, "shared_outer"),
        .moment_type = bind_flag_field(L, 3, "bf16_moments") ? DTYPE_BF16 : DTYPE_F32,
        .offloads = bind_flag_field(L, 3, "offload"),
    };
    const LoraShape *shapes = read_shapes(L, 2, model);
    void **slot = bind_new_handle(L, &adapter_handle);
    Error error;
    *slot = adapter_create(model, shapes, shape, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int survey(lua_State *L) {
    const Model *model = bind_loaded_model(L, 1);
    const char *path = luaL_checkstring(L, 2);
    LoraShape *shapes = bind_buffer(L, model->modules.count, sizeof *shapes);
    bool shared_outer;
    Error error;
    if (!peft_survey(shapes, &shared_outer, model, path, &error)) bind_raise(L, &error);
    lua_newtable(L);
    for (int i = 0, count = 0; i < (int)model->modules.count; i++) {
        if (!shapes[i].rank) continue;
        lua_newtable(L);
        bind_set_number(L, "module", i + 1);
        bind_set_number(L, "rank", shapes[i].rank);
        bind_set_number(L, "alpha", shapes[i].alpha);
        bind_set_number(L, "scale", shapes[i].scale);
        lua_rawseti(L, -2, ++count);
    }
    lua_pushboolean(L, shared_outer);
    return 2;
}

static int snapshot(lua_State *L) {
    const Adapter *source = bind_handle(L, 1, &adapter_handle);
    void **slot = bind_new_handle(L, &adapter_handle);
    Error error;
    *slot = adapter_snapshot(source, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int seed(lua_State *L) {
    Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    Error error;
    if (!adapter_seed(adapter, bind_integer(L, 2, "seed", -BIND_MAX_INTEGER, BIND_MAX_INTEGER), &error))
        bind_raise(L, &error);
    return 0;
}

static int check_file(lua_State *L) {
    const Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    Error error;
    if (!peft_check(adapter, luaL_checkstring(L, 2), &error)) bind_raise(L, &error);
    return 0;
}

static int read_buffer(lua_State *L) {
    Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    BufferKind kind = luaL_checkoption(L, 2, NULL, buffer_names);
    Error error;
    if (!peft_read(adapter, kind, luaL_checkstring(L, 3), &error)) bind_raise(L, &error);
    return 0;
}

static int write_buffer(lua_State *L) {
    static const char *const types[] = {"f32", "bf16", NULL};
    Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    BufferKind kind = luaL_checkoption(L, 2, NULL, buffer_names);
    const char *path = luaL_checkstring(L, 3);
    SaveRequest request = {.type = luaL_checkoption(L, 4, NULL, types) ? DTYPE_BF16 : DTYPE_F32};
    bool is_fused = lua_toboolean(L, 5);
    request.paths[kind] = path;
    if (!lua_isnoneornil(L, 6)) request.shapes = read_shapes(L, 6, adapter->model);
    Error error;
    if (!(is_fused ? peft_write_fused(adapter, kind, path, request.type, &error)
                   : save_now(adapter, &request, &error)))
        bind_raise(L, &error);
    return 0;
}

static int open_save(lua_State *L) {
    Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    luaL_checktype(L, 2, LUA_TTABLE);
    SaveRequest request = {
        .type = DTYPE_F32, .checksums_path = luaL_checkstring(L, 3), .in_background = lua_toboolean(L, 4)};
    for (BufferKind kind = 0; kind < BUFFER_KINDS; kind++) {
        lua_getfield(L, 2, buffer_names[kind]);
        if (!lua_isnil(L, -1) && lua_type(L, -1) != LUA_TSTRING) bind_raisef(L, "a path must be a string");
        request.paths[kind] = lua_tostring(L, -1);
    }
    void **slot = bind_new_handle(L, &save_handle);
    Error error;
    *slot = save_open(adapter, &request, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int start_save(lua_State *L) {
    Save *save = bind_handle(L, 1, &save_handle);
    const char *draft = luaL_optstring(L, 2, NULL), *final = draft ? luaL_checkstring(L, 3) : NULL;
    Error error;
    if (!save_start(save, draft, final, &error)) bind_raise(L, &error);
    return 0;
}

static int finish_save(lua_State *L) {
    Error error;
    if (!save_finish(bind_handle(L, 1, &save_handle), &error)) bind_raise(L, &error);
    return 0;
}

static int is_saved(lua_State *L) {
    lua_pushboolean(L, save_is_done(bind_handle(L, 1, &save_handle)));
    return 1;
}

static void close_save(void *save) {
    save_close(save);
}

static const HandleKind save_handle = {
    "save", close_save,
    (const luaL_Reg[]){{"start", start_save}, {"finish", finish_save}, {"is_done", is_saved}, {0}}};

static int checksum(lua_State *L) {
    uint32_t value;
    Error error;
    if (!joint_file_checksum(&value, luaL_checkstring(L, 1), &error)) bind_raise(L, &error);
    lua_pushnumber(L, value);
    return 1;
}

static int discard_buffer(lua_State *L) {
    Adapter *adapter = bind_handle(L, 1, &adapter_handle);
    adapter_discard(adapter, GRADIENT + luaL_checkoption(L, 2, NULL, buffer_names + GRADIENT));
    return 0;
}

static int lend(lua_State *L) {
    adapter_lend(bind_handle(L, 1, &adapter_handle));
    return 0;
}

static int step(lua_State *L) {
    StepOptions options = {
        .adam_step = bind_integer_field(L, 2, "adam_step", 0, BIND_MAX_INTEGER),
        .lr = bind_number_field(L, 2, "lr", 0, FLT_MAX),
        .max_grad_norm = bind_number_field(L, 2, "max_grad_norm", DBL_MIN, INFINITY),
        .weight_decay = bind_number_field(L, 2, "weight_decay", 0, FLT_MAX),
        .beta1 = bind_number_field(L, 2, "beta1", 0, 0.9999999),
        .beta2 = bind_number_field(L, 2, "beta2", 0, 0.9999999),
        .epsilon = bind_number_field(L, 2, "eps", 1e-30, 1),
    };
    double grad_norm;
    Error error;
    if (!adapter_step(bind_handle(L, 1, &adapter_handle), &options, &grad_norm, &error))
        bind_raise(L, &error);
    lua_pushnumber(L, grad_norm);
    return 1;
}

static int version(lua_State *L) {
    lua_pushnumber(L, (double)((const Adapter *)bind_handle(L, 1, &adapter_handle))->version);
    return 1;
}

static void release(void *adapter) {
    adapter_release(adapter);
}

static const luaL_Reg methods[] = {
    {"seed", seed},
    {"snapshot", snapshot},
    {"check", check_file},
    {"read", read_buffer},
    {"write", write_buffer},
    {"discard", discard_buffer},
    {"step", step},
    {"lend", lend},
    {"version", version},
    {"open_save", open_save},
    {0},
};
static const HandleKind adapter_handle = {"policy", release, methods};

int bind_adapter_module(lua_State *L) {
    return bind_push_module(
        L, (const luaL_Reg[]){{"create", create}, {"survey", survey}, {"checksum", checksum}, {0}});
}
