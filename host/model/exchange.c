#include "host/model/exchange.h"

static size_t count_of(Tensor t) {
    return t.rows * t.row_stride;
}

void exchange_sum(const Pass *pass, GroupKind kind, Tensor t) {
    Communicator *communicator = pass->model->mesh.groups[kind].communicator;
    if (communicator && !pass->device->rehearsing)
        communicator_all_reduce(communicator, t.data, count_of(t), t.type);
}

Tensor exchange_gather(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return t;
    Tensor all = workspace_tensor(pass->device, lifetime, t.type, group->place.count * t.rows, 1, t.cols);
    if (group->communicator && !pass->device->rehearsing)
        communicator_all_gather(group->communicator, all.data, t.data, count_of(t), t.type);
    for (int member = 0; !group->communicator && member < group->place.count; member++)
        RUN(pass->device, copy, tensor_rows(all, member * t.rows, t.rows), t);
    return all;
}

Tensor exchange_open_sum(const Pass *pass, GroupKind kind, Tensor out) {
    int members = pass->model->mesh.groups[kind].place.count;
    if (members == 1) return out;
    Tensor all = pass_tensor(pass, TEMPORARY, members * out.rows, 1, out.cols);
    pass_zero(pass, all);
    return all;
}

void exchange_close_sum(const Pass *pass, GroupKind kind, Tensor out, Tensor all) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return;
    Tensor own = pass_like(pass, TEMPORARY, out);
    if (!group->communicator)
        RUN(pass->device, copy, own, tensor_rows(all, 0, out.rows));
    else if (!pass->device->rehearsing)
        communicator_reduce_scatter(group->communicator, own.data, all.data, count_of(own), own.type);
    RUN(pass->device, add, out, out, own);
}
