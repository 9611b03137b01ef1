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
        .rows = {rank % tp, tp},
        .sequences = {rank / tp, sizes.ranks / tp},
    };
    mesh.groups[GROUP_TENSOR] = (MeshGroup){{rank % tp, tp}, rank / tp};
    mesh.groups[GROUP_EXPERT_PARALLEL] =
        (MeshGroup){{rank % block / tp, block / tp}, rank / block * tp + rank % tp};
    mesh.groups[GROUP_ALL] = (MeshGroup){{rank, sizes.ranks}, 0};
    mesh.groups[GROUP_DATA] = (MeshGroup){mesh.sequences, rank % tp};
    mesh.groups[GROUP_EXPERT_HOLDERS] =
        (MeshGroup){{rank / set * etp + rank % etp, sets * etp}, mesh.experts.index};
    mesh.groups[GROUP_EXPERT_DATA] = (MeshGroup){{rank / set, sets}, rank % set};
    int copies = sizes.key_copies;
    mesh.groups[GROUP_KEY_HOLDERS] =
        copies
            ? (MeshGroup){{rank / tp * copies + rank % copies, sizes.ranks / tp * copies}, rank % tp / copies}
            : (MeshGroup){{0, 1}, rank};
    return mesh;
}

Mesh mesh_stand_in(Parallel sizes) {
    Mesh mesh = mesh_place(sizes, 0);
    mesh.sequences.count = 1;
    mesh.rows.index = sizes.tp - 1;
    return mesh;
}

static bool have_same_members(Parallel sizes, GroupKind a, GroupKind b) {
    Mesh first = mesh_place(sizes, 0);
    for (int rank = 1; rank < sizes.ranks; rank++) {
        Mesh mesh = mesh_place(sizes, rank);
        if ((mesh.groups[a].color == first.groups[a].color) !=
            (mesh.groups[b].color == first.groups[b].color))
            return false;
    }
    return true;
}

int mesh_communicators(Parallel sizes) {
    int count = 0;
    for (GroupKind kind = 0; kind < GROUP_KINDS; kind++) {
        GroupKind earlier = 0;
        while (earlier < kind && !have_same_members(sizes, earlier, kind)) earlier++;
        count += earlier == kind && mesh_place(sizes, 0).groups[kind].place.count > 1;
    }
    return count;
}

bool mesh_connect(Mesh *mesh, Backend *backend, Error *error) {
    for (MeshGroup *group = mesh->groups; world_size() > 1 && group < mesh->groups + GROUP_KINDS; group++) {
        if (group->place.count == 1) continue;
        group->communicator = communicator_open(backend, group->color, error);
        if (!group->communicator) return false;
        bool has_all_to_all =
            group == &mesh->groups[GROUP_TENSOR] || group == &mesh->groups[GROUP_EXPERT_PARALLEL];
        if (has_all_to_all && !communicator_connect_pairs(group->communicator, error)) return false;
    }
    return true;
}

void mesh_disconnect(Mesh *mesh) {
    for (GroupKind kind = 0; kind < GROUP_KINDS; kind++) communicator_close(mesh->groups[kind].communicator);
}
