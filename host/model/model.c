#include "host/model/model.h"

#include <stdio.h>

Model *model_retain(Model *model) {
    model->owners++;
    return model;
}

static void free_last_tensors(Model *model, size_t modules, size_t vectors) {
    for (; modules > 0; modules--) {
        Module *module = model->modules.items[--model->modules.count];
        free(module->parent);
        free(module->leaf);
        free(module->stack.name);
        free(module);
    }
    for (; vectors > 0; vectors--) {
        Vector *vector = model->vectors.items[--model->vectors.count];
        free(vector->name);
        free(vector);
    }
}

static void free_stack(const Stack *stack) {
    for (int i = 0; i < stack->count; i++) free(stack->blocks[i].own);
    free(stack->blocks);
}

void model_drop_mtp(Model *model) {
    free_last_tensors(model, model->mtp.modules, model->mtp.vectors);
    free_stack(&model->mtp.stack);
    model->mtp = (Mtp){0};
}

void model_release(Model *model) {
    if (--model->owners) return;
    mesh_disconnect(&model->mesh);
    device_release(&model->device, model->weights, model->weight_bytes);
    device_release(&model->device, model->drawn_routes.picks, model->drawn_routes.bytes);
    device_close(&model->device);
    model_drop_mtp(model);
    free_last_tensors(model, model->modules.count, model->vectors.count);
    free(model->modules.items);
    free(model->vectors.items);
    free_stack(&model->trunk);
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

DType model_state_type(const Model *model, StateSpec state) {
    return state.is_fp32 ? DTYPE_F32 : model->device.backend->activation_type;
}

size_t model_state_bytes(const Model *model, StateKind kind) {
    size_t bytes = 0;
    for (size_t i = 0; i < model->states.count; i++) {
        StateSpec state = model->states.items[i];
        if (state.kind == kind) bytes += state.cols * dtype_size(model_state_type(model, state));
    }
    return bytes;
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
