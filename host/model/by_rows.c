#include "host/model/by_rows.h"

#include "host/model/exchange.h"

int by_rows_count(const Pass *pass) {
    return pass->slots.count ? pass->slots.count
                             : pass->rows / (pass->divides_rows ? pass->model->mesh.sizes.tp : 1);
}

Layout by_rows_layout(const Pass *pass) {
    if (pass->slots.count) return pass->slots.layout;
    Layout layout = pass->layout;
    layout.first_query = share_start(pass->model->mesh.rows, pass->rows);
    return layout;
}

// Copies each row with its padding, since the index weights' width needn't be a multiple of 8.
static Tensor gather(const Pass *pass, Lifetime lifetime, Tensor in, const int32_t *rows, int count) {
    Tensor out = workspace_tensor(pass->device, lifetime, in.type, count, 1, in.cols);
    int padded = (int)out.row_stride;
    RUN(pass->device, gather_rows, tensor_cols(out, 0, padded), tensor_cols(in, 0, padded), rows);
    return out;
}

Tensor by_rows_pick(const Pass *pass, Tensor all) {
    const Slots *slots = &pass->slots;
    if (!slots->count) return pass_own_rows(pass, all);
    size_t first = (size_t)pass->model->mesh.groups[GROUP_TENSOR].place.index * slots->count;
    return gather(pass, TEMPORARY, all, slots->row_of_slot + first, slots->count);
}

Tensor by_rows_from_own(const Pass *pass, Tensor own) {
    return pass->slots.count ? by_rows_pick(pass, exchange_all_rows(pass, TEMPORARY, own)) : own;
}

Tensor heads_to_rows(const Pass *pass, Lifetime lifetime, Tensor by_heads) {
    int ranks = pass->model->mesh.sizes.tp;
    Tensor by_rows = pass_tensor(pass, lifetime, by_rows_count(pass), ranks * by_heads.heads, by_heads.cols);
    Mark mark = pass->device->top;
    Tensor sent = tensor_join(by_heads);
    if (pass->slots.count)
        sent = gather(pass, TEMPORARY, sent, pass->slots.row_of_slot, ranks * by_rows.rows);
    Tensor parts = exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, sent);
    RUN(pass->device, copy, tensor_split(tensor_join(by_rows), ranks), parts_as_heads(parts, ranks));
    workspace_return(pass->device, TEMPORARY, mark);
    return by_rows;
}

Tensor rows_to_heads(const Pass *pass, Lifetime lifetime, Tensor by_rows) {
    int ranks = pass->model->mesh.sizes.tp, heads = by_rows.heads / ranks;
    Tensor parts = pass_tensor(pass, TEMPORARY, ranks * by_rows.rows, 1, heads * by_rows.cols);
    RUN(pass->device, copy, parts_as_heads(parts, ranks), tensor_split(tensor_join(by_rows), ranks));
    parts = exchange_all_to_all(pass, GROUP_TENSOR, pass->slots.count ? TEMPORARY : lifetime, parts);
    if (pass->slots.count) parts = gather(pass, lifetime, parts, pass->slots.slot_of_row, pass->rows);
    return tensor_split(parts, heads);
}
