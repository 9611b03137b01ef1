#include "host/bind/model_module.h"

#include "host/bind/interrupt_module.h"
#include <string.h>

#include "host/adapter/merge.h"
#include "host/dist/job.h"
#include "host/dist/world.h"
#include "host/model/declare.h"
#include "host/model/shard.h"
#include "host/sample/cache.h"
#include "host/weights/export.h"
#include "host/weights/load.h"

Model *bind_loaded_model(lua_State *L, int index) {
    Model *model = bind_handle(L, index, &model_handle);
    if (!model->weights) bind_raisef(L, "this model has no weights yet");
    return model;
}

// Reads a list of module numbers into a bind_buffer with a flag for each module.
static bool *read_choice(lua_State *L, int index, const Model *model) {
    luaL_checktype(L, index, LUA_TTABLE);
    bool *chosen = bind_buffer(L, model->modules.count, sizeof *chosen);
    for (int i = 1; i <= (int)lua_objlen(L, index); i++) {
        lua_rawgeti(L, index, i);
        int64_t module = bind_integer(L, -1, "a module's number", 1, (int64_t)trunk_modules(model)) - 1;
        chosen[module] = true;
        lua_pop(L, 1);
    }
    return chosen;
}

static int declare(lua_State *L) {
    const char *description = luaL_checkstring(L, 1);
    void **slot = bind_new_handle(L, &model_handle);
    Error error;
    *slot = model_declare(description, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static int has_own_head(lua_State *L) {
    const Model *model = bind_handle(L, 1, &model_handle);
    lua_pushboolean(L, source_has_own_head(model, luaL_checkstring(L, 2), luaL_checkstring(L, 3)));
    return 1;
}

static int modules(lua_State *L) {
    static const char *const roles[] = {"embedding", "head", "router",        "indexer",
                                        "attention", "mlp",  "shared_expert", "expert"};
    const Model *model = bind_handle(L, 1, &model_handle);
    lua_newtable(L);
    for (size_t i = 0; i < trunk_modules(model); i++) {
        const Module *module = model->modules.items[i];
        lua_newtable(L);
        bind_set_string(L, "parent", module->parent);
        bind_set_string(L, "leaf", module->leaf);
        bind_set_string(L, "role", roles[module->role]);
        bind_set_number(L, "matrices", module->matrices);
        bind_set_number(L, "fused_index", module->fused_index);
        bind_set_flag(L, "is_output", module->split == SPLIT_COLS);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

static int describe(lua_State *L) {
    const Model *model = bind_loaded_model(L, 1);
    lua_newtable(L);
    bind_set_string(L, "device", model->device.backend->name);
    bind_set_number(L, "vocabulary", model->config.vocabulary);
    bind_set_number(L, "max_positions", model->config.max_positions);
    bind_set_number(L, "base_bytes", (double)model->weight_bytes);
    bind_set_number(L, "tp", model->mesh.sizes.tp);
    bind_set_number(L, "ep", model->mesh.sizes.ep);
    bind_set_number(L, "etp", model->mesh.sizes.etp);
    bind_set_number(L, "workspace_bytes", (double)model->device.workspace_bytes);
    Backend *backend = model->device.backend;
    bind_set_flag(L, "exact", backend->exact);
    bind_set_number(L, "taken_bytes",
                    (double)model->device.free_at_open - (double)backend->ops->available(backend));
    bind_set_number(L, "cache_bytes_per_token", (double)model_state_bytes(model, STATE_PER_TOKEN));
    bind_set_number(L, "state_bytes", (double)cache_state_bytes(model));
    bind_set_number(L, "window", model->window);
    bind_set_flag(L, "has_mtp", model->mtp.stack.count);
    Sent tensor = communicator_sent(model->mesh.groups[GROUP_TENSOR].communicator),
         experts = communicator_sent(model->mesh.groups[GROUP_EXPERT_PARALLEL].communicator);
    bind_set_number(L, "collectives", (double)(tensor.collectives + experts.collectives));
    bind_set_number(L, "replica_bytes", (double)tensor.bytes);
    bind_set_number(L, "expert_bytes", (double)experts.bytes);
    bind_set_number(L, "held_bytes", (double)model->device.held);
    bind_set_number(L, "peak_bytes", (double)model->device.peak);
    return 1;
}

// Reads a folder or a seed, and the modules to quantize. Returns the folder, or NULL for a seed.
static const char *read_source(lua_State *L, Model *model, WeightSource *source) {
    if (model->device.backend) bind_raisef(L, "this model has been loaded already");
    const bool *quantized = read_choice(L, 3, model);
    for (size_t i = 0; i < model->modules.count; i++) model->modules.items[i]->quantize = quantized[i];
    bool seeded = lua_type(L, 2) != LUA_TSTRING;
    *source = (WeightSource){.seed = seeded ? bind_integer(L, 2, "seed", 0, BIND_MAX_INTEGER) : 0};
    return seeded ? NULL : lua_tostring(L, 2);
}

// A `tp` of 0 leaves the layout to shard_choose.
static Mesh read_mesh(lua_State *L, int table, const Model *model) {
    int stand_in_ranks =
        (int)bind_integer_field(L, table, "stand_in_ranks", 0, world_size() > 1 ? 0 : MAX_RANKS);
    Parallel sizes = {stand_in_ranks ? stand_in_ranks : world_size(),
                      (int)bind_integer_field(L, table, "tp", 0, MAX_RANKS),
                      (int)bind_integer_field(L, table, "ep", 1, MAX_RANKS),
                      (int)bind_integer_field(L, table, "etp", 1, MAX_RANKS)};
    if (!sizes.tp) sizes = shard_choose(model, sizes.ranks);
    Error error;
    if (!shard_check(model, sizes, &error)) bind_raise(L, &error);
    sizes = shard_complete(model, sizes);
    sizes.kv = (int)bind_integer_field(L, table, "kv", 0, MAX_RANKS);
    if (sizes.kv > 1 && sizes.kv != sizes.tp) bind_raisef(L, "kv=%d must be 1 or tp, %d", sizes.kv, sizes.tp);
    return stand_in_ranks ? mesh_stand_in(sizes) : mesh_place(sizes, world_rank());
}

// Hopper's kernels have been measured to cost a few percent more than cuBLASLt's.
static bool is_exact_cheap(const Backend *backend) {
    return backend->kernels && strcmp(backend->kernels, "hopper") == 0;
}

static int load(lua_State *L) {
    Model *model = bind_handle(L, 1, &model_handle);
    WeightSource source;
    const char *folder = read_source(L, model, &source);
    source.is_cancelled = bind_take_interrupt;
    size_t memory_limit = bind_integer_field(L, 4, "memory_limit", 0, BIND_MAX_INTEGER);
    bool only_allocates = bind_flag_field(L, 4, "only_allocate");
    if (!bind_flag_field(L, 4, "mtp")) model_drop_mtp(model);
    Mesh mesh = read_mesh(L, 4, model);
    lua_getfield(L, 4, "input_scale");
    static const char *const scales[] = {"none", "auto", "checkpoint", "dynamic", NULL};
    model->inputs = luaL_checkoption(L, -1, "none", scales);
    lua_getfield(L, 4, "exact");
    int exact = lua_gettop(L);
    lua_getfield(L, 4, "device");
    if (!lua_isnil(L, -1) && !lua_isstring(L, -1)) bind_raisef(L, "device must be a string");
    Error error;
    bool ready = (!folder || source_open(&source, model, folder, &error)) &&
                 device_open(&model->device, lua_tostring(L, -1), &error);
    model->device.limit = memory_limit;
    Backend *backend = model->device.backend;
    if (ready) backend->exact |= lua_isnil(L, exact) ? is_exact_cheap(backend) : lua_toboolean(L, exact);
    bool loaded = world_agree(ready && model_allocate(model, &source, mesh, &error), &error) &&
                  (only_allocates || model_load(model, &source, &error));
    tensor_files_close(source.files);
    if (loaded && !only_allocates) return 0;
    device_release(&model->device, model->weights, model->weight_bytes);
    model->weights = NULL;
    if (!loaded) bind_raise(L, &error);
    return 0;
}

static int export(lua_State *L) {
    Model *model = bind_handle(L, 1, &model_handle);
    WeightSource source;
    const char *from = read_source(L, model, &source), *folder = luaL_checkstring(L, 4);
    size_t shard_limit = bind_integer(L, 5, "the shard size", 1, BIND_MAX_INTEGER);
    model_drop_mtp(model); // its tensors are copied as they are
    Error error;
    bool written = (!from || source_open(&source, model, from, &error)) &&
                   model_export(model, &source, folder, shard_limit, &error);
    tensor_files_close(source.files);
    if (!written) bind_raise(L, &error);
    return 0;
}

static int merge(lua_State *L) {
    static const char *const types[] = {"f32", "bf16", NULL};
    Model *model = bind_handle(L, 1, &model_handle);
    if (model->device.backend) bind_raisef(L, "this model has been loaded already");
    const char *from = luaL_checkstring(L, 2), *adapter = luaL_checkstring(L, 3),
               *folder = luaL_checkstring(L, 5);
    DType type = luaL_checkoption(L, 4, NULL, types) ? DTYPE_BF16 : DTYPE_F32;
    size_t shard_limit = bind_integer(L, 6, "the shard size", 1, BIND_MAX_INTEGER);
    model_drop_mtp(model); // its tensors are copied as they are
    WeightSource source = {0};
    Error error;
    bool written = source_open(&source, model, from, &error) &&
                   merge_adapter(model, &source, adapter, type, folder, shard_limit, &error);
    tensor_files_close(source.files);
    if (!written) bind_raise(L, &error);
    return 0;
}

static void release(void *model) {
    model_release(model);
}

const HandleKind model_handle = {"model", release,
                                 (const luaL_Reg[]){{"modules", modules},
                                                    {"has_own_head", has_own_head},
                                                    {"describe", describe},
                                                    {"load", load},
                                                    {"export", export},
                                                    {"merge", merge},
                                                    {0}}};

int bind_model_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"declare", declare}, {0}});
}
