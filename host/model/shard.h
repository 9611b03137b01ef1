// Cutting a declared model down to one rank's share.
#pragma once

#include "host/model/model.h"

// Whether the model's heads, widths and experts divide as the layout asks.
bool shard_check(const Model *model, Parallel sizes, Error *error);

// The sizes with their `key_copies`, ready for mesh_place. It follows shard_check.
Parallel shard_complete(const Model *model, Parallel sizes);

// The layout that leaves the least on each rank.
Parallel shard_choose(const Model *model, int ranks);

// What a rank holds of a module. These follow shard_check.
Slice module_slice(const Module *module, const Mesh *mesh);
void model_shard(Model *model, Mesh mesh);

// The room that each rank's part of the vocabulary takes. The last part may not fill it.
int vocabulary_stride(int vocabulary, int tp);
