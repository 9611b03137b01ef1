// A token's route: the experts that it went to, [layers, top_k]. A dense layer's entries mean nothing.
#pragma once

#include <stdint.h>

#include "host/model/config.h"

bool route_check(const uint16_t *route, const ModelConfig *config, Error *error);

// Some rows' routes, as they travel to the rank that uploads them: a byte for each row, 1 if it has a route,
// and then the picks' low bytes, [layers, rows, top_k]. Beyond 256 experts, their high bytes follow.
size_t routes_packed_size(int rows, const ModelConfig *config);
void routes_pack(uint8_t *packed, const uint16_t *const *routes, int rows, const ModelConfig *config);

// One layer's picks as Router.forced has them, [rows, top_k].
void routes_unpack(int32_t *picks, const uint8_t *packed, int rows, int layer, const ModelConfig *config);
