/* Taking the work that does not depend on a loop's state out of its body.
 *
 * What reads only fixed operands is done once, for the examples that enter the loop. If the count
 * of trips is known, what also reads the iteration is done for all the trips of all the examples,
 * as one batch. So nothing is computed that the loop would not have reached. */
#ifndef RUSH_PASSES_BATCH_HOIST_H
#define RUSH_PASSES_BATCH_HOIST_H

#include "passes/batch/control.h"

typedef struct hoisting {
    value loop;
    const bool *varies; /* by node of the body */
    bool is_counted;    /* each example makes as many trips as its limit */
    /* A bool scalar that says whether the body runs at all; NULL if it must. */
    value runs;
    bool all_run; /* the examples that make no trip have been set aside */

    /* The results, by node of the body. */
    bool *inside;    /* the loop must compute it */
    batched *values; /* with data if it is hoisted, and read in the loop */
    bool *by_trip;   /* its data has a row for each trip, and `starts` says where the first is */
} hoisting;

/* `b` holds the examples that enter the loop, and `operands` are theirs. */
void hoist(batcher *b, hoisting *h, const batched *operands);

#endif
