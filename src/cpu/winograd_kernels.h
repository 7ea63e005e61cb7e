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
    const int32_t *lines; /* for each point, how many cache lines into a panel it lies */
    int64_t panel_columns, panel_stride;
} winograd_points;

/* Some taps of `channels` windows, each tap a row of `columns` weights. */
typedef struct winograd_windows {
    const float *data;
    int64_t channels, columns;
    int64_t taps_down, taps_across;
    int64_t channel_stride, down_stride, across_stride;
} winograd_windows;

/* For each of some points, sums = inputs x weights. The rows of point i are `counts[i]` from row
 * `starts[i]`, in both the inputs and the sums. */
typedef struct winograd_products {
    int64_t points;
    const int32_t *starts, *counts;
    int64_t channels;

    const float *inputs; /* [panel, row, a line of channels] */
    int64_t panel_stride;
    const float *weights; /* [channel, six points, column] */
    int64_t point_stride; /* the count of columns, or 0 if all the points have the first's */
    float *sums;          /* [row, column] */
    bool accumulates;
    lookahead *ahead; /* fetches `lines` lines for each strip of rows */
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
    finish finish;
} winograd_result;

typedef struct winograd_kernels {
    int64_t strip_rows, columns; /* of a product's tile. The columns divide a packed panel. */

    /* Transforms the channels of a patch's pixels into its points, writing whole vectors. */
    void (*input)(const float *const *pixels, int64_t channels, const winograd_points *to);

    /* Evaluates the windows at one row of points, as `multiply` reads them. With one tap across,
     * the six are the same and only the first is written. */
    void (*weights)(const winograd_windows *from, int64_t row, float *points);

    void (*multiply)(const winograd_products *p);

    /* Returns false, having written nothing of use, if a sum is not finite. */
    bool (*output)(const winograd_result *r, const winograd_tile *t);

    /* The transposes of `output` and `weights`, for the weights' gradient. The first takes a tile's
     * 16 pixels. The second takes [point, channel, width] and adds to, or sets, [channel, tap,
     * width] with rows `stride` apart; it returns whether all of that is finite. */
    void (*spread)(const float *const *pixels, int64_t channels, const winograd_points *to);
    bool (*gather)(const float *points, int64_t point_stride, int64_t channels, int64_t width,
                   float *windows, int64_t stride, bool accumulates);
} winograd_kernels;

#endif
