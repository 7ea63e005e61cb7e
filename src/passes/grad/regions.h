/* What the gradients of the nodes with regions share. */
#ifndef RUSH_PASSES_GRAD_REGIONS_H
#define RUSH_PASSES_GRAD_REGIONS_H

#include "passes/grad/replay.h"
#include "passes/grad/rule.h"

/* A draft of a region's gradient, from which the parts that matter are replayed. It is a copy of
 * the region, whose inputs are followed by one seed for each of its outputs. */
typedef struct derivative {
    replay replay;    /* wants the gradients, and is yet to be completed */
    value *gradients; /* by the region's node, for those that were chosen */
} derivative;

/* For a region of the node `holder`. `seeded` is by output, and `chosen` by node. The result may
 * not be used if `g` has failed. */
derivative differentiate_region(graph *g, value holder, const graph *region, const bool *seeded,
                                const bool *chosen);

#endif
