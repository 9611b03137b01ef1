// The graphs of the step shapes that have run most lately. Every rank keeps the same shapes.
#pragma once

#include "host/sample/batch.h"

typedef struct {
    StepShape shape;
    Graph *graph;  // NULL until the caller captures one
    int64_t steps; // that have had this shape, the present one included
} ShapeGraph;

// Empty when zeroed.
typedef struct {
    ARRAY(ShapeGraph) shapes; // the latest first
} Graphs;

// Counts a step of that shape. The entry is valid until the next call.
ShapeGraph *graphs_visit(Graphs *graphs, Backend *backend, StepShape shape);
void graphs_clear(Graphs *graphs, Backend *backend);
