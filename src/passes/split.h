/* Cutting a graph into native segments, at the nodes that the executor runs itself. */
#ifndef RUSH_PASSES_SPLIT_H
#define RUSH_PASSES_SPLIT_H

#include "ir/graph.h"

/* A run of nodes whose sizes are all known when it starts. */
typedef struct segment {
    int first, end; /* ids, not counting `end` */
    value control;  /* the node that cuts it off; NULL for the graph's last segment */

    /* What it reads and does not compute, by rising id: inputs, constants, results of tuples and
     * values of earlier segments. */
    value *incoming;
    /* What it computes for its control node, for later segments, or as an output that stays. */
    value *outgoing;
    /* The numbers of the graph's outputs that it delivers, by rising id of their values. */
    int *outputs;
    int incoming_count, outgoing_count, output_count;
} segment;

/* Whether a segment computes this node, rather than being handed it. */
bool node_is_native(value n);

/* There is always one more segment than there are cuts. With `deliver`, each output is copied out
 * by the segment that computes it, or else by the last; without, outputs stay where they lie. */
status split_graph(const graph *g, bool deliver, arena *memory, segment **segments, int *count);

#endif
