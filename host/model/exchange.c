#include "host/model/exchange.h"

static size_t count_of(Tensor t) {
    return t.rows * t.row_stride;
}

// `t` with other rows, and with its stride, which needn't be the workspace's.
static Tensor take_like(const Pass *pass, Lifetime lifetime, Tensor t, int rows) {
    t.rows = rows;
    t.data = workspace_take(pass->device, lifetime, count_of(t) * dtype_size(t.type));
    return t;
}

static bool is_sending(const Pass *pass, const MeshGroup *group) {
    return group->communicator && !pass->device->rehearsing;
}

static void gather_into(const Pass *pass, const MeshGroup *group, Tensor all, Tensor own) {
    if (is_sending(pass, group))
        communicator_all_gather(group->communicator, all.data, own.data, count_of(own), own.type);
    if (group->communicator) return;
    own.heads = group->place.count;
    own.head_stride = 0;
    RUN(pass->device, copy, parts_as_heads(all, group->place.count), own);
}

Tensor exchange_gather(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return t;
    Tensor all = take_like(pass, lifetime, t, t.rows * group->place.count);
    gather_into(pass, group, all, t);
    return all;
}

Tensor exchange_all_to_all(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    Tensor parts = take_like(pass, lifetime, t, t.rows);
    if (is_sending(pass, group))
        communicator_all_to_all(group->communicator, parts.data, t.data, count_of(t) / group->place.count,
                                t.type);
    if (!group->communicator) RUN(pass->device, copy, parts, t);
    return parts;
}

static Tensor reduce_scatter(const Pass *pass, GroupKind kind, Tensor all) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    Tensor own = take_like(pass, TEMPORARY, all, all.rows / group->place.count);
    if (is_sending(pass, group))
        communicator_reduce_scatter(group->communicator, own.data, all.data, count_of(own), own.type);
    if (!group->communicator) RUN(pass->device, copy, own, tensor_rows(all, 0, own.rows));
    return own;
}

// A library's order of summation depends on where a value lies in the buffer. This one is the ranks' order:
// `out` gets this rank's part of every rank's `all`.
static void add_in_rank_order(const Pass *pass, GroupKind kind, Tensor out, Tensor all, bool accumulate) {
    Tensor terms = exchange_all_to_all(pass, kind, TEMPORARY, all);
    RUN(pass->device, sum_rows, out, terms, NULL, NULL, NULL, accumulate);
}

// Each rank sums an equal part of the rows for all, and every rank sums those that are left over.
static void sum_in_rank_order(const Pass *pass, GroupKind kind, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    Mark mark = pass->device->top;
    int part = t.rows > FEW_ROWS ? t.rows / group->place.count : 0, parted = part * group->place.count;
    if (part) {
        Tensor own = pass_tensor(pass, TEMPORARY, part, 1, t.cols);
        add_in_rank_order(pass, kind, own, tensor_rows(t, 0, parted), false);
        gather_into(pass, group, tensor_rows(t, 0, parted), own);
    }
    if (parted < t.rows) {
        Tensor rest = tensor_rows(t, parted, t.rows - parted),
               terms = exchange_gather(pass, kind, TEMPORARY, rest);
        RUN(pass->device, sum_rows, rest, terms, NULL, NULL, NULL, false);
    }
    workspace_return(pass->device, TEMPORARY, mark);
}

void exchange_sum(const Pass *pass, GroupKind kind, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (group->place.count == 1) return;
    if (pass->device->backend->exact)
        sum_in_rank_order(pass, kind, t);
    else if (is_sending(pass, group))
        communicator_all_reduce(group->communicator, t.data, count_of(t), t.type);
}

Tensor exchange_all_rows(const Pass *pass, Lifetime lifetime, Tensor own) {
    return pass->divides_rows ? exchange_gather(pass, GROUP_TENSOR, lifetime, own) : own;
}

Tensor exchange_own_sum(const Pass *pass, Tensor t) {
    if (pass->divides_rows) return reduce_scatter(pass, GROUP_TENSOR, t);
    exchange_sum(pass, GROUP_TENSOR, t);
    return t;
}

Tensor exchange_own_terms(const Pass *pass, Tensor t) {
    bool exact = pass->device->backend->exact;
    if (exact && pass->divides_rows) return exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, t);
    if (exact && t.rows <= FEW_ROWS) return exchange_gather(pass, GROUP_TENSOR, TEMPORARY, t);
    return exchange_own_sum(pass, t);
}

Tensor exchange_open_sum(const Pass *pass, GroupKind kind, Tensor out) {
    int members = pass->model->mesh.groups[kind].place.count;
    if (members == 1) return out;
    Tensor all = pass_tensor(pass, TEMPORARY, members * out.rows, 1, out.cols);
    pass_zero(pass, all);
    return all;
}

void exchange_close_sum(const Pass *pass, GroupKind kind, Tensor out, Tensor all) {
    if (pass->model->mesh.groups[kind].place.count == 1) return;
    if (pass->device->backend->exact) {
        add_in_rank_order(pass, kind, out, all, true);
        return;
    }
    Tensor own = reduce_scatter(pass, kind, all);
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
