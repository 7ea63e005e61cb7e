/* A few rows times 16-bit weights that are read once, where they lie. */
#include "cpu/kernels/narrow.h"

/* How many columns, or rows, of the weights are read side by side. */
enum { COLUMNS_AT_ONCE = 4, DEPTH_AT_ONCE = 8 };

ALWAYS_INLINE vec load_weights(dtype t, const uint16_t *p, int64_t count) {
    uint16_t last[VEC_LANES] = {0};
    if (count < VEC_LANES)
        p = memcpy(last, p, (size_t)count * sizeof *p);
    return t == RUSH_F16 ? vec_load_f16(p) : vec_load_bf16(p);
}

ALWAYS_INLINE void add_to_dots(dtype t, vec *sums, const float *a, int64_t a_stride,
                               const uint16_t *const *columns, int64_t k, int64_t count, int rows) {
    UNROLL
    for (int j = 0; j < COLUMNS_AT_ONCE; j++) {
        const vec weights = load_weights(t, columns[j] + k, count);
        UNROLL
        for (int r = 0; r < rows; r++)
            accumulate(&sums[r * COLUMNS_AT_ONCE + j], vec_load_up_to(a + r * a_stride + k, count),
                       weights);
    }
}

/* For one row or two. The first of them fetch the columns that come next. */
ALWAYS_INLINE void take_dots(dtype t, const few_rows *p, int64_t row, int64_t column, int rows) {
    const int64_t count = smaller_of(COLUMNS_AT_ONCE, p->b.columns - column);
    const int64_t stride = p->b.column_stride;
    const uint16_t *columns[COLUMNS_AT_ONCE];
    UNROLL
    for (int j = 0; j < COLUMNS_AT_ONCE; j++)
        columns[j] = (const uint16_t *)p->b.data + (column + smaller_of(j, count - 1)) * stride;
    const uint16_t *ahead = columns[0] + COLUMNS_AT_ONCE * stride;
    const int64_t pace = row == 0 && stride == p->b.depth ? COLUMNS_AT_ONCE * VEC_LANES : 0;

    const float *a = p->a + row * p->a_stride;
    vec sums[2 * COLUMNS_AT_ONCE] = {0};
    int64_t k = 0;
    for (; k + VEC_LANES <= p->b.depth; k += VEC_LANES, ahead += pace) {
        UNROLL
        for (int at = 0; at < COLUMNS_AT_ONCE * VEC_LANES; at += 2 * LINE_FLOATS)
            __builtin_prefetch(ahead + at);
        add_to_dots(t, sums, a, p->a_stride, columns, k, VEC_LANES, rows);
    }
    if (k < p->b.depth)
        add_to_dots(t, sums, a, p->a_stride, columns, k, (p->b.depth - k) % VEC_LANES, rows);
    UNROLL
    for (int r = 0; r < rows; r++) {
        const vec *own = sums + r * COLUMNS_AT_ONCE;
        vec_store_partial(p->c + (row + r) * p->c_stride + column,
                          vec_sum_four(own[0], own[1], own[2], own[3]), count);
    }
}

ALWAYS_INLINE void by_columns(dtype t, const few_rows *p) {
    for (int64_t column = 0; column < p->b.columns; column += COLUMNS_AT_ONCE) {
        int64_t row = 0;
        for (; row + 2 <= p->rows; row += 2)
            take_dots(t, p, row, column, 2);
        if (row < p->rows)
            take_dots(t, p, row, column, 1);
    }
}

/* Adds `depth` rows of the weights, each times its factor, to a vector of sums. */
ALWAYS_INLINE void add_rows(dtype t, float *c, const vec *factors, const uint16_t *weights,
                            int64_t stride, int depth, int64_t count) {
    vec sum = vec_load_up_to(c, count);
    UNROLL
    for (int i = 0; i < depth; i++)
        sum = vec_fma(factors[i], load_weights(t, weights + i * stride, count), sum);
    vec_store_up_to(c, sum, count);
}

ALWAYS_INLINE void sweep(dtype t, const few_rows *p, int64_t row, int64_t k, int depth) {
    enum { LINE_ELEMENTS = 2 * LINE_FLOATS };
    const int64_t stride = p->b.depth_stride;
    const int64_t columns = p->b.columns;
    const uint16_t *weights = (const uint16_t *)p->b.data + k * stride;
    float *c = p->c + row * p->c_stride;
    vec factors[DEPTH_AT_ONCE];
    UNROLL
    for (int i = 0; i < depth; i++)
        factors[i] = vec_broadcast(p->a[row * p->a_stride + k + i]);
    int64_t j = 0;
    ROLLED
    for (; j + VEC_LANES <= columns; j += VEC_LANES) {
        if (j % LINE_ELEMENTS == 0 && row == 0) {
            UNROLL
            for (int i = 0; i < depth; i++)
                fetch_far(weights + (depth + i) * stride + j);
        }
        add_rows(t, c + j, factors, weights + j, stride, depth, VEC_LANES);
    }
    ROLLED
    for (int i = 0; j < columns && i < depth; i++) {
        const vec factor = vec_broadcast(p->a[row * p->a_stride + k + i]);
        add_rows(t, c + j, &factor, weights + i * stride + j, stride, 1, (columns - j) % VEC_LANES);
    }
}

ALWAYS_INLINE void by_rows(dtype t, const few_rows *p) {
    for (int64_t row = 0; row < p->rows; row++)
        memset(p->c + row * p->c_stride, 0, (size_t)p->b.columns * sizeof(float));
    int64_t k = 0;
    for (; k + DEPTH_AT_ONCE <= p->b.depth; k += DEPTH_AT_ONCE)
        for (int64_t row = 0; row < p->rows; row++)
            sweep(t, p, row, k, DEPTH_AT_ONCE);
    for (; k < p->b.depth; k++)
        for (int64_t row = 0; row < p->rows; row++)
            sweep(t, p, row, k, 1);
}

void KERNEL(narrow_by_columns)(const few_rows *p) {
    if (p->b.dtype == RUSH_F16)
        by_columns(RUSH_F16, p);
    else
        by_columns(RUSH_BF16, p);
}

void KERNEL(narrow_by_rows)(const few_rows *p) {
    if (p->b.dtype == RUSH_F16)
        by_rows(RUSH_F16, p);
    else
        by_rows(RUSH_BF16, p);
}
