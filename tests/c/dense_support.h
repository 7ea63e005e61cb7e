/* What the tests of matmul and convolution share: chains of elementwise nodes to fuse after them.
 */
#ifndef RUSH_TESTS_DENSE_SUPPORT_H
#define RUSH_TESTS_DENSE_SUPPORT_H

#include "support.h"

/* Runs `what` on two operands, with the right one live and then constant, on every instruction set,
 * and compares with `sums`, its row-major float64 result of the given shape.
 *
 * `chain` names the nodes that follow it, a letter each:
 *   b  add a value for each channel     s  multiply by one      r  add a tensor of the full shape
 *   z  max with 0                       6  min with 0.6         t  tanh
 *   a  add the operation's own result again
 * Channels lie along `channel_axis`. `tolerance` is absolute. */
typedef struct dense_check {
    const char *label;
    operation what;
    sample left, right;
    const double *sums;
    int rank;
    const int64_t *shape;
    int channel_axis;
    const char *chain;
    double tolerance;
    int threads;
} dense_check;

void check_dense(rng *r, const dense_check *c);

/* For a sum of `terms` products of numbers in [-1, 1]. */
double sum_tolerance(dtype t, int64_t terms);

/* Exchanges two axes of a sample, moving nothing. */
void swap_axes(sample *s, int first, int second);

/* Random in [-1, 1], with the second of its four axes innermost. */
sample sample_channels_last(rng *r, dtype t, const int64_t *shape, placement place);

#endif
