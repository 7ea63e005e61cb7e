/* Which inputs each output of a pooling or resizing step reads along one axis, and their weights.
 */
#ifndef RUSH_CPU_TAPS_H
#define RUSH_CPU_TAPS_H

#include "cpu/kernels.h"

/* Output i reads taps[starts[i]] up to taps[starts[i + 1]]. */
typedef struct axis_taps {
    int64_t inputs, outputs;
    const blend_tap *taps;
    const int64_t *starts;
} axis_taps;

/* `side` is 0 for the height and 1 for the width. The tables are NULL after an error. For
 * max_pool_grad they are those of its max_pool. */
axis_taps plan_taps(planning *p, int side);

#endif
