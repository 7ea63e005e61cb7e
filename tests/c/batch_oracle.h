/* Checking a batched graph against its original, run on each example in turn.
 *
 * An input is shared if its name starts with `w`. A symbol is ragged if its name starts with `n` or
 * `m`, and so is any axis of another input that reads one. Floats are drawn as multiples of a half
 * in [-2, 2], integers from -2 to 5, and each symbol from the five lowest values of its range. */
#ifndef RUSH_TESTS_BATCH_ORACLE_H
#define RUSH_TESTS_BATCH_ORACLE_H

#include "passes/batch/batch.h"
#include "support.h"

/* The caller destroys the result's graph. */
batch_result batch_by_names(const graph *g);

typedef struct batch_report {
    int notes;
    int binds;    /* in the batched graph, outside its regions */
    int examples; /* that ran and were compared */
    int refusals; /* batches that rightly failed, since one of their examples does */
} batch_report;

/* Compares outputs on batches of 0, 1 and several examples. With `gradients`, also compares those
 * of the batched graph with each example's own, summed for shared inputs. `label` starts messages.
 */
batch_report check_batched(const graph *g, uint64_t seed, bool gradients, const char *label);

/* The same for the text form, with gradients. Some examples must run. */
batch_report check_batched_text(const char *source);

#endif
