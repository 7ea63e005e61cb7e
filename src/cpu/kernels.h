/* The table of kernels for one instruction set. Tasks reach every vector kernel through it. */
#ifndef RUSH_CPU_KERNELS_H
#define RUSH_CPU_KERNELS_H

#include "cpu/phase.h"

/* A matrix in memory: element (i, j) lies i * stride + j * step elements from `data`. */
typedef struct tile {
    void *data;
    int64_t stride, step;
    dtype dtype;
} tile;

enum { TILE_INPUTS = 3 };

/* One elementwise operator over tiles. Inputs past the operator's own repeat the first. Unless the
 * kernel says otherwise, every step is 1, or 0 for an input that is constant along each row; with
 * more than one column, some input's is 1. The output may be an input, but not overlap one. */
typedef struct tile_job {
    opcode op;
    int64_t rows, columns;
    tile out, in[TILE_INPUTS];
} tile_job;

/* False after an integer division by zero. */
typedef bool tile_fn(const tile_job *job);

/* Reduces the middle axis of a dense [count, length, stride] block, for its first `width` columns.
 * `length` is at least 1, and `count` is 1 unless `stride` is. Sums are multiplied by `scale`. */
typedef struct fold_job {
    opcode op;
    void *out;
    const void *in;
    int64_t count, length, stride, width;
    double scale;
} fold_job;

/* One input of a pooling window or an interpolation, along one axis. */
typedef struct blend_tap {
    int64_t index;
    double weight;
} blend_tap;

/* Output i is the weighted sum, or the maximum, of the inputs that taps[starts[i]] up to
 * taps[starts[i + 1]] name. Each input and each output is a run of `width` elements. */
typedef struct blend_job {
    bool maximum;
    void *out;
    const void *in;
    const blend_tap *taps;
    const int64_t *starts;
    int64_t outputs, width;
} blend_job;

/* Where the maximum of one window lies in an image of [H, `width`, `channels`], for each channel:
 * the first maximum, but the last NaN.  An empty window gives 0. */
typedef struct window_job {
    int64_t *out;
    const void *image;
    const blend_tap *rows, *columns;
    int64_t row_count, column_count;
    int64_t width, channels;
} window_job;

/* Adds each channel of `dy` to the image `dx`, at the window's maximum, if that lies in these rows.
 * The window's `out` is not used. */
typedef struct unpool_job {
    window_job window;
    void *dx;
    const void *dy;
    int64_t first_row, end_row;
} unpool_job;

/* Sums over a piece of one channel, of x - x_pivot, of y - y_pivot, and of their product. */
enum { MOMENT_X_PIVOT, MOMENT_Y_PIVOT, MOMENT_X, MOMENT_Y, MOMENT_PRODUCT, MOMENT_FIELDS };

/* Adds to those sums for a dense block: [length, channels] or, if `planar`, `channels` runs that
 * are `stride` apart. `fields` is [MOMENT_FIELDS, channels], and comes with its pivots. */
typedef struct moments_job {
    void *fields;
    const void *x, *y; /* if they are one, so are the pivots */
    int64_t length, channels, stride;
    bool planar;
} moments_job;

/* Softmax, log-softmax, layer norm or RMS norm of dense rows. */
typedef struct norm_job {
    opcode op;
    void *out;
    const void *in, *weight, *bias;
    int64_t rows, length;
    double epsilon;
} norm_job;

/* The gradient of dense rows through `op`, one of those four. `from` is the result of a softmax,
 * and the operand of a norm. */
typedef struct norm_grad_job {
    opcode op;
    float *dx;
    float *sums; /* NULL, or two rows to add to: the weight's gradient and the bias's */
    const float *dy, *from, *weight;
    const float *centers, *scales; /* by row, or NULL for a norm that measures its rows */
    int64_t rows, length;
    double epsilon;
} norm_grad_job;

/* Per-column statistics or coefficients of a dense matrix, for group norm. */
typedef struct column_moments {
    float *center;        /* close to the mean */
    float *sum, *squares; /* of the differences from the center */
} column_moments;

typedef struct column_affine {
    const float *center, *scale, *shift;
} column_affine;

enum { BOX_LEFT, BOX_TOP, BOX_RIGHT, BOX_BOTTOM, BOX_AREA, BOX_FIELDS };

/* Whether the intersection over union of `box` with one of `count` others exceeds the threshold.
 * Field f of the others starts at f * stride. */
typedef struct overlap_job {
    const void *box, *others;
    int64_t count, stride;
    double threshold; /* one that the boxes' dtype holds exactly */
} overlap_job;

enum { RANDOM_BLOCK_WORDS = 256 };

/* All work on f32 but where a dtype is passed. */
struct kernel_table {
    int lanes; /* floats in a vector */
    const struct dense_kernels *dense;
    const struct narrow_kernels *narrow;
    const struct narrow_tile *f16_tile, *bf16_tile, *i8_tile;

    /* Copies tiles of one dtype, with any strides and steps. */
    tile_fn *move;
    /* Casts between a dtype and its compute dtype, between two compute dtypes, or from i8 to f32.
     */
    tile_fn *convert;
    /* Every float operator but floor_div, rem, mod, atan2 and log_gamma. Truth is 0 or 1. */
    tile_fn *map;
    /* (a * b) op c, where op is add or mul and a's step is 1. The product is rounded. */
    tile_fn *map_product;

    void (*fold)(const fold_job *job);
    /* The position of the first NaN, or else of the first maximum or minimum. */
    int64_t (*find_extreme)(opcode op, const float *x, int64_t length);
    void (*blend)(const blend_job *job);
    /* These two are for images of fewer than 2^31 pixels. */
    void (*find_in_window)(const window_job *job);
    void (*add_at_maximum)(const unpool_job *job);

    void (*add_moments)(const moments_job *job);

    void (*normalize)(const norm_job *job);
    void (*normalize_grad)(const norm_grad_job *job);
    /* Normalizes all the job's rows as one group, with a weight and a bias for each row. */
    void (*normalize_group)(const norm_job *job);
    void (*measure_columns)(const float *x, int64_t rows, int64_t columns, column_moments result);
    /* y = (x - center) * scale + shift */
    void (*scale_columns)(float *y, const float *x, int64_t rows, int64_t columns,
                          column_affine by);

    bool (*overlaps_any)(const overlap_job *job);

    /* Block number `block` of a stream of random words, the same on every instruction set. */
    void (*random_words)(uint64_t seed, uint64_t stream, uint64_t block, uint32_t *words);
    /* One uniform or normal draw from each word of a block. */
    void (*random_floats)(opcode op, const uint32_t *words, float *draws);
};

/* Each overrides the entries that its instruction set has. The portable one fills them all. */
void install_kernels_portable(kernel_table *table);
void install_kernels_neon(kernel_table *table);
void install_kernels_avx2(kernel_table *table);
void install_kernels_avx512(kernel_table *table);

#endif
