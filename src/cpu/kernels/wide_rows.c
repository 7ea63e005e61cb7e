/* Sums of multiples of rows of 64-bit elements, in plain C for the compiler to vectorise. */
#include "cpu/kernels/tiles.h"

void KERNEL(dense_add_real_rows)(void *sums, const void *factors, const void *rows, int64_t stride,
                                 int64_t depth, int64_t columns) {
    double *restrict c = sums;
    const double *a = factors;
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        const double *restrict b = (const double *)rows + k * stride;
        for (int64_t j = 0; j < columns; j++)
            c[j] += (a[k] * b[j] + a[k + 1] * b[stride + j]) +
                    (a[k + 2] * b[2 * stride + j] + a[k + 3] * b[3 * stride + j]);
    }
    for (; k < depth; k++) {
        const double *restrict b = (const double *)rows + k * stride;
        for (int64_t j = 0; j < columns; j++)
            c[j] += a[k] * b[j];
    }
}

/* Unsigned, so that the sums wrap. */
void KERNEL(dense_add_integer_rows)(void *sums, const void *factors, const void *rows,
                                    int64_t stride, int64_t depth, int64_t columns) {
    uint64_t *restrict c = sums;
    for (int64_t k = 0; k < depth; k++) {
        const uint64_t factor = ((const uint64_t *)factors)[k];
        const uint64_t *restrict b = (const uint64_t *)rows + k * stride;
        for (int64_t j = 0; j < columns; j++)
            c[j] += factor * b[j];
    }
}
