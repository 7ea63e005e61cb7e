/* Which constants of a graph become tensors of its file, and under what names. */
#ifndef RUSH_ENGINE_INVENTORY_H
#define RUSH_ENGINE_INVENTORY_H

#include "ir/graph.h"

typedef struct holding {
    graph *graph; /* the root or a region */
    value node;
    size_t place; /* in the order of the text */
    bool is_tied; /* it took its name from another that views the very same elements */
    size_t owner; /* the first place that has its name */
} holding;

/* A zeroed one is empty. Free `items` with memory_free. */
typedef struct inventory {
    holding *items; /* by place */
    size_t count, capacity;
} inventory;

/* Lists the named constants and the large ones, and renames their nodes: tied ones all take the
 * first name among them, and those with none get one that is neither another's nor in `taken`. */
status inventory_take(graph *g, const char *const *taken, size_t taken_count, inventory *result);

#endif
