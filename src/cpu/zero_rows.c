/* Lists the rows of a matrix that are not all zeros. Matrices here are row-major. */
#include "cpu/zero_rows.h"

#include <string.h>

enum { SAMPLED_ROWS = 7 };

static bool is_zero(const dense_kernels *k, const strided_matrix *m, int64_t row) {
    return k->vanishes(m->data + row * m->depth_stride, m->columns, 1);
}

static bool samples_show_zeros(const dense_kernels *k, const strided_matrix *m) {
    for (int64_t i = 1; i <= SAMPLED_ROWS; i++)
        if (is_zero(k, m, m->depth * i / SAMPLED_ROWS - 1))
            return true;
    return false;
}

live_rows find_live_rows(const dense_kernels *k, const strided_matrix *m, int64_t *room) {
    const live_rows all = {.count = m->depth};
    if (m->depth < SCANNED_ROWS_MIN || !samples_show_zeros(k, m))
        return all;
    live_rows live = {.indices = room, .zeros = -1};
    for (int64_t row = 0; row < m->depth; row++) {
        const bool zero = is_zero(k, m, row);
        if (zero && live.zeros < 0)
            live.zeros = row;
        if (!zero || row == live.zeros)
            room[live.count++] = row;
    }
    return 4 * live.count <= 3 * m->depth ? live : all;
}

bool others_are_finite(const dense_kernels *k, const strided_matrix *m, live_rows live) {
    for (int64_t row = 0, at = 0; row < m->depth; row++) {
        if (at < live.count && live.indices[at] == row)
            at++;
        else if (!k->vanishes(m->data + row * m->depth_stride, m->columns, 0))
            return false;
    }
    return true;
}

strided_matrix live_run(const strided_matrix *m, live_rows live, int64_t at) {
    strided_matrix run = *m;
    if (!live.indices)
        return run;
    run.data += live.indices[at] * m->depth_stride;
    run.depth = 1;
    while (at + run.depth < live.count &&
           live.indices[at + run.depth] == live.indices[at] + run.depth)
        run.depth++;
    return run;
}

void spread_live_rows(live_rows live, float *result, int64_t stride, int64_t rows,
                      int64_t columns) {
    int64_t at = live.count - 1;
    for (int64_t row = rows - 1; row > live.zeros; row--) {
        const int64_t source = live.indices[at] == row ? at-- : live.zeros;
        if (source != row)
            memcpy(result + row * stride, result + source * stride,
                   (size_t)columns * sizeof(float));
    }
}
