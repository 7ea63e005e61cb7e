/* The kernels of Winograd's method, which evaluate pixels and weights at six points along each
 * axis. A window of r taps then turns a patch of 6 x 6 pixels into a tile of 7 - r each way. The
 * first point, zero, adds to a tile's first pixel only; the last, infinity, to its last pixel only.
 */
#ifndef RUSH_CPU_WINOGRAD_KERNELS_H
#define RUSH_CPU_WINOGRAD_KERNELS_H

#include "cpu/dense_kernels.h"

enum {
    WINOGRAD_PATCH = 6,
    WINOGRAD_POINTS = WINOGRAD_PATCH * WINOGRAD_PATCH,
    WINOGRAD_TILE_MAX = 5,
    WINOGRAD_DEPTH_UNIT = 4 /* products take so many channels at a time */
};

/* The gradient of the weights is for 3 x 3 windows alone. */
enum { GRADIENT_TILE = 4, GRADIENT_TAPS = 9 };

/* Where the points of a tile go. Its channels are cut into panels, of a power of two. */
typedef struct winograd_points {
    float *data;
    const int32_t *rows; /* of a panel, for each point */
    int64_t row_stride;
    int64_t panel_columns, panel_stride;
} winograd_points;

/* Some taps of `channels` windows, each tap a row of `columns` weights. */
typedef struct winograd_windows {
    const float *data;
    int64_t channels, columns;
    int64_t taps_down, taps_across;
    int64_t channel_stride, down_stride, across_stride;
} winograd_windows;

/* Transformed weights: for each point, a row for each channel. Along an axis with one tap, all the
 * points have the same value, which is held once. */
typedef struct winograd_weights {
    float *data;
    int64_t width;                      /* of a row: that of a packed panel, or a pair of vectors */
    int64_t down_stride, across_stride; /* between points */
} winograd_weights;

/* For each of the first points along each axis, sums = inputs x weights. The rows of point i are
 * `counts[i]` from row `starts[i]`, in both the inputs and the sums. */
typedef struct winograd_products {
    int64_t points_down, points_across;
    const int32_t *starts, *counts;
    int64_t channels;

    const float *inputs; /* [panel, row, channel] */
    int64_t panel_stride;
    winograd_weights weights;
    float *sums; /* with rows as wide as the weights' */
    bool accumulates;
    lookahead *ahead; /* fetches `lines` lines for each strip of rows and panel */
} winograd_products;

/* A tile of the result, of which the pixels from `first` up to `end` along each axis are stored. */
typedef struct winograd_tile {
    int32_t rows[WINOGRAD_POINTS]; /* of the sums, for each point */
    int32_t first_y, end_y, first_x, end_x;
    int64_t pixel; /* the row of the result that holds the first stored one */
} winograd_tile;

/* Some columns of the result, a matrix with a row for each pixel. */
typedef struct winograd_result {
    float *y;
    int64_t stride, columns;
    int64_t line; /* pixels in a row of the picture */
    int64_t tile_size;
    const float *sums;
    int64_t sum_stride;
    finish finish;
} winograd_result;

typedef struct winograd_kernels {
    int64_t pair; /* two vectors: the channels in a panel of inputs */

    /* Transforms the channels of a patch's pixels into its points, writing whole vectors. It
     * fetches the pixels that lie `next_patch` floats on. */
    void (*input)(const float *const *pixels, int64_t channels, int64_t next_patch,
                  const winograd_points *to);

    /* Evaluates the windows at every point. */
    void (*weights)(const winograd_windows *from, const winograd_weights *to);

    void (*multiply)(const winograd_products *p);

    /* Both in one, with no weight stored, for 3 x 3 windows, one panel and 2 x 2 tiles that lack no
     * last pixel. It fetches at its own pace. NULL where registers are too few. */
    void (*multiply_windows)(const winograd_products *p, const winograd_windows *windows);

    /* Returns false, having written nothing of use, if a sum is not finite. It fetches the place of
     * the tile after `t`. */
    bool (*output)(const winograd_result *r, const winograd_tile *t);

    /* The transposes of `output` and `weights`, for the weights' gradient. The first takes a tile's
     * 16 pixels. The second takes [point, channel, width] and adds to, or sets, [channel, tap,
     * width] with rows `stride` apart; it returns whether all of that is finite. */
    void (*spread)(const float *const *pixels, int64_t channels, const winograd_points *to);
    bool (*gather)(const float *points, int64_t point_stride, int64_t channels, int64_t width,
                   float *windows, int64_t stride, bool accumulates);
} winograd_kernels;

#endif
