#include "host/adapter/peft.h"

#include <zlib.h>

#include "host/adapter/factors.h"
#include "host/dist/world.h"
#include "kernels/numbers.h"

bool peft_survey(LoraShape *shapes, bool *shared_outer, const Model *model, const char *path, Error *error) {
    PeftFolder *folder = peft_folder_open(path, error);
    bool read = folder && peft_folder_survey(shapes, folder, model, error), has_experts = false;
    *shared_outer = true;
    for (size_t i = 0; read && i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        if (!shapes[i].rank || module->role != ROLE_EXPERT) continue;
        has_experts = true;
        *shared_outer &= peft_folder_shares(folder, (Factor){module, .is_b = is_down(module)});
    }
    *shared_outer &= has_experts;
    peft_folder_close(folder);
    return world_agree(read, error);
}

typedef struct {
    Factor factor;
    size_t count;
    uLong checksum; // of this rank's block, as the buffer rounds it
} Stored;

typedef ARRAY(Stored) StoredList;

// Uploads a factor and adds its checksum to `stored`. If that is NULL, it only checks the values.
static bool read_factor(const Adapter *adapter, BufferKind kind, StoredList *stored, PeftFolder *folder,
                        Factor factor, Error *error) {
    const Lora *lora = adapter_lora(adapter, factor.module);
    Slice held = held_block(adapter, factor, factor.module->held);
    size_t count = (size_t)held.rows * held.cols;
    if (!count) return true;
    float *values =
        peft_folder_read(folder, factor, (LoraShape){lora->rank, .scale = lora->scale}, held, error);
    if (!values) return false;
    if (stored) {
        move_factor(adapter, kind, TO_DEVICE, factor, values);
        for (size_t i = 0; buffer_type(adapter, kind) == DTYPE_BF16 && i < count; i++)
            values[i] = bf16_decode(bf16_encode(values[i]));
        ARRAY_PUSH(*stored, (Stored){factor, count, crc32_z(0, (Bytef *)values, count * sizeof *values)});
    }
    free(values);
    return true;
}

static bool device_holds(const Adapter *adapter, BufferKind kind, Stored stored, Error *error) {
    float *held = NEW(float, stored.count);
    move_factor(adapter, kind, TO_HOST, stored.factor, held);
    bool equal = crc32_z(0, (Bytef *)held, stored.count * sizeof *held) == stored.checksum;
    free(held);
    return equal || FAIL(error, "load audit: %s in device memory isn't that of the file",
                         factor_key(stored.factor).text);
}

static bool has_shape(const Adapter *adapter, const Module *module, LoraShape found, const char *path,
                      Error *error) {
    const Lora *lora = adapter_lora(adapter, module);
    Name key = factor_key((Factor){module});
    if (!found.rank) return !lora->rank || FAIL(error, "%s: tensor %s is missing", path, key.text);
    if (!lora->rank)
        return FAIL(error, "%s: the key %s matches no attention or MLP module of the adapter", path,
                    key.text);
    return (found.rank == lora->rank && found.scale == lora->scale) ||
           FAIL(error, "%s: %s has rank %d and scale %g, not %d and %g", path, key.text, found.rank,
                found.scale, lora->rank, lora->scale);
}

static bool read_factors(const Adapter *adapter, BufferKind kind, StoredList *stored, const char *path,
                         Error *error) {
    const Model *model = adapter->model;
    PeftFolder *folder = peft_folder_open(path, error);
    LoraShape *shapes = NEW(LoraShape, model->modules.count);
    bool read = folder && peft_folder_survey(shapes, folder, model, error);
    for (size_t i = 0; read && i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        read = has_shape(adapter, module, shapes[i], path, error);
        for (int k = 0; read && shapes[i].rank && k < 2 * module->matrices; k++)
            read = read_factor(adapter, kind, stored, folder, (Factor){module, k / 2, k % 2}, error);
    }
    free(shapes);
    peft_folder_close(folder);
    return read;
}

bool peft_check(const Adapter *adapter, const char *path, Error *error) {
    return world_agree(read_factors(adapter, MASTERS, NULL, path, error), error);
}

// Factors are read back only after all are stored, to catch one that overwrote another.
bool peft_read(Adapter *adapter, BufferKind kind, const char *path, Error *error) {
    if (!adapter_require(adapter, kind, error)) return false;
    StoredList stored = {0};
    bool read = read_factors(adapter, kind, &stored, path, error);
    for (size_t i = 0; read && i < stored.count; i++)
        read = device_holds(adapter, kind, stored.items[i], error);
    free(stored.items);
    if (kind == MASTERS) adapter_round_masters(adapter);
    return world_agree(read && device_wait(&adapter->model->device, error), error);
}
