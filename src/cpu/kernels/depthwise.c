/* Depthwise convolution: a vector of channels for a run of pixels at a time. */
#include "cpu/kernels/tiles.h"

/* The sums of a run, a row of the widest window and one pixel fill fifteen registers. */
enum { RUN_PIXELS = 7, WINDOW_MAX = 7 };

enum { PRODUCT_VECTORS = 4 };

typedef struct pixel_run {
    int64_t first, pixels;
    int64_t x_first; /* the left edge of its first window */
} pixel_run;

ALWAYS_INLINE int64_t row_offset(const depthwise_row *d, int64_t row) {
    return row * d->x_row_stride - (row >= d->ring_turn ? d->ring_floats : 0);
}

/* For a window and stride known when compiling: each input pixel is loaded once for every row.
 * Only the half window at either end of the run may be padding. */
ALWAYS_INLINE void sum_sliding(const depthwise_row *d, const pixel_run *run, vec *sums,
                               int64_t channel, int window, int stride) {
    const int span = (RUN_PIXELS - 1) * stride + window;
    const int64_t pixel_stride = d->x_pixel_stride;
    ROLLED
    for (int64_t i = 0; i < d->window_rows; i++) {
        const float *taps = d->weights + i * d->tap_row_stride + channel;
        vec weights[WINDOW_MAX];
        UNROLL
        for (int j = 0; j < window; j++, taps += d->tap_stride)
            weights[j] = vec_load(taps);
        int64_t at = row_offset(d, i) + run->x_first * pixel_stride + channel;
        UNROLL
        for (int column = 0; column < span; column++) {
            bool is_edge = column < window / 2 || column >= span - window / 2;
            if (!is_edge || (uint64_t)(run->x_first + column) < (uint64_t)d->x_width) {
                vec x = vec_load(d->x + at);
                UNROLL
                for (int j = 0; j < window; j++) {
                    int p = (column - j) / stride;
                    if (column >= j && (column - j) % stride == 0 && p < RUN_PIXELS)
                        accumulate(&sums[p], x, weights[j]);
                }
            }
            at += pixel_stride;
        }
    }
}

ALWAYS_INLINE void sum_any(const depthwise_row *d, const pixel_run *run, vec *sums, int64_t channel,
                           int64_t count) {
    for (int64_t i = 0; i < d->window_rows; i++) {
        const float *x = d->x + row_offset(d, i) + channel;
        for (int64_t j = 0; j < d->window_width; j++) {
            int64_t tap = i * d->tap_row_stride + j * d->tap_stride;
            vec weight = vec_load_up_to(d->weights + tap + channel, count);
            UNROLL
            for (int p = 0; p < RUN_PIXELS; p++) {
                int64_t column = run->x_first + p * d->stride + j * d->dilation;
                if ((uint64_t)column < (uint64_t)d->x_width)
                    sums[p] = vec_fma(vec_load_up_to(x + column * d->x_pixel_stride, count), weight,
                                      sums[p]);
            }
        }
    }
}

static NEVER_INLINE void store_ragged(const depthwise_row *d, const pixel_run *run, const vec *sums,
                                      int64_t channel, int64_t count) {
    ROLLED
    for (int64_t p = run->first; p < run->first + run->pixels; p++)
        vec_store_up_to(d->y + p * d->y_pixel_stride + channel,
                        finish_vector(d->finish, *sums++, p, channel, count), count);
}

ALWAYS_INLINE void store_run(const depthwise_row *d, const pixel_run *run, vec *sums,
                             int64_t channel, int64_t count) {
    if (count < VEC_LANES || run->pixels < RUN_PIXELS) {
        vec in_memory[RUN_PIXELS];
        UNROLL
        for (int p = 0; p < RUN_PIXELS; p++)
            in_memory[p] = sums[p];
        store_ragged(d, run, in_memory, channel, count);
        return;
    }
    finish_tile(d->finish, sums, RUN_PIXELS, 1, run->first, channel);
    float *y = d->y + run->first * d->y_pixel_stride + channel;
    UNROLL
    for (int p = 0; p < RUN_PIXELS; p++, y += d->y_pixel_stride)
        vec_store(y, sums[p]);
}

