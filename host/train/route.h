// A token's route: the experts that it went to, [layers, top_k]. A dense layer's entries mean nothing.
#pragma once

#include <stdint.h>

#include "host/model/config.h"

bool route_check(const uint16_t *route, const ModelConfig *config, Error *error);
