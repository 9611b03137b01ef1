#include "host/bind/model_module.h"

#include "host/model/export.h"
#include "host/model/load.h"

static const HandleKind model_handle;

Model *bind_loaded_model(lua_State *L, int index) {
    Model *model = bind_handle(L, index, &model_handle);
    if (!model->weights) bind_raisef(L, "this model has no weights yet");
    return model;
}

bool *bind_module_choice(lua_State *L, int index, const Model *model) {
    luaL_checktype(L, index, LUA_TTABLE);
    bool *chosen = bind_buffer(L, model->modules.count, sizeof *chosen);
    for (int i = 1; i <= (int)lua_objlen(L, index); i++) {
        lua_rawgeti(L, index, i);
        int64_t module = bind_integer(L, -1, "a module's number", 1, (int64_t)model->modules.count) - 1;
        if (!role_takes_adapter(model->modules.items[module]->role))
            bind_raisef(L, "module %d can't be chosen", (int)module + 1);
        chosen[module] = true;
        lua_pop(L, 1);
    }
    return chosen;
}

static int declare(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    void **slot = bind_new_handle(L, &model_handle);
    Error error;
    *slot = model_declare(path, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int modules(lua_State *L) {
    static const char *const roles[] = {"embedding", "head", "router",        "indexer",
                                        "attention", "mlp",  "shared_expert", "expert"};
    const Model *model = bind_handle(L, 1, &model_handle);
    lua_newtable(L);
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        lua_newtable(L);
        bind_set_string(L, "parent", module->parent);
        bind_set_string(L, "leaf", module->leaf);
        bind_set_string(L, "role", roles[module->role]);
        bind_set_number(L, "matrices", module->matrices);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

static int describe(lua_State *L) {
    const Model *model = bind_loaded_model(L, 1);
    lua_newtable(L);
    bind_set_string(L, "device", model->device.backend->name);
    bind_set_number(L, "vocabulary", model->config.vocabulary);
    bind_set_number(L, "base_bytes", (double)model->weight_bytes);
    bind_set_number(L, "held_bytes", (double)model->device.held);
    bind_set_number(L, "peak_bytes", (double)model->device.peak);
    return 1;
}

// Reads what load and export share: the model, a folder or a seed, and the modules to quantize.
// Nothing may raise between this and closing the source's files.
static WeightSource open_source(lua_State *L, Model *model) {
    if (model->device.backend) bind_raisef(L, "this model has been loaded already");
    const bool *quantized = bind_module_choice(L, 3, model);
    for (size_t i = 0; i < model->modules.count; i++) model->modules.items[i]->quantize = quantized[i];
    if (lua_type(L, 2) != LUA_TSTRING)
        return (WeightSource){.seed = bind_integer(L, 2, "seed", 0, BIND_MAX_INTEGER)};
    Error error;
    WeightSource source = {tensor_files_open_model(lua_tostring(L, 2), &error)};
    if (!source.files) bind_raise(L, &error);
    return source;
}

static int load(lua_State *L) {
    Model *model = bind_handle(L, 1, &model_handle);
    const char *device = luaL_optstring(L, 4, NULL);
    size_t memory_limit = bind_integer(L, 5, "the memory limit", 0, BIND_MAX_INTEGER);
    WeightSource source = open_source(L, model);
    Error error;
    bool loaded = model_load(model, &source, device, memory_limit, &error);
    tensor_files_close(source.files);
    if (loaded) return 0;
    device_release(&model->device, model->weights, model->weight_bytes);
    model->weights = NULL;
    bind_raise(L, &error);
}

static int export(lua_State *L) {
    Model *model = bind_handle(L, 1, &model_handle);
    const char *folder = luaL_checkstring(L, 4);
    size_t shard_limit = bind_integer(L, 5, "the shard size", 1, BIND_MAX_INTEGER);
    WeightSource source = open_source(L, model);
    Error error;
    bool written = model_export(model, &source, folder, shard_limit, &error);
    tensor_files_close(source.files);
    if (!written) bind_raise(L, &error);
    return 0;
}

static void release(void *model) {
    model_release(model);
}

static const HandleKind model_handle = {
    "model", release,
    (const luaL_Reg[]){
        {"modules", modules}, {"describe", describe}, {"load", load}, {"export", export}, {0}}};

int bind_model_module(lua_State *L) {
    lua_newtable(L);
    luaL_register(L, NULL, (const luaL_Reg[]){{"declare", declare}, {0}});
    return 1;
}
