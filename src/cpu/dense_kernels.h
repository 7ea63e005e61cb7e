/* The kernels behind matmul, convolution and attention, and the block sizes that suit them.
 * Strides count floats. */
#ifndef RUSH_CPU_DENSE_KERNELS_H
#define RUSH_CPU_DENSE_KERNELS_H

#include "cpu/element.h"
#include "cpu/kernels.h"

enum { LINE_BYTES = 64, LINE_FLOATS = 16 };

static inline int64_t round_up(int64_t count, int64_t size) {
    return piece_count(count, size) * size;
}

/* Room for a row of floats in an odd count of lines, which spreads a column over the cache. */
static inline int64_t spread_stride(int64_t floats) {
    return (piece_count(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
}

/* What a kernel does to a sum as it stores it: clamp((sum + bias) * scale + shift + residual).
 * The first three hold a value for each column. A NULL term is left out, but scale and shift go
 * together. */
typedef struct finish {
    const float *bias, *scale, *shift, *residual;
    int64_t residual_stride;
    bool has_low, has_high;
    float low, high;
} finish;

/* Memory that the next block will read, which a kernel fetches a little at a time as it works:
 * `runs` runs of `run_bytes`, `stride` bytes apart. */
typedef struct lookahead {
    const char *run;
    int64_t run_bytes, stride, runs;
    int64_t done; /* bytes of the current run */

    /* A tile pauses to fetch so many cache lines at its start, and after every so many steps. */
    int64_t lines, steps;

    /* If set, the runs are rows of wide_columns floats, which are also packed, to this row of
     * these panels and on. `lines` then counts rows. */
    float *panels;
    int64_t panel_stride;

    /* If set, the same rate in bytes for each step, at which a tall tile fetches as it goes. */
    int64_t pace;
} lookahead;

static inline lookahead lookahead_of(const float *start, int64_t runs, int64_t run_floats,
                                     int64_t stride) {
    const int64_t misalignment = (int64_t)((uintptr_t)start % LINE_BYTES);
    return (lookahead){.run = (const char *)start,
                       .run_bytes = run_floats * (int64_t)sizeof(float) + misalignment,
                       .stride = stride * (int64_t)sizeof(float),
                       .runs = runs};
}

/* c = a x b, or c += a x b. */
typedef struct block_product {
    int64_t rows, columns, depth;

    /* Element (i, k) is a[i * a_stride + k], or, if there are offsets, a[row_offsets[i] +
     * depth_offsets[k]]. */
    const float *a;
    int64_t a_stride;
    const int64_t *row_offsets, *depth_offsets;

    /* Panels of tile_columns columns, `panel_stride` apart, whose rows are `b_stride` apart. They
     * are read in whole vectors. For `dot`, element (k, j) is instead b[j * b_stride + k]. */
    const float *b;
    int64_t b_stride, panel_stride;

    float *c;
    int64_t c_stride;
    bool accumulates;
    bool sums_in_order;   /* so that a row's bits do not depend on the rows that come with it */
    bool fetches_result;  /* set if it is not in the nearest caches */
    const finish *finish; /* or NULL */
    lookahead *ahead;     /* or NULL */
} block_product;

enum { STREAMED_ROWS_MAX = 8 };

/* A matrix with any strides. */
typedef struct strided_matrix {
    const float *data;
    int64_t depth, columns;
    int64_t depth_stride, column_stride;
} strided_matrix;

/* One row of a depthwise convolution's result. Pixels and the weights' taps hold their channels
 * side by side. */
typedef struct depthwise_row {
    int64_t channels;
    const float *x; /* the first image row that the window covers */
    int64_t x_row_stride, x_pixel_stride, x_width;
    /* If the rows lie in a ring, which is in cache: its size, and the first row past its end. */
    int64_t ring_floats, ring_turn;
    const float *weights; /* the window's row that lies on `x` */
    int64_t tap_stride, tap_row_stride;
    int64_t window_rows; /* that lie inside the image */
    int64_t window_width, stride, dilation, before;
    float *y;
    int64_t y_pixel_stride, y_width;
    const finish *finish;
} depthwise_row;

/* For the gradient of depthwise weights: sums[c] += x[i][c] * dy[i][c], over some pixels i. */
typedef struct pixel_products {
    float *sums;
    const float *x, *dy;
    int64_t x_stride, dy_stride, pixels, channels;
} pixel_products;

/* The running softmax of one row of scores. */
typedef struct softmax_state {
    float largest, sum;
} softmax_state;

/* Rows of scores that have room for whole vectors. Row r sees its first `seen + r`, of `count`. */
typedef struct score_rows {
    float *scores;
    int64_t stride, rows, count, seen;
    float scale; /* positive */
    softmax_state *states;
    float *sums; /* of the earlier weights: `width` for each row */
    int64_t width;
} score_rows;

static inline int64_t scores_seen(const score_rows *s, int64_t row) {
    return larger_of(0, smaller_of(s->count, s->seen + row));
}

/* sums += factors x rows, for `depth` rows of f64 or i64 that are `stride` elements apart. */
typedef void add_rows_fn(void *sums, const void *factors, const void *rows, int64_t stride,
                         int64_t depth, int64_t columns);

typedef struct dense_kernels {
    int64_t lanes;
    int64_t tile_rows, tile_columns; /* of `multiply`; a panel is as wide as a tile */
    int64_t wide_columns; /* of a piece of a row-major operand: at least two cache lines */
    int64_t block_depth;  /* the most that a tile sums before it stores */
    int64_t block_rows;   /* of the left operand, which stay in the second-level cache */
    int64_t near_floats;  /* of the right operand, which stay in the first */
    int64_t dot_rows;     /* up to which `dot` is faster than packing the right operand */

    const struct winograd_kernels *winograd;

    void (*multiply)(const block_product *p);

    /* Does not take offsets, accumulate or look ahead. */
    void (*dot)(const block_product *p);

    /* For at most STREAMED_ROWS_MAX rows and a right operand that comes from memory: row-major, in
     * panels, or as for `dot`. They take no offsets, and do not accumulate, finish or look ahead.
     */
    void (*stream_rows)(const block_product *p);
    void (*stream_panels)(const block_product *p);
    void (*stream_columns)(const block_product *p);

    void (*finish)(const finish *f, float *block, int64_t stride, int64_t rows, int64_t columns);

    /* Writes panels for `multiply`, filling their last vector with zeros. */
    void (*pack)(const strided_matrix *from, float *panels, int64_t stride, int64_t panel_stride);

    /* Writes the columns of a row-major matrix as rows, in whole vectors. */
    void (*turn)(const strided_matrix *from, float *rows, int64_t stride);

    /* Whether every element times `factor` is zero. With a factor of 0, whether all are finite. */
    bool (*vanishes)(const float *x, int64_t count, float factor);

    /* to += from */
    void (*add)(float *to, const float *from, int64_t count);

    void (*depthwise)(const depthwise_row *row);
    void (*add_products)(const pixel_products *p);

    /* Turns the scores into weights exp(scale * (score - largest)), or 0 where they are not seen,
     * and scales the sums to match. */
    void (*softmax_step)(const score_rows *s);

    /* scores = scores * scale + mask, where a bool mask adds 0 or -infinity. */
    void (*add_mask)(float *scores, int64_t count, float scale, const float *mask);
    void (*keep_mask)(float *scores, int64_t count, float scale, const uint8_t *mask);

    /* Multiplies by 0 where `kept` is false. */
    void (*drop)(float *weights, int64_t count, const uint8_t *kept);

    /* Makes the weights a softmax, by multiplying them by `share`, and turns the gradient of that
     * into `scale` times the gradient of its scores. Both rows have room for whole vectors. */
    void (*score_gradient)(float *weights, float *gradient, int64_t count, float share,
                           float scale);

    /* to = from * factor */
    void (*scale)(float *to, const float *from, int64_t count, float factor);

    add_rows_fn *add_real_rows, *add_integer_rows;
} dense_kernels;

#endif
