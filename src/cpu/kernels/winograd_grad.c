/* The transposes of Winograd's transforms, for the gradient of 3 x 3 weights. */
#include "cpu/kernels/winograd_points.h"

enum { TILE = GRADIENT_TILE };

/* The transpose of interpolating a tile. */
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
                               const winograd_points *to) {
    float *points = channel_place(to, channel);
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
            vec_store(points + to->rows[y * PATCH + x] * to->row_stride, out[y]);
    }
}

void KERNEL(winograd_spread)(const float *const *pixels, int64_t channels,
                             const winograd_points *to) {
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

bool KERNEL(winograd_gather)(const float *points, int64_t point_stride, int64_t channels,
                             int64_t width, float *windows, int64_t stride, bool accumulates) {
    vec zero_unless_infinite = vec_zero();
    for (int64_t c = 0; c < channels; c++, points += width, windows += GRADIENT_TAPS * stride)
        for (int64_t j = 0; j < width; j += VEC_LANES)
            zero_unless_infinite =
                plus(zero_unless_infinite, 0,
                     gather_window(points + j, point_stride, windows + j, stride, accumulates));
    return !mask_any(vec_is_nan(zero_unless_infinite));
}
