// Hooks for `qhost plan`, which runs one rank's share of a job alone, and for comparisons with transformers.
#include <string.h>

#include "host/bind/model_module.h"

static int shares(lua_State *L) {
    const Model *model = bind_loaded_model(L, 1);
    lua_newtable(L);
    for (size_t i = 0; i < trunk_modules(model); i++) {
        const Module *module = model->modules.items[i];
        lua_newtable(L);
        bind_set_number(L, "layer", module->block < 0 ? -1 : model->trunk.blocks[module->block].layer);
        bind_set_number(L, "matrices", module->held.matrices);
        bind_set_number(L, "rows", module->held.rows);
        bind_set_number(L, "cols", module->held.cols);
        bind_set_flag(L, "divided", module->split != SPLIT_NONE);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

static int links(lua_State *L) {
    const Mesh *mesh = &bind_loaded_model(L, 1)->mesh;
    lua_pushinteger(L, mesh_communicators(mesh->sizes));
    lua_pushinteger(L, mesh->sizes.tp + mesh->groups[GROUP_EXPERT_PARALLEL].place.count - 2);
    return 2;
}

// The buffer never moves, since a CUDA graph may hold its address.
static int force_routes(lua_State *L) {
    Model *model = bind_loaded_model(L, 1);
    ForcedRoutes *routes = &model->drawn_routes;
    size_t bytes;
    const char *picks = luaL_checklstring(L, 2, &bytes);
    int rows = (int)bind_integer(L, 3, "rows", 1, INT32_MAX);
    const ModelConfig *c = &model->config;
    if (!bytes || bytes != sizeof(int32_t) * c->layers * rows * c->moe.top_k)
        bind_raisef(L, "the routes must hold every layer's picks for %d rows", rows);
    if (!routes->picks) {
        Error error;
        int32_t *memory = device_allocate(&model->device, bytes, "the drawn routes", &error);
        if (!memory) bind_raise(L, &error);
        *routes = (ForcedRoutes){memory, rows, bytes};
    }
    if (rows != routes->rows) bind_raisef(L, "the routes can't change their size");
    RUN(&model->device, upload, routes->picks, picks, bytes);
    return 0;
}

static int force_selections(lua_State *L) {
    Model *model = bind_loaded_model(L, 1);
    int rows = (int)bind_integer(L, 3, "rows", 1, MAX_WIDTH), count;
    int top_k = (int)bind_integer(L, 4, "top_k", 1, MAX_WIDTH);
    const int32_t *positions = bind_token_ids(L, 2, "positions", rows, &count);
    if (model->mesh.sizes.ranks > 1 || count != (int64_t)model->config.layers * rows * top_k)
        bind_raisef(L, "selections need one rank, and %d positions for %d rows of each layer", top_k, rows);
    for (int i = 0; i < count; i++)
        if (positions[i] > i / top_k % rows) bind_raisef(L, "positions[%d] lies after its row", i + 1);
    free(model->forced_selections.positions);
    model->forced_selections =
        (ForcedSelections){memcpy(NEW(int32_t, count), positions, count * sizeof *positions), rows, top_k};
    return 0;
}

int bind_stand_in_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"shares", shares},
                                                  {"links", links},
                                                  {"force_routes", force_routes},
                                                  {"force_selections", force_selections},
                                                  {0}});
}
