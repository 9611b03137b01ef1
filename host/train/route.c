#include "host/train/route.h"

bool route_check(const uint16_t *route, const ModelConfig *config, Error *error) {
    const Router *router = &config->moe.router;
    for (int layer = 0; layer < config->layers; layer++, route += router->top_k) {
        for (int k = 0; config->moe.runs_in[layer] && k < router->top_k; k++) {
            if (route[k] >= router->experts)
                return FAIL(error, "layer %d has experts 0 to %d, not %d", layer, router->experts - 1,
                            route[k]);
            for (int earlier = 0; earlier < k; earlier++)
                if (route[earlier] == route[k])
                    return FAIL(error, "layer %d has expert %d twice", layer, route[k]);
        }
    }
    return true;
}
