// Plants faults in a load of the second of two expert-parallel shares, which the audit must name.
#include "host/weights/audit.h"
#include "host/weights/load.h"
#include "tests/unit/check.h"

#define FOLDER "tests/cases/glm_sharded/model"

static void shift_experts(Model *model, int by) {
    for (size_t i = 0; i < model->modules.count; i++)
        if (model->modules.items[i]->role == ROLE_EXPERT) model->modules.items[i]->held.first_matrix += by;
}

static void check_fault(Model *model, const WeightSource *source, const char *named) {
    Error error = {""};
    CHECK(!model_audit(model, source, &error) && strstr(error.message, named));
}

int main(void) {
    Error error;
    Model *model = model_declare(FOLDER "/config.json", &error);
    WeightSource source = {model ? tensor_files_open_model(FOLDER, &error) : NULL};
    if (!source.files || !device_open(&model->device, NULL, &error) ||
        !model_allocate(model, &source, mesh_place((Parallel){2, 1, 2, 1}, 1), &error))
        return puts(error.message), 1;

    // Every rank reads rank 0's experts.
    shift_experts(model, -2);
    CHECK(model_load(model, &source, &error));
    shift_experts(model, 2);
    check_fault(model, &source, "of model.layers.1.mlp.experts.2.gate_proj.weight in device memory");

    // The plan itself leaves experts out.
    CHECK(model_load(model, &source, &error));
    model->mesh.sizes.ranks = 1;
    check_fault(model, &source, "the ranks hold 50% of model.layers.1.mlp.experts.gate_proj");

    tensor_files_close(source.files);
    model_release(model);
    return check_status();
}
