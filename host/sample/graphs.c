#include "host/sample/graphs.h"

#include <string.h>

enum { MOST_GRAPHS = 48 }; // a rollout of 128 sequences shrinks through 14 row counts

static void drop_oldest(Graphs *graphs, Backend *backend) {
    Graph *graph = graphs->shapes.items[--graphs->shapes.count].graph;
    if (graph) backend->ops->release_graph(backend, graph);
}

static bool has_same_rows(RowShape a, RowShape b) {
    return a.rows == b.rows && a.home_rows == b.home_rows && a.max_keys == b.max_keys;
}

static bool is_same(StepShape a, StepShape b) {
    return a.variant == b.variant && has_same_rows(a.rows, b.rows) && a.allowed_sets == b.allowed_sets &&
           a.with_likeliest == b.with_likeliest && a.with_mtp == b.with_mtp && a.mtp_drafts == b.mtp_drafts &&
           has_same_rows(a.drafting, b.drafting);
}

ShapeGraph *graphs_visit(Graphs *graphs, Backend *backend, StepShape shape) {
    size_t at = 0;
    while (at < graphs->shapes.count && !is_same(graphs->shapes.items[at].shape, shape)) at++;
    if (at == graphs->shapes.count) {
        if (at == MOST_GRAPHS) drop_oldest(graphs, backend);
        at = graphs->shapes.count;
        ARRAY_PUSH(graphs->shapes, (ShapeGraph){shape});
    }
    ShapeGraph *all = graphs->shapes.items, found = all[at];
    found.steps++;
    memmove(all + 1, all, at * sizeof *all);
    all[0] = found;
    return all;
}

void graphs_clear(Graphs *graphs, Backend *backend) {
    while (graphs->shapes.count) drop_oldest(graphs, backend);
    free(graphs->shapes.items);
    *graphs = (Graphs){0};
}
