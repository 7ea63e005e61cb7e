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

/* Wider vectors take no more of them: a row of transformed weights must fit the nearest cache. */
enum {
    POINT_VECTORS = VEC_LANES > 4 ? 2 : TILE_VECTORS,
    POINT_COLUMNS = POINT_VECTORS * VEC_LANES
};

/* The transformed weights of one channel, for one row of points. */
enum { POINT_ROW = PATCH * POINT_COLUMNS };

/* x + factor * y */
ALWAYS_INLINE vec plus(vec x, float factor, vec y) {
    return vec_fma(vec_broadcast(factor), y, x);
}

ALWAYS_INLINE vec minus(vec x, float factor, vec y) {
    return vec_fnma(vec_broadcast(factor), y, x);
}

/* Where `channel` lies in line 0. */
ALWAYS_INLINE float *channel_place(const winograd_points *to, int64_t channel) {
    const int64_t panel = channel >> __builtin_ctzll((uint64_t)to->panel_columns);
    return to->data + panel * to->panel_stride + (channel & (to->panel_columns - 1));
}

void KERNEL(winograd_multiply)(const winograd_products *p);
void KERNEL(winograd_spread)(const float *const *pixels, int64_t channels,
                             const winograd_points *to);
bool KERNEL(winograd_gather)(const float *points, int64_t point_stride, int64_t channels,
                             int64_t width, float *windows, int64_t stride, bool accumulates);

#endif
