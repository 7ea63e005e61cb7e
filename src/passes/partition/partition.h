/* Dividing a graph into parts that alternate between the library and its host. */
#ifndef RUSH_PASSES_PARTITION_H
#define RUSH_PASSES_PARTITION_H

#include "ir/graph.h"

/* The nodes from `first` up to `end`. */
typedef struct span {
    int first, end;
} span;

/* What only the maker of a graph knows. All may be zero. */
typedef struct partition_rules {
    /* Nodes that stay together in one native part, such as those of one call by the user. The spans
     * ascend, do not overlap, and hold no host node. */
    const span *spans;
    int span_count;
    /* By host id: it has no effect, so it may pass other host nodes. */
    const bool *is_pure;
    int host_count;
    /* By operator: the host can run it too, so outside a span it never calls for a native part. */
    bool is_portable[OP_COUNT];
} partition_rules;

enum { NO_PART = -1 };

typedef struct node_homes {
    int *homes; /* by node; NO_PART for an input or a constant, which any part may read */
    int part_count;
    bool starts_on_host;
} node_homes;

static inline bool part_is_on_host(const node_homes *h, int index) {
    return (index % 2 == 0) == h->starts_on_host;
}

/* Or the only part, if that is the host's. */
static inline int last_native_part(const node_homes *h) {
    int last = h->part_count - 1;
    return last > 0 && part_is_on_host(h, last) ? last - 1 : last;
}

/* Finds the fewest native parts, and then the fewest parts, that keep the order of effects and run
 * each node after what it reads. Nothing that may fail moves above a guard. Within those bounds the
 * nodes keep their order. `homes` lives in `memory`. */
status graph_place(const graph *g, const partition_rules *rules, arena *memory, node_homes *result);

/* Slots number the inputs of the whole graph, and then the outputs of each part in turn. */
typedef struct graph_part {
    graph *graph;
    const int *sources; /* the slot of each input, ascending */
} graph_part;

typedef struct partition {
    arena memory;
    node_homes placed;
    graph_part *parts;
    const int *results; /* the slot of each output of the whole graph; no two are the same */
} partition;

/* Each part is a graph by itself, whose inputs' shapes give all the sizes that it reads. To that
 * end it may take an input of the whole that it does not read, or an empty bool[size, 0] from the
 * part that binds the size. Conditions on the sizes of the whole's inputs are the caller's to
 * check; a part keeps those that it can. After a failure there is nothing to free. */
status graph_partition(const graph *g, const partition_rules *rules, partition *result);
void partition_free(partition *p);

#endif
