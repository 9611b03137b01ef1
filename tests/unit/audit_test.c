// Plants faults in a load of the second of two expert-parallel shares, which the audit must name.
#include <unistd.h>

#include "host/weights/audit.h"
#include "host/weights/export.h"
#include "host/weights/load.h"
#include "tests/unit/check.h"
#include "tests/unit/description.h"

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
    char folder[] = "/tmp/qhost-audit-XXXXXX";
    Model *model = declare_sized((Sizes){40, 2, 0, 32, 4, 32}, &error);
    for (size_t i = 0; model && i < model->modules.count; i++)
        model->modules.items[i]->quantize = model->modules.items[i]->role == ROLE_EXPERT;
    if (!model || !mkdtemp(folder) ||
        !model_export(model, &(WeightSource){.seed = 1}, folder, 1 << 30, &error))
        return puts(error.message), 1;
    WeightSource source = {tensor_files_open_model(folder, &error)};
    if (source.files) unlink(source.files->files.items[0].path); // it stays open
    rmdir(folder);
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
