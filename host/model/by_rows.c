#include "host/model/by_rows.h"

#include "host/model/exchange.h"

int by_rows_count(const Pass *pass) {
    return pass->rows / pass->model->mesh.sizes.tp;
}

Layout by_rows_layout(const Pass *pass) {
    Layout layout = pass->layout;
    layout.first_query = share_start(pass->model->mesh.rows, pass->rows);
    return layout;
}

Tensor heads_to_rows(const Pass *pass, Lifetime lifetime, Tensor by_heads) {
    int ranks = pass->model->mesh.sizes.tp;
    Tensor by_rows = pass_tensor(pass, lifetime, by_rows_count(pass), ranks * by_heads.heads, by_heads.cols);
    Mark mark = pass->device->top;
    Tensor parts = exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, tensor_join(by_heads));
    RUN(pass->device, copy, tensor_split(tensor_join(by_rows), ranks), parts_as_heads(parts, ranks));
    workspace_return(pass->device, TEMPORARY, mark);
    return by_rows;
}

Tensor rows_to_heads(const Pass *pass, Lifetime lifetime, Tensor by_rows) {
    int ranks = pass->model->mesh.sizes.tp, heads = by_rows.heads / ranks;
    Tensor parts = pass_tensor(pass, TEMPORARY, ranks * by_rows.rows, 1, heads * by_rows.cols);
    RUN(pass->device, copy, parts_as_heads(parts, ranks), tensor_split(tensor_join(by_rows), ranks));
    return tensor_split(exchange_all_to_all(pass, GROUP_TENSOR, lifetime, parts), heads);
}
