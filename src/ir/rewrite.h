/* Building a graph from another: one walk in order, with a map from old values to new. */
#ifndef RUSH_IR_REWRITE_H
#define RUSH_IR_REWRITE_H

#include "ir/graph.h"

/* Adds to `to` a node like `n` on other operands, keeping its attributes, order, name and origin,
 * and bringing its sizes up to date with the guards. Its regions are `regions`, made with
 * graph_region(to), or copies of its own if that is NULL. Works for every kind of node. */
value graph_copy_node(graph *to, value n, const value *operands, graph *const *regions);

/* graph_copy_node, with each operand looked up by its id in `map`. */
value graph_copy_mapped(graph *to, value n, const value *map);

/* Copies every node and output of `from`. */
void graph_copy_all(graph *to, const graph *from);

/* Sets the order of a node of `g`, copying it. */
void graph_set_order(graph *g, value v, const uint8_t *order);

/* Names an input, a constant or a guard of `g`, copying the name. Takes NULL. Returns `v`. */
value graph_set_name(graph *g, value v, const char *name);

/* Copies one delivery for each output, of which there may be no more afterwards. Takes NULL. */
void graph_set_deliveries(graph *g, const delivery *deliveries);

/* Zeroed memory that lives as long as `g`. NULL, with the error remembered, if there is none. */
void *graph_alloc(graph *g, size_t count, size_t size);

/* The same, but from an arena of the caller's. */
void *graph_scratch(graph *g, arena *scratch, size_t count, size_t size);

#endif
