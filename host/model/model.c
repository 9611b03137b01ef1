#include "host/model/model.h"

#include <stdio.h>

Model *model_retain(Model *model) {
    model->owners++;
    return model;
}

void model_release(Model *model) {
    if (--model->owners) return;
    mesh_disconnect(&model->mesh);
    device_release(&model->device, model->weights, model->weight_bytes);
    device_release(&model->device, model->drawn_routes.picks, model->drawn_routes.bytes);
    device_close(&model->device);
    for (size_t i = 0; i < model->modules.count; i++) {
        free(model->modules.items[i]->parent);
        free(model->modules.items[i]->leaf);
        free(model->modules.items[i]->stack_name);
        free(model->modules.items[i]);
    }
    for (size_t i = 0; i < model->vectors.count; i++) {
        free(model->vectors.items[i]->name);
        free(model->vectors.items[i]);
    }
    free(model->modules.items);
    free(model->vectors.items);
    for (int i = 0; i < model->trunk.count; i++) free(model->trunk.blocks[i].own);
    free(model->trunk.blocks);
    for (size_t i = 0; i < model->ignored.count; i++) free(model->ignored.items[i]);
    free(model->ignored.items);
    for (size_t i = 0; i < model->renamed.count; i++) {
        free(model->renamed.items[i].from);
        free(model->renamed.items[i].to);
    }
    free(model->renamed.items);
    free(model->states.items);
    free(model->layer_path);
    free(model->forced_selections.positions);
    free(model);
}

void model_add_state(Model *model, StateSpec state) {
    ARRAY_PUSH(model->states, state);
}

size_t model_state_bytes(const Model *model) {
    size_t cols = 0;
    for (size_t i = 0; i < model->states.count; i++) cols += model->states.items[i].cols;
    return cols * dtype_size(model->device.backend->activation_type);
}

Name module_name(const Module *module, int matrix, const char *prefix, const char *suffix) {
    Name name;
    if (module->role == ROLE_EXPERT)
        snprintf(name.text, sizeof name.text, "%s%s%d.%s%s", prefix, module->parent, matrix, module->leaf,
                 suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%s%s%s", prefix, module->parent, module->leaf, suffix);
    return name;
}

double model_parameter_count(const Model *model) {
    double count = 0;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        count += (double)module->held.matrices * module->held.rows * module->held.cols;
    }
    return count;
}

bool model_can_divide_cache(const Model *model) {
    for (size_t i = 0; i < model->states.count; i++)
        if (!model->states.items[i].is_replicated) return false;
    return model->mesh.sizes.tp > 1;
}
