#include "host/model/exchange.h"

static size_t count_of(Tensor t) {
    return t.rows * t.row_stride;
}

// Up to this many, gathering every rank's rows is one short collective in place of two.
enum { FEW_ROWS = 32 };

Tensor exchange_gather(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return t;
    Tensor all = t; // with its stride, which needn't be the workspace's
    all.rows *= group->place.count;
    all.data = workspace_take(pass->device, lifetime, count_of(all) * dtype_size(t.type));
    if (group->communicator && !pass->device->rehearsing)
        communicator_all_gather(group->communicator, all.data, t.data, count_of(t), t.type);
    for (int member = 0; !group->communicator && member < group->place.count; member++)
        RUN(pass->device, copy, tensor_rows(all, member * t.rows, t.rows), t);
    return all;
}

// A library's order of summation depends on where a value lies in the buffer. This one is the ranks' order:
// `out` gains this rank's part of every rank's `all`.
static void add_in_rank_order(const Pass *pass, const MeshGroup *group, Tensor out, Tensor all) {
    Tensor terms = pass_like(pass, TEMPORARY, all);
    if (!group->communicator)
        RUN(pass->device, copy, terms, all);
    else if (!pass->device->rehearsing)
        communicator_all_to_all(group->communicator, terms.data, all.data, count_of(out), all.type);
    RUN(pass->device, sum_rows, out, terms, NULL, NULL, NULL);
}

// Each rank sums an equal part of the rows for all, and every rank sums those that are left over.
static void sum_in_rank_order(const Pass *pass, GroupKind kind, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    Mark mark = pass->device->top;
    int part = t.rows > FEW_ROWS ? t.rows / group->place.count : 0, parted = part * group->place.count;
    if (part) {
        Tensor own = pass_tensor(pass, TEMPORARY, part, 1, t.cols);
        pass_zero(pass, own);
        add_in_rank_order(pass, group, own, tensor_rows(t, 0, parted));
        if (group->communicator && !pass->device->rehearsing)
            communicator_all_gather(group->communicator, t.data, own.data, count_of(own), t.type);
    }
    if (parted < t.rows) {
        Tensor rest = tensor_rows(t, parted, t.rows - parted),
               terms = exchange_gather(pass, kind, TEMPORARY, rest);
        pass_zero(pass, rest);
        RUN(pass->device, sum_rows, rest, terms, NULL, NULL, NULL);
    }
    workspace_return(pass->device, TEMPORARY, mark);
}

void exchange_sum(const Pass *pass, GroupKind kind, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return;
    if (pass->device->backend->exact)
        sum_in_rank_order(pass, kind, t);
    else if (group->communicator && !pass->device->rehearsing)
        communicator_all_reduce(group->communicator, t.data, count_of(t), t.type);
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
    if (pass->device->backend->exact) {
        add_in_rank_order(pass, group, out, all);
        return;
    }
    Tensor own = pass_like(pass, TEMPORARY, out);
    if (!group->communicator)
        RUN(pass->device, copy, own, tensor_rows(all, 0, out.rows));
    else if (!pass->device->rehearsing)
        communicator_reduce_scatter(group->communicator, own.data, all.data, count_of(own), own.type);
    RUN(pass->device, add, out, out, own);
}

// Where sets of experts share a replica's rows, a row's place in the batch decides which ranks hold its
// terms. They must then be summed apart from the shared expert's, among which their order would vary.
static bool sums_experts_apart(const Pass *pass) {
    return pass->device->backend->exact && pass->model->mesh.expert_rows.count > 1;
}

Tensor exchange_open_experts(const Pass *pass, Tensor out) {
    if (!sums_experts_apart(pass)) return exchange_open_sum(pass, GROUP_FEED, out);
    Tensor sums = pass_like(pass, TEMPORARY, out);
    pass_zero(pass, sums);
    return sums;
}

void exchange_close_experts(const Pass *pass, Tensor out, Tensor sums) {
    if (!sums_experts_apart(pass)) {
        exchange_close_sum(pass, GROUP_FEED, out, sums);
        return;
    }
    exchange_sum(pass, GROUP_TENSOR, sums);
    if (pass->model->mesh.groups[GROUP_TENSOR].place.index == 0) RUN(pass->device, add, out, out, sums);
}
