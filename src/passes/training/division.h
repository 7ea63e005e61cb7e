/* Dividing a graph into the parts that run backwards alone. */
#ifndef RUSH_PASSES_TRAINING_DIVISION_H
#define RUSH_PASSES_TRAINING_DIVISION_H

#include "ir/graph.h"

enum { NO_PART = -1 };

typedef struct division {
    /* By id. It is NO_PART for an input, for a node that no gradient reaches, and for a view that
     * is no result, which each part that reads it makes for itself. */
    int *part;
    bool *crosses; /* by id: it is a result, or another part gives a gradient for it */
    int part_count;
} division;

/* A part is the nodes on which the same results depend, so a backward pass from any results runs
 * what eager's would and no more. Each comes after those that it reads. The results are distinct,
 * vary, and are not inputs. */
status divide(const graph *g, const bool *varies, const value *results, int result_count,
              arena *memory, division *d);

/* What an operand stands for in a part: itself, or else what it is a view of. */
value division_source(const division *d, value x);

#endif
