/* The transforms of Winograd's F(4 x 4, 3 x 3).
 *
 * It interpolates at 0, +-NEAR, +-FAR and infinity. These points lose about a quarter as much to
 * rounding as the usual +-1 and +-2. The divisions of Lagrange's formula are all in the last
 * transform, which leaves the weights' one, the most frequent, with the least to do. */
#include "cpu/kernels/tiles.h"

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

#define ZERO_FACTOR (1 / (NEAR2 * FAR2))
#define NEAR_FACTOR (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define FAR_FACTOR (1 / (2 * FAR2 * (FAR2 - NEAR2)))

enum { PATCH = WINOGRAD_PATCH, TILE = WINOGRAD_TILE };

/* x + factor * y */
ALWAYS_INLINE vec plus(vec x, float factor, vec y) {
    return vec_fma(vec_broadcast(factor), y, x);
}

ALWAYS_INLINE vec minus(vec x, float factor, vec y) {
    return vec_fnma(vec_broadcast(factor), y, x);
}

ALWAYS_INLINE void transform_pixels(const vec d[PATCH], vec out[PATCH]) {
    vec near_even = minus(d[4], FAR2, d[2]);
    vec near_odd = minus(d[3], FAR2, d[1]);
    vec far_even = minus(d[4], NEAR2, d[2]);
    vec far_odd = minus(d[3], NEAR2, d[1]);
    out[0] = plus(minus(d[4], NEAR2 + FAR2, d[2]), NEAR2 * FAR2, d[0]);
    out[1] = plus(near_even, NEAR, near_odd);
    out[2] = minus(near_even, NEAR, near_odd);
    out[3] = plus(far_even, FAR, far_odd);
    out[4] = minus(far_even, FAR, far_odd);
    out[5] = plus(minus(d[5], NEAR2 + FAR2, d[3]), NEAR2 * FAR2, d[1]);
}

ALWAYS_INLINE float *first_point(winograd_points to, int64_t channel) {
    return to.data + channel / TILE_COLUMNS * to.panel_stride + channel % TILE_COLUMNS;
}

ALWAYS_INLINE void transform_patch(const float *const *pixels, int64_t channel, int64_t count,
                                   winograd_points to) {
    float *points = first_point(to, channel);
    vec half[PATCH][PATCH];
    for (int y = 0; y < PATCH; y++) {
        vec row[PATCH];
        UNROLL
        for (int x = 0; x < PATCH; x++)
            row[x] = vec_load_up_to(pixels[y * PATCH + x] + channel, count);
        transform_pixels(row, half[y]);
    }
    for (int x = 0; x < PATCH; x++) {
        vec column[PATCH];
        vec out[PATCH];
        UNROLL
        for (int y = 0; y < PATCH; y++)
            column[y] = half[y][x];
        transform_pixels(column, out);
        UNROLL
        for (int y = 0; y < PATCH; y++)
            vec_store(points + (y * PATCH + x) * to.point_stride, out[y]);
    }
}

void KERNEL(dense_winograd_input)(const float *const *pixels, int64_t channels,
                                  winograd_points to) {
    int64_t channel = 0;
    for (; channel + VEC_LANES <= channels; channel += VEC_LANES)
        transform_patch(pixels, channel, VEC_LANES, to);
    if (channel < channels)
        transform_patch(pixels, channel, (channels - channel) % VEC_LANES, to);
}

/* Evaluates the polynomial with these three coefficients at every point. */
ALWAYS_INLINE void store_evaluated(const vec g[3], float *points, int64_t point_stride) {
    vec near_even = plus(g[0], NEAR2, g[2]);
    vec far_even = plus(g[0], FAR2, g[2]);
    vec_store(points, g[0]);
    vec_store(points + point_stride, plus(near_even, NEAR, g[1]));
    vec_store(points + 2 * point_stride, minus(near_even, NEAR, g[1]));
    vec_store(points + 3 * point_stride, plus(far_even, FAR, g[1]));
    vec_store(points + 4 * point_stride, minus(far_even, FAR, g[1]));
    vec_store(points + 5 * point_stride, g[2]);
}

