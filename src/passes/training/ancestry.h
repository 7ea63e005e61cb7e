/* Listing the nodes that some values need, in time that does not depend on the rest of the graph.
 */
#ifndef RUSH_PASSES_TRAINING_ANCESTRY_H
#define RUSH_PASSES_TRAINING_ANCESTRY_H

#include "ir/graph.h"

typedef struct ancestry {
    /* NULL, or by id the equal node to take in each one's place. */
    const value *same;
    /* NULL, or whether a node is handed over, so that its own operands are not needed. */
    bool (*is_given)(const void *context, value n);
    const void *context;

    /* What has been listed: each node once, and after its operands. */
    value *nodes;
    int count;
    bool *listed; /* by id */
} ancestry;

/* Makes room for the nodes that `g` has now. False if memory ran out. */
bool ancestry_prepare(ancestry *a, const graph *g, arena *memory);

/* Lists the roots and what they need, in the graph's order, but for what is listed already. */
void ancestry_add(ancestry *a, const value *roots, int count);

void ancestry_clear(ancestry *a);

/* Adds to `to` each listed node for which `map`, by id, has no value yet, and enters it there. A
 * given node becomes an input. */
void ancestry_copy(const ancestry *a, graph *to, value *map);

#endif
