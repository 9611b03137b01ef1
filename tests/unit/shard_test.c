// Random models on every layout that they allow: each weight has one home in a replica, and the groups that
// sum gradients are exactly the ranks that hold the same slice.
#include "host/model/shard.h"
#include "tests/unit/check.h"
#include "tests/unit/description.h"

enum { MOST_RANKS = 16 };

static int layouts, copying_layouts;

static int random_size(int unit) {
    return unit * (draw(0, 1) ? 3 : 1) << draw(0, 3);
}

static Model *random_model(void) {
    int key_heads = draw(1, 4) << draw(0, 2);
    Sizes sizes = {draw(1, 300),    key_heads * draw(1, 4),          draw(0, 2) ? key_heads : 0,
                   random_size(16), draw(0, 2) ? random_size(1) : 0, random_size(16)};
    Error error;
    Model *model = declare_sized(sizes, &error);
    if (!model) puts(error.message);
    return model;
}

static int shared(int a, int a_size, int b, int b_size) {
    return MAX(MIN(a + a_size, b + b_size) - MAX(a, b), 0);
}

static int overlap(Slice a, Slice b) {
    return shared(a.first_matrix, a.matrices, b.first_matrix, b.matrices) *
           shared(a.first_row, a.rows, b.first_row, b.rows) *
           shared(a.first_col, a.cols, b.first_col, b.cols);
}

static void check_module(const Module *module, const Mesh *meshes, int ranks) {
    GroupKind copies = module->role == ROLE_EXPERT   ? GROUP_EXPERT_DATA
                       : module->split == SPLIT_NONE ? GROUP_ALL
                                                     : GROUP_DATA;
    if (module->split == SPLIT_KEY_HEADS && meshes->sizes.key_copies) copies = GROUP_KEY_HOLDERS;
    Slice whole = {0, module->matrices, 0, module->rows, 0, module->cols};
    int covered = 0;
    for (int rank = 0; rank < ranks; rank++) {
        Slice slice = module_slice(module, &meshes[rank]);
        int size = slice.matrices * slice.rows * slice.cols;
        CHECK(size > 0 && overlap(slice, whole) == size && slice.first_col % NVFP4_BLOCK == 0);
        if (meshes[rank].groups[copies].place.index == 0) covered += size;
        for (int other = 0; other < rank; other++) {
            bool is_copy = meshes[other].groups[copies].color == meshes[rank].groups[copies].color;
            CHECK(overlap(slice, module_slice(module, &meshes[other])) == (is_copy ? size : 0));
        }
    }
    CHECK(covered == overlap(whole, whole));
}

// A communicator numbers the ranks of one colour in order, and each rank's place must agree.
static void check_groups(const Mesh *meshes, int ranks) {
    for (GroupKind kind = 0; kind < GROUP_KINDS; kind++) {
        for (int rank = 0; rank < ranks; rank++) {
            Share place = {0};
            for (int other = 0; other < ranks; other++) {
                bool is_member = meshes[other].groups[kind].color == meshes[rank].groups[kind].color;
                place.index += is_member && other < rank;
                place.count += is_member;
            }
            Share given = meshes[rank].groups[kind].place;
            CHECK(given.index == place.index && given.count == place.count);
        }
    }
}

static void check_layout(const Model *model, Parallel sizes) {
    Error error;
    if (!shard_check(model, sizes, &error)) return;
    sizes = shard_complete(model, sizes);
    copying_layouts += sizes.key_copies > 0;
    layouts += sizes.tp * sizes.ep * sizes.etp > 1;
    Mesh meshes[MOST_RANKS] = {0};
    for (int rank = 0; rank < sizes.ranks; rank++) meshes[rank] = mesh_place(sizes, rank);
    check_groups(meshes, sizes.ranks);
    for (size_t i = 0; i < model->modules.count; i++)
        check_module(model->modules.items[i], meshes, sizes.ranks);
}

int main(void) {
    for (int i = 0; i < 1000; i++) {
        Model *model = random_model();
        if (!model) return 1;
        int ranks = draw(1, MOST_RANKS);
        Error error;
        CHECK(shard_check(model, shard_choose(model, ranks), &error));
        for (int tp = 1; tp <= ranks; tp++)
            for (int ep = 1; ep <= ranks; ep++)
                for (int etp = 1; ep * etp <= ranks; etp++)
                    check_layout(model, (Parallel){ranks, tp, ep, etp});
        model_release(model);
    }
    CHECK(layouts > 500 && copying_layouts > 20);
    return check_status();
}
