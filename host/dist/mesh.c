#include "host/dist/mesh.h"

#include "host/base/memory.h"
#include "host/dist/world.h"

bool parallel_check(Parallel sizes, Error *error) {
    int64_t set = (int64_t)sizes.ep * sizes.etp;
    if (sizes.ranks % sizes.tp || sizes.ranks % set)
        return FAIL(error, "tp=%d and ep*etp=%d*%d must each divide the number of ranks, %d", sizes.tp,
                    sizes.ep, sizes.etp, sizes.ranks);
    return set % sizes.tp == 0 || sizes.tp % set == 0 ||
           FAIL(error, "one of tp=%d and ep*etp=%d*%d must divide the other", sizes.tp, sizes.ep, sizes.etp);
}

Mesh mesh_place(Parallel sizes, int rank) {
    int tp = sizes.tp, etp = sizes.etp, set = sizes.ep * etp, block = MAX(tp, set), sets = sizes.ranks / set;
    Mesh mesh = {
        .sizes = sizes,
        .experts = {rank % set / etp, sizes.ep},
        .expert_slice = {rank % etp, etp},
        .expert_rows = {rank % block / set, block / set},
        .sequences = {rank / tp, sizes.ranks / tp},
    };
    mesh.groups[GROUP_TENSOR] = (Group){{rank % tp, tp}, rank / tp};
    mesh.groups[GROUP_FEED] = (Group){{rank % block / tp, block / tp}, rank / block * tp + rank % tp};
    mesh.groups[GROUP_ALL] = (Group){{rank, sizes.ranks}, 0};
    mesh.groups[GROUP_DATA] = (Group){mesh.sequences, rank % tp};
    mesh.groups[GROUP_EXPERT_HOLDERS] =
        (Group){{rank / set * etp + rank % etp, sets * etp}, mesh.experts.index};
    mesh.groups[GROUP_EXPERT_DATA] = (Group){{rank / set, sets}, rank % set};
    return mesh;
}

Mesh mesh_stand_in(Parallel sizes) {
    Mesh mesh = mesh_place(sizes, 0);
    mesh.sequences.count = 1;
    return mesh;
}

// An earlier kind that groups the ranks in the same way, or `kind` itself. A communicator costs memory.
static GroupKind first_alike(Parallel sizes, GroupKind kind) {
    for (GroupKind other = 0; other < kind; other++) {
        bool alike = true;
        for (int rank = 0; alike && rank < sizes.ranks; rank++) {
            Mesh mesh = mesh_place(sizes, rank);
            Group a = mesh.groups[kind], b = mesh.groups[other];
            alike = a.color == b.color && a.place.count == b.place.count;
        }
        if (alike) return other;
    }
    return kind;
}

bool mesh_connect(Mesh *mesh, Backend *backend, Error *error) {
    for (GroupKind kind = 0; world_size() > 1 && kind < GROUP_KINDS; kind++) {
        Group *group = &mesh->groups[kind];
        if (group->place.count == 1) continue;
        GroupKind first = first_alike(mesh->sizes, kind);
        group->communicator =
            first < kind ? mesh->groups[first].communicator : communicator_open(backend, group->color, error);
        if (!world_agree(group->communicator != NULL, error)) return false;
    }
    return true;
}

void mesh_disconnect(Mesh *mesh) {
    for (GroupKind kind = 0; kind < GROUP_KINDS; kind++) {
        if (mesh->groups[kind].communicator && first_alike(mesh->sizes, kind) == kind)
            communicator_close(mesh->groups[kind].communicator);
        mesh->groups[kind].communicator = NULL;
    }
}
