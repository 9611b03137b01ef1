// Random models on every layout that they allow: each weight has one home in a replica, and the groups that
// sum gradients are exactly the ranks that hold the same slice.
#include <unistd.h>

#include "host/model/shard.h"
#include "tests/unit/check.h"

enum { MOST_RANKS = 16 };

static int layouts;

static Model *random_model(void) {
    static const char *const types[] = {"llama", "qwen3_moe", "deepseek_v3"};
    char path[] = "/tmp/qhost-shard-XXXXXX";
    int descriptor = mkstemp(path), key_heads = draw(1, 4) << draw(0, 2);
    dprintf(descriptor,
            "{\"model_type\":\"%s\",\"num_hidden_layers\":2,\"first_k_dense_replace\":1,\"hidden_size\":32,"
            "\"head_dim\":16,\"q_lora_rank\":16,\"kv_lora_rank\":16,\"qk_nope_head_dim\":8,"
            "\"qk_rope_head_dim\":8,\"v_head_dim\":16,\"num_experts_per_tok\":1,\"num_key_value_heads\":%d,",
            types[draw(0, 2)], key_heads);
    dprintf(descriptor, "\"num_attention_heads\":%d,", key_heads * draw(1, 3));
    const char *const fields[] = {"intermediate_size", "moe_intermediate_size", "num_experts",
                                  "n_routed_experts"};
    for (int i = 0; i < 4; i++) {
        int odd = draw(0, 1) ? 3 : 1;
        dprintf(descriptor, "\"%s\":%d,", fields[i], (i < 2 ? 16 : 1) * odd << draw(0, 3));
    }
    dprintf(descriptor, "\"vocab_size\":%d}", draw(1, 300));
    close(descriptor);
    Error error;
    Model *model = model_declare(path, &error);
    unlink(path);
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
    layouts += sizes.tp * sizes.ep * sizes.etp > 1;
    Mesh meshes[MOST_RANKS];
    for (int rank = 0; rank < sizes.ranks; rank++) meshes[rank] = mesh_place(sizes, rank);
    check_groups(meshes, sizes.ranks);
    for (size_t i = 0; i < model->modules.count; i++)
        check_module(model->modules.items[i], meshes, sizes.ranks);
}

int main(void) {
    for (int i = 0; i < 300; i++) {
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
    CHECK(layouts > 500);
    return check_status();
}