/* Evaluates down each window at `at`, unless that picks one of its rows, and then across. */
ALWAYS_INLINE void transform_windows(const float *panel, int64_t channels, int64_t width,
                                     bool picks, float at, float *points, int64_t point_stride) {
    for (int64_t c = 0; c < channels; c++, panel += WINOGRAD_TAPS * width, points += width) {
        for (int64_t j = 0; j < width; j += VEC_LANES) {
            vec g[3];
            UNROLL
            for (int x = 0; x < 3; x++) {
                const float *tap = panel + x * width + j;
                g[x] = vec_load(tap);
                if (!picks)
                    g[x] = plus(g[x], at,
                                plus(vec_load(tap + 3 * width), at, vec_load(tap + 6 * width)));
            }
            store_evaluated(g, points + j, point_stride);
        }
    }
}

void KERNEL(dense_winograd_weights)(const float *panel, int64_t channels, int64_t width, int row,
                                    float *points, int64_t point_stride) {
    static const float finite_points[PATCH] = {0, NEAR, -NEAR, FAR, -FAR};
    const float at = finite_points[row];
    if (row == PATCH - 1)
        panel += 6 * width;
    if (width != TILE_COLUMNS)
        transform_windows(panel, channels, width, at == 0, at, points, point_stride);
    else if (at == 0)
        transform_windows(panel, channels, TILE_COLUMNS, true, at, points, point_stride);
    else
        transform_windows(panel, channels, TILE_COLUMNS, false, at, points, point_stride);
}

ALWAYS_INLINE void interpolate(const vec m[PATCH], vec out[TILE]) {
    vec near_even = (m[1] + m[2]) * NEAR_FACTOR;
    vec near_odd = (m[1] - m[2]) * (NEAR * NEAR_FACTOR);
    vec far_even = m[3] + m[4];
    vec far_odd = m[3] - m[4];
    out[0] = plus(plus(near_even, FAR_FACTOR, far_even), ZERO_FACTOR, m[0]);
    out[1] = plus(near_odd, FAR * FAR_FACTOR, far_odd);
    out[2] = plus(near_even * NEAR2, FAR2 * FAR_FACTOR, far_even);
    out[3] = plus(plus(m[5], NEAR2, near_odd), FAR * FAR2 * FAR_FACTOR, far_odd);
}

static NEVER_INLINE void store_ragged(const winograd_tile *t, const finish *f, const vec *pixels,
                                      int64_t y, int64_t column) {
    const int64_t count = t->columns - column;
    ROLLED
    for (int64_t row = y * t->line; row < y * t->line + t->width; row++)
        vec_store_up_to(t->y + row * t->stride + column,
                        finish_vector(f, *pixels++, row, column, count), count);
}

bool KERNEL(dense_winograd_output)(const winograd_tile *t, const float *points,
                                   int64_t point_stride, const finish *f) {
    vec zero_unless_infinite = vec_zero();
    for (int64_t column = 0; column < t->columns; column += VEC_LANES) {
        vec half[PATCH][TILE];
        for (int x = 0; x < PATCH; x++) {
            vec m[PATCH];
            UNROLL
            for (int y = 0; y < PATCH; y++)
                m[y] = vec_load(points + (y * PATCH + x) * point_stride + column);
            interpolate(m, half[x]);
        }
        ROLLED
        for (int64_t y = 0; y < t->height; y++) {
            vec m[PATCH];
            vec pixels[TILE];
            UNROLL
            for (int x = 0; x < PATCH; x++)
                m[x] = half[x][y];
            interpolate(m, pixels);
            vec total = (pixels[0] + pixels[1]) + (pixels[2] + pixels[3]);
            zero_unless_infinite = plus(zero_unless_infinite, 0, total);

            if (t->width < TILE || t->columns - column < VEC_LANES) {
                const vec in_memory[TILE] = {pixels[0], pixels[1], pixels[2], pixels[3]};
                store_ragged(t, f, in_memory, y, column);
                continue;
            }
            finish_tile(f, pixels, TILE, 1, y * t->line, column);
            UNROLL
            for (int x = 0; x < TILE; x++)
                vec_store(t->y + (y * t->line + x) * t->stride + column, pixels[x]);
        }
    }
    return !mask_any(vec_is_nan(zero_unless_infinite));
}

