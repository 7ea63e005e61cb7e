/* Finding rows of zeros, which a product need not multiply. A gradient has one for each token that
 * is padding, has no label, or is left out of the loss. */
#ifndef RUSH_CPU_ZERO_ROWS_H
#define RUSH_CPU_ZERO_ROWS_H

#include "cpu/dense_kernels.h"

/* In fewer rows than this, zeros are not looked for. */
enum { SCANNED_ROWS_MIN = 64 };

/* The rows of a matrix that are to be multiplied, in rising order. */
typedef struct live_rows {
    const int64_t *indices; /* NULL if all of them are */
    int64_t count;
    int64_t zeros; /* the first row of zeros, which stands for the rest */
} live_rows;

/* Lists in `room` the first row of zeros and all the rows that are not, if that leaves out a
 * quarter or more. It gives up at once if a few rows, evenly spaced, show no zeros. */
live_rows find_live_rows(const dense_kernels *k, const strided_matrix *m, int64_t *room);

/* Whether the rows of `m` that are not listed hold no NaN or infinity, which zeros would spread. */
bool others_are_finite(const dense_kernels *k, const strided_matrix *m, live_rows live);

/* The rows of `m` that follow one another from entry `at` of the list on. */
strided_matrix live_run(const strided_matrix *m, live_rows live, int64_t at);

/* `result` starts with a row for each live one. Moves those to their places among `rows` rows, and
 * fills the others with the row that the zeros gave. */
void spread_live_rows(live_rows live, float *result, int64_t stride, int64_t rows, int64_t columns);

#endif
