#include "host/sample/cache.h"

size_t cache_state_bytes(const Model *model) {
    return model_state_bytes(model, STATE_PER_SEQUENCE) +
           model_state_bytes(model, STATE_WINDOW) * window_share(model->window) * PAGE_ROWS;
}

Tensor *cache_take(Model *model, CacheSize size) {
    Tensor *states = NEW(Tensor, model->states.count);
    for (size_t i = 0; i < model->states.count; i++) {
        StateSpec state = model->states.items[i];
        int pages = state.kind == STATE_WINDOW ? window_pages(size) : size.pages;
        int rows = state.kind == STATE_PER_SEQUENCE ? size.states : (pages + 1) * PAGE_ROWS;
        states[i] =
            workspace_tensor(&model->device, KEPT, model_state_type(model, state), rows, 1, state.cols);
    }
    return states;
}

void cache_copy_rows(const Pass *pass, const int32_t *from, const int32_t *to, int count) {
    Device *device = pass->device;
    Mark start = device->top;
    from = workspace_upload(device, TEMPORARY, from, count * sizeof *from);
    to = workspace_upload(device, TEMPORARY, to, count * sizeof *to);
    for (size_t i = 0; i < pass->model->states.count; i++) {
        if (pass->model->states.items[i].kind != STATE_PER_TOKEN) continue;
        Tensor cache = pass->states[i];
        Mark mark = device->top;
        Tensor rows = pass_tensor(pass, TEMPORARY, count, 1, cache.cols);
        RUN(device, gather_rows, rows, cache, from);
        RUN(device, scatter_rows, cache, rows, to);
        workspace_return(device, TEMPORARY, mark);
    }
    workspace_return(device, TEMPORARY, start);
}
