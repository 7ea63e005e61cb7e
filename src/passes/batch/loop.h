/* A `while` on its way to being batched. loop.c makes the new loop, and loop_results.c reads it.
 *
 * A batched carried value or stack is *laid* over the axes whose sizes may differ between examples.
 * One that varies in length has a companion: each example's length. */
#ifndef RUSH_PASSES_BATCH_LOOP_H
#define RUSH_PASSES_BATCH_LOOP_H

#include "passes/batch/hoist.h"

/* Which examples may leave after an iteration, while others go on. */
typedef enum departure {
    NONE_LEAVE,
    LAST_LEAVE, /* their counts of trips are known, and the longest come first */
    ANY_LEAVE
} departure;

/* Numbers among the new loop's results. */
typedef struct result_places {
    int data;
    int lengths; /* of each example or each visit, if the result varies */
    int rows;    /* of each visit, if a stack has axes for its rows */
    bool stays_shared;
} result_places;

typedef struct looping {
    batcher *b;
    value node;
    const batched *in;
    const graph *body;
    int carried;
    departure departure;
    bool *varies; /* by node of the body */

    /* The examples that make a trip, and the others, with their indices in `b`. If none leave, the
     * former are `b` itself and there are no others. */
    batcher *entering, *idle;
    parting parts;

    /* A *visit* is one iteration of one example. These stacks hold indices in `entering`. */
    int visitors, leavers;
    result_places *places; /* by old result */
    dim trips;             /* of the new loop */
} looping;

/* The axes over which a result's data is laid, numbered as in the body. */
uint32_t loop_row_axes(const looping *l, int result);

/* Fills `out` from the new loop. */
void read_loop_results(const looping *l, value loop, batched *out);

#endif
