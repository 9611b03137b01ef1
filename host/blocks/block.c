#include "host/blocks/block.h"

#include <string.h>

static const BlockOps *const kinds[] = {&gqa_block, &mla_block, &delta_net_block,
                                        &mlp_block, &moe_block, NULL};

const BlockOps *block_kind(Spec spec) {
    if (!cJSON_IsObject(spec.object)) REFUSE(spec, "it must be a table with named fields");
    const char *kind = spec_text(spec, "kind", NULL);
    for (size_t i = 0; kinds[i]; i++)
        if (strcmp(kind, kinds[i]->kind) == 0) return kinds[i];
    if (spec_failed(spec)) return NULL;
    error_set(spec.error, "unknown kind '%s'; the kinds are", kind);
    for (size_t i = 0; kinds[i]; i++) {
        error_append(spec.error, i ? ", " : " ");
        error_append(spec.error, kinds[i]->kind);
    }
    return NULL;
}
