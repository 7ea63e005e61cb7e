/* Matmul as dot products, for a few rows against a right operand that lies column by column. */
#include "cpu/kernels/tiles.h"

enum { DOT_COLUMNS = 4, DOT_ROWS = VEC_REGISTERS * 3 / 16 };

ALWAYS_INLINE void dot_step(vec *sums, const float *const *a, const float *const *b, int64_t k,
                            int64_t count, int rows) {
    vec elements[DOT_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        elements[r] = vec_load_up_to(a[r] + k, count);
    UNROLL
    for (int j = 0; j < DOT_COLUMNS; j++) {
        vec column = vec_load_up_to(b[j] + k, count);
        UNROLL
        for (int r = 0; r < rows; r++)
            accumulate(&sums[r * DOT_COLUMNS + j], elements[r], column);
    }
}

/* Fetches from `ahead` as it goes, `pace` bytes for each step. */
ALWAYS_INLINE void dot_tile(const block_product *p, int64_t row, int64_t column, int rows,
                            const char *ahead, int64_t pace) {
    const int64_t columns = smaller_of(DOT_COLUMNS, p->columns - column);
    const float *a[DOT_ROWS];
    const float *b[DOT_COLUMNS];
    vec sums[DOT_ROWS * DOT_COLUMNS];
    UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = p->a + (row + r) * p->a_stride;
    UNROLL
    for (int j = 0; j < DOT_COLUMNS; j++)
        b[j] = p->b + (column + smaller_of(j, columns - 1)) * p->b_stride;
    UNROLL
    for (int i = 0; i < rows * DOT_COLUMNS; i++)
        sums[i] = vec_zero();

    const int64_t depth = p->depth;
    int64_t k = 0;
    for (; k + VEC_LANES <= depth; k += VEC_LANES, ahead += pace) {
        UNROLL
        for (int line = 0; line * LINE_FLOATS < DOT_COLUMNS * VEC_LANES; line++)
            if (line * LINE_BYTES < pace)
                fetch_far(ahead + line * LINE_BYTES);
        dot_step(sums, a, b, k, VEC_LANES, rows);
    }
    if (k < depth)
        dot_step(sums, a, b, k, (depth - k) % VEC_LANES, rows);

    UNROLL
    for (int r = 0; r < rows; r++) {
        float *c = p->c + (row + r) * p->c_stride + column;
        const vec *four = sums + r * DOT_COLUMNS;
        vec totals = vec_sum_four(four[0], four[1], four[2], four[3]);
        if (columns == DOT_COLUMNS)
            vec_store_partial(c, totals, DOT_COLUMNS);
        else
            vec_store_partial(c, totals, columns);
    }
}

void KERNEL(dense_dot)(const block_product *p) {
    /* The tiles of one group of columns share the fetching of the next, if no gap lies between. */
    const int64_t tiles = piece_count(p->rows, DOT_ROWS);
    const int64_t pace =
        p->b_stride == p->depth ? piece_count(DOT_COLUMNS * (int64_t)sizeof(vec), tiles) : 0;
    const int64_t tile_bytes = pace * (p->depth / VEC_LANES);

    for (int64_t column = 0; column < p->columns; column += DOT_COLUMNS) {
        const char *ahead = (const char *)(p->b + (column + DOT_COLUMNS) * p->b_stride);
        for (int64_t row = 0; row < p->rows; ahead += tile_bytes) {
            int64_t left = p->rows - row;
            if (left >= DOT_ROWS && left != DOT_ROWS + 1) {
                dot_tile(p, row, column, DOT_ROWS, ahead, pace);
                row += DOT_ROWS;
            } else if (DOT_ROWS > 4 && left >= 4) {
                dot_tile(p, row, column, smaller_of(4, DOT_ROWS), ahead, pace);
                row += 4;
            } else if (left >= 2) {
                dot_tile(p, row, column, 2, ahead, pace);
                row += 2;
            } else {
                dot_tile(p, row, column, 1, ahead, pace);
                row += 1;
            }
        }
    }
    if (p->finish)
        KERNEL(dense_finish)(p->finish, p->c, p->c_stride, p->rows, p->columns);
}
