/* Choosing which values the forward run keeps for the backward run, which computes the rest again.
 */
#ifndef RUSH_PASSES_TRAINING_SAVING_H
#define RUSH_PASSES_TRAINING_SAVING_H

#include "ir/graph.h"

/* Whether a value is in a tensor after the forward run in any case. */
typedef enum custody {
    CUSTODY_NONE,
    CUSTODY_CALLER, /* who may change it in place, unless a gradient rule reads it */
    CUSTODY_PRIVATE
} custody;

typedef enum keeping { KEEP_NOTHING, KEEP_IN_PLACE, KEEP_IN_NEW_TENSOR } keeping;

/* One part, with its gradients appended. The arrays are by id. */
typedef struct saving_problem {
    const graph *graph;
    int forward_count; /* the nodes after these are the seeds and what the gradient rules made */
    const value *gradients;
    int gradient_count;
    const custody *custody;
    const bool *varies; /* with the part's inputs */
} saving_problem;

/* Fills `keep`, by id. A kept value that varies is one that the part's outputs vary with, so a
 * gradient that comes back through it needs nothing more to be kept. */
status choose_saved(const saving_problem *problem, keeping *keep);

/* Whether the node costs little more than reading its operands. */
bool node_is_cheap(value n);

#endif
