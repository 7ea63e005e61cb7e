/* The points at which Winograd's kernels interpolate: 0, +-NEAR, +-FAR and infinity.
 *
 * They lose about a quarter as much to rounding as the usual +-1 and +-2. The divisions of
 * Lagrange's formula are all in the last transform, which leaves the weights' one, the most
 * frequent, with the least to do. */
#ifndef RUSH_CPU_KERNELS_WINOGRAD_POINTS_H
#define RUSH_CPU_KERNELS_WINOGRAD_POINTS_H

#include "cpu/kernels/tiles.h"
#include "cpu/winograd_kernels.h"

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

#define ZERO_FACTOR (1 / (NEAR2 * FAR2))
#define NEAR_FACTOR (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define FAR_FACTOR (1 / (2 * FAR2 * (FAR2 - NEAR2)))

enum { PATCH = WINOGRAD_PATCH };

/* Transforms work on a pair of vectors, since many streams of lone ones are stored half as fast. */
enum { PAIR_VECTORS = 2, PAIR = PAIR_VECTORS * VEC_LANES };

/* x + factor * y */
ALWAYS_INLINE vec plus(vec x, float factor, vec y) {
    return vec_fma(vec_broadcast(factor), y, x);
}

ALWAYS_INLINE vec minus(vec x, float factor, vec y) {
    return vec_fnma(vec_broadcast(factor), y, x);
}

ALWAYS_INLINE float finite_point(int64_t index) {
    static const float points[PATCH - 1] = {0, NEAR, -NEAR, FAR, -FAR};
    return points[index];
}

/* A polynomial's values at every point. */
ALWAYS_INLINE void evaluate(const vec *g, int taps, vec out[PATCH]) {
    out[0] = g[0];
    out[PATCH - 1] = g[taps - 1];
    UNROLL
    for (int pair = 0; pair < 2 && taps > 1; pair++) {
        const float at = pair == 0 ? NEAR : FAR;
        vec parts[2] = {g[(taps - 1) & -2], g[(taps - 2) | 1]};
        UNROLL
        for (int i = taps - 3; i >= 0; i--)
            parts[i % 2] = plus(g[i], at * at, parts[i % 2]);
        out[1 + 2 * pair] = plus(parts[0], at, parts[1]);
        out[2 + 2 * pair] = minus(parts[0], at, parts[1]);
    }
}

/* Where `channel` lies in line 0. */
ALWAYS_INLINE float *channel_place(const winograd_points *to, int64_t channel) {
    const int64_t panel = channel >> __builtin_ctzll((uint64_t)to->panel_columns);
    return to->data + panel * to->panel_stride + (channel & (to->panel_columns - 1));
}

void KERNEL(winograd_multiply)(const winograd_products *p);
void KERNEL(winograd_multiply_windows)(const winograd_products *p, const winograd_windows *windows);
void KERNEL(winograd_spread)(const float *const *pixels, int64_t channels,
                             const winograd_points *to);
bool KERNEL(winograd_gather)(const float *points, int64_t point_stride, int64_t channels,
                             int64_t width, float *windows, int64_t stride, bool accumulates);

#endif
