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
    return group->communicator && !pass->device->in_dry_run;
}

void exchange_gather_into(const Pass *pass, GroupKind kind, Tensor all, Tensor own) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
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
    exchange_gather_into(pass, kind, all, t);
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

void exchange_reduce_scatter(const Pass *pass, GroupKind kind, Tensor own, Tensor all) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    if (is_sending(pass, group))
        communicator_reduce_scatter(group->communicator, own.data, all.data, count_of(own), own.type);
    if (!group->communicator) RUN(pass->device, copy, own, tensor_rows(all, 0, own.rows));
}

// A reduce-scatter that sums in rank order. NCCL's own order depends on where a value lies in the buffer, so
// it isn't batch-invariant.
static void add_in_rank_order(const Pass *pass, GroupKind kind, Tensor out, Tensor all, bool accumulate) {
    Tensor terms = exchange_all_to_all(pass, kind, TEMPORARY, all);
    RUN(pass->device, sum_rows, out, terms, NULL, NULL, NULL, accumulate);
}

// This member's part of the sum of the members' `all`.
static Tensor sum_own_part(const Pass *pass, GroupKind kind, Tensor all, bool in_rank_order) {
    Tensor own = take_like(pass, TEMPORARY, all, all.rows / pass->model->mesh.groups[kind].place.count);
    if (in_rank_order)
        add_in_rank_order(pass, kind, own, all, false);
    else
        exchange_reduce_scatter(pass, kind, own, all);
    return own;
}

// An all-reduce in rank order. Each rank sums an equal part of the rows, and all sum the rows left over.
static void sum_in_rank_order(const Pass *pass, GroupKind kind, Tensor t) {
    const MeshGroup *group = &pass->model->mesh.groups[kind];
    Mark mark = pass->device->top;
    int part = t.rows > FEW_ROWS ? t.rows / group->place.count : 0, parted = part * group->place.count;
    if (part) {
        Tensor own = sum_own_part(pass, kind, tensor_rows(t, 0, parted), true);
        exchange_gather_into(pass, kind, tensor_rows(t, 0, parted), own);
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
    if (pass->divides_rows) return sum_own_part(pass, GROUP_TENSOR, t, false);
    exchange_sum(pass, GROUP_TENSOR, t);
    return t;
}

Tensor exchange_own_terms(const Pass *pass, Tensor t) {
    bool exact = pass->device->backend->exact;
    if (exact && pass->divides_rows) return exchange_all_to_all(pass, GROUP_TENSOR, TEMPORARY, t);
    if (exact && t.rows <= FEW_ROWS) return exchange_gather(pass, GROUP_TENSOR, TEMPORARY, t);
    return exchange_own_sum(pass, t);
}

static int group_replicas(const Pass *pass) {
    return pass->model->mesh.groups[GROUP_EXPERT_PARALLEL].place.count;
}

// A replica's ranks have the same rows. Between nodes, each sends only its own part of them, and the
// receiving replica passes them round over its faster links. Sums go back the same way. So a row crosses
// once, and not tp times.
static bool relays(const Pass *pass) {
    int tp = pass->model->mesh.sizes.tp;
    return tp > 1 && tp * group_replicas(pass) > MAX(tp, NODE_GPUS);
}

static bool is_ordered(const Pass *pass, Summand summand) {
    return summand == OUTPUTS && pass->device->backend->exact;
}

Tensor exchange_to_experts(const Pass *pass, Lifetime lifetime, Tensor t) {
    if (!relays(pass) || !pass->divides_rows)
        return exchange_gather(pass, GROUP_EXPERT_PARALLEL, lifetime, t);
    return exchange_all_rows(pass, lifetime,
                             exchange_gather(pass, GROUP_EXPERT_PARALLEL, TEMPORARY, pass_own_rows(pass, t)));
}

// Where expert-parallel groups share a replica's rows, a row's place in the batch decides which ranks hold
// its terms. They must then be summed apart from the shared expert's, among which their order would vary.
static bool sums_apart(const Pass *pass, Summand summand) {
    return is_ordered(pass, summand) && pass->model->mesh.expert_rows.count > 1;
}

Tensor exchange_open_experts(const Pass *pass, Summand summand, Tensor out) {
    if (group_replicas(pass) == 1 && !sums_apart(pass, summand)) return out;
    Tensor sums = pass_tensor(pass, TEMPORARY, group_replicas(pass) * out.rows, 1, out.cols);
    pass_zero(pass, sums);
    return sums;
}

// `whole` is the same on every rank of the replica, so one adds it.
static void add_once(const Pass *pass, Tensor out, Tensor whole) {
    if (pass->model->mesh.groups[GROUP_TENSOR].place.index == 0) RUN(pass->device, add, out, out, whole);
}

// Sums within each replica, and then across them. Exact mode keeps that order even for undivided rows.
static void close_relayed(const Pass *pass, bool in_rank_order, Tensor out, Tensor sums) {
    if (pass->divides_rows)
        sums = sum_own_part(pass, GROUP_TENSOR, sums, in_rank_order);
    else
        exchange_sum(pass, GROUP_TENSOR, sums);
    Tensor own = sum_own_part(pass, GROUP_EXPERT_PARALLEL, sums, in_rank_order),
           rows = pass_own_rows(pass, out);
    if (in_rank_order)
        add_once(pass, out, exchange_all_rows(pass, TEMPORARY, own));
    else
        RUN(pass->device, add, rows, rows, own);
}

void exchange_close_experts(const Pass *pass, Summand summand, Tensor out, Tensor sums) {
    bool in_rank_order = is_ordered(pass, summand);
    if (sums_apart(pass, summand)) {
        exchange_sum(pass, GROUP_TENSOR, sums);
        add_once(pass, out, sums);
    } else if (relays(pass) && (in_rank_order || pass->divides_rows)) {
        close_relayed(pass, in_rank_order, out, sums);
    } else if (group_replicas(pass) > 1 && in_rank_order) {
        add_in_rank_order(pass, GROUP_EXPERT_PARALLEL, out, sums, true);
    } else if (group_replicas(pass) > 1) {
        Tensor own = sum_own_part(pass, GROUP_EXPERT_PARALLEL, sums, false);
        RUN(pass->device, add, out, out, own);
    }
}