/* The transpose of `interpolate`. */
ALWAYS_INLINE void spread(const vec y[TILE], vec m[PATCH]) {
    vec near_even = plus(y[0], NEAR2, y[2]) * NEAR_FACTOR;
    vec near_odd = plus(y[1], NEAR2, y[3]);
    vec far_even = plus(y[0], FAR2, y[2]) * FAR_FACTOR;
    vec far_odd = plus(y[1], FAR2, y[3]);
    m[0] = y[0] * ZERO_FACTOR;
    m[1] = plus(near_even, NEAR * NEAR_FACTOR, near_odd);
    m[2] = minus(near_even, NEAR * NEAR_FACTOR, near_odd);
    m[3] = plus(far_even, FAR * FAR_FACTOR, far_odd);
    m[4] = minus(far_even, FAR * FAR_FACTOR, far_odd);
    m[5] = y[3];
}

ALWAYS_INLINE void spread_tile(const float *const *pixels, int64_t channel, int64_t count,
                               winograd_points to) {
    float *points = first_point(to, channel);
    vec half[TILE][PATCH];
    for (int y = 0; y < TILE; y++) {
        vec row[TILE];
        UNROLL
        for (int x = 0; x < TILE; x++)
            row[x] = vec_load_up_to(pixels[y * TILE + x] + channel, count);
        spread(row, half[y]);
    }
    for (int x = 0; x < PATCH; x++) {
        const vec column[TILE] = {half[0][x], half[1][x], half[2][x], half[3][x]};
        vec out[PATCH];
        spread(column, out);
        UNROLL
        for (int y = 0; y < PATCH; y++)
            vec_store(points + (y * PATCH + x) * to.point_stride, out[y]);
    }
}

void KERNEL(dense_winograd_gradient)(const float *const *pixels, int64_t channels,
                                     winograd_points to) {
    int64_t channel = 0;
    for (; channel + VEC_LANES <= channels; channel += VEC_LANES)
        spread_tile(pixels, channel, VEC_LANES, to);
    if (channel < channels)
        spread_tile(pixels, channel, (channels - channel) % VEC_LANES, to);
}

/* The transpose of evaluating a polynomial at every point. */
ALWAYS_INLINE void gather_taps(const vec m[PATCH], vec g[3]) {
    vec near_even = m[1] + m[2];
    vec far_even = m[3] + m[4];
    g[0] = m[0] + near_even + far_even;
    g[1] = plus((m[1] - m[2]) * NEAR, FAR, m[3] - m[4]);
    g[2] = plus(plus(m[5], NEAR2, near_even), FAR2, far_even);
}

/* Returns the sum of what it stores. */
ALWAYS_INLINE vec gather_window(const float *points, int64_t point_stride, float *window,
                                int64_t stride, bool accumulates) {
    vec half[PATCH][3];
    UNROLL
    for (int y = 0; y < PATCH; y++) {
        vec m[PATCH];
        UNROLL
        for (int x = 0; x < PATCH; x++, points += point_stride)
            m[x] = vec_load(points);
        gather_taps(m, half[y]);
    }
    vec total = vec_zero();
    UNROLL
    for (int x = 0; x < 3; x++) {
        const vec m[PATCH] = {half[0][x], half[1][x], half[2][x],
                              half[3][x], half[4][x], half[5][x]};
        vec g[3];
        gather_taps(m, g);
        UNROLL
        for (int y = 0; y < 3; y++) {
            float *tap = window + (y * 3 + x) * stride;
            if (accumulates)
                g[y] += vec_load(tap);
            vec_store(tap, g[y]);
        }
        total += g[0] + g[1] + g[2];
    }
    return total;
}

bool KERNEL(dense_winograd_windows)(const float *points, int64_t point_stride, int64_t channels,
                                    int64_t width, float *windows, int64_t stride,
                                    bool accumulates) {
    vec zero_unless_infinite = vec_zero();
    for (int64_t c = 0; c < channels; c++, points += width, windows += WINOGRAD_TAPS * stride)
        for (int64_t j = 0; j < width; j += VEC_LANES)
            zero_unless_infinite =
                plus(zero_unless_infinite, 0,
                     gather_window(points + j, point_stride, windows + j, stride, accumulates));
    return !mask_any(vec_is_nan(zero_unless_infinite));
}