/* Returns false, having done nothing, if the run has too much padding. */
ALWAYS_INLINE bool convolve_sliding(const depthwise_row *d, const pixel_run *run, int window,
                                    int stride) {
    const int span = (RUN_PIXELS - 1) * stride + window;
    if (run->x_first + window / 2 < 0 || run->x_first + span - window / 2 > d->x_width)
        return false;
    /* Of the next run's pixels, only the lowest rows are new to the cache. */
    int64_t ahead =
        (d->window_rows - 1) * d->x_row_stride + (run->x_first + span) * d->x_pixel_stride;
    for (int64_t next = 0; next < d->channels; next += VEC_LANES) {
        /* The last vector overlaps the one before it, to be whole. */
        const int64_t channel = smaller_of(next, d->channels - VEC_LANES);
        vec sums[RUN_PIXELS] = {0};
        sum_sliding(d, run, sums, channel, window, stride);
        if (d->ring_floats == 0) {
            UNROLL
            for (int i = 0; i < RUN_PIXELS * stride * VEC_LANES; i += LINE_FLOATS) {
                UNROLL
                for (int row = 0; row < stride; row++)
                    fetch_far(d->x + ahead - row * d->x_row_stride + i);
            }
        }
        ahead += RUN_PIXELS * stride * VEC_LANES;
        store_run(d, run, sums, channel, VEC_LANES);
    }
    return true;
}

#define SLIDING(window, stride)                                                             \
    static bool sliding_##window##_##stride(const depthwise_row *d, const pixel_run *run) { \
        return convolve_sliding(d, run, window, stride);                                    \
    }
SLIDING(1, 1)
SLIDING(2, 1)
SLIDING(3, 1)
SLIDING(3, 2)
SLIDING(5, 1)
SLIDING(5, 2)
SLIDING(7, 1)

typedef bool sliding_fn(const depthwise_row *d, const pixel_run *run);

/* By window and stride. The first two are phases of a transposed convolution. */
static sliding_fn *const slidings[WINDOW_MAX + 1][3] = {
    [1] = {[1] = sliding_1_1},
    [2] = {[1] = sliding_2_1},
    [3] = {[1] = sliding_3_1, [2] = sliding_3_2},
    [5] = {[1] = sliding_5_1, [2] = sliding_5_2},
    [7] = {[1] = sliding_7_1},
};

void KERNEL(dense_depthwise)(const depthwise_row *row) {
    sliding_fn *sliding = NULL;
    if (row->window_rows > 0 && row->window_width <= WINDOW_MAX && row->stride <= 2 &&
        row->dilation == 1 && row->channels >= VEC_LANES)
        sliding = slidings[row->window_width][row->stride];
    for (int64_t next = 0; next < row->y_width; next += RUN_PIXELS) {
        /* The last run overlaps the one before it, to be whole. */
        const int64_t first = larger_of(0, smaller_of(next, row->y_width - RUN_PIXELS));
        const pixel_run run = {.first = first,
                               .pixels = smaller_of(RUN_PIXELS, row->y_width - first),
                               .x_first = first * row->stride - row->before};
        if (sliding && sliding(row, &run))
            continue;
        for (int64_t channel = 0; channel < row->channels; channel += VEC_LANES) {
            vec sums[RUN_PIXELS] = {0};
            sum_any(row, &run, sums, channel, row->channels - channel);
            store_run(row, &run, sums, channel, row->channels - channel);
        }
    }
}

ALWAYS_INLINE void add_block_products(const pixel_products *p, int64_t channel, int vectors,
                                      int64_t lanes) {
    vec sums[PRODUCT_VECTORS] = {0};
    for (int64_t i = 0; i < p->pixels; i++) {
        const float *x = p->x + i * p->x_stride + channel;
        const float *dy = p->dy + i * p->dy_stride + channel;
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v] = vec_fma(vec_load_up_to(x + v * VEC_LANES, lanes),
                              vec_load_up_to(dy + v * VEC_LANES, lanes), sums[v]);
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        float *to = p->sums + channel + v * VEC_LANES;
        vec_store_up_to(to, vec_load_up_to(to, lanes) + sums[v], lanes);
    }
}

void KERNEL(dense_add_products)(const pixel_products *p) {
    int64_t channel = 0;
    for (; channel + PRODUCT_VECTORS * VEC_LANES <= p->channels;
         channel += PRODUCT_VECTORS * VEC_LANES)
        add_block_products(p, channel, PRODUCT_VECTORS, VEC_LANES);
    for (; channel + 2 * VEC_LANES <= p->channels; channel += 2 * VEC_LANES)
        add_block_products(p, channel, 2, VEC_LANES);
    for (; channel < p->channels; channel += VEC_LANES)
        add_block_products(p, channel, 1, p->channels - channel);
}
