/* Finding the nodes that apply one operator to the same operands. */
#ifndef RUSH_PASSES_EQUAL_NODES_H
#define RUSH_PASSES_EQUAL_NODES_H

#include "ir/graph.h"

/* Sets same[id] to the first node that computes what node `id` does, which may be that node. Only
 * those that `live` marks are looked at, or all if it is NULL. */
status find_equal_nodes(const graph *g, const bool *live, value *same);

#endif
