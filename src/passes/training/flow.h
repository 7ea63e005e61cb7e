/* The minimum cut of a network. */
#ifndef RUSH_PASSES_TRAINING_FLOW_H
#define RUSH_PASSES_TRAINING_FLOW_H

#include "base/memory.h"
#include "base/status.h"

enum { FLOW_SOURCE, FLOW_SINK, FLOW_FIRST_VERTEX };

#define FLOW_UNCUTTABLE (INT64_MAX / 2)
/* No other capacity may be above this, so that their sum stays below that one. */
#define FLOW_CAPACITY_MAX ((int64_t)1 << 36)

/* It is empty when all but `vertex_count` is zero. */
typedef struct network {
    int vertex_count;
    struct flow_edge *edges;
    size_t edge_count, edge_capacity;
    bool failed; /* for want of memory, which network_cut reports */
} network;

void network_add(network *n, int from, int to, int64_t capacity);

/* Marks the vertices on the source's side of the minimum cut that lies nearest to it. Every path
 * to the sink must have an edge that can be cut. It uses the capacities up. */
status network_cut(network *n, bool *source_side);

void network_free(network *n);

#endif
