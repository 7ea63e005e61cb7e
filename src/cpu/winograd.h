/* How Winograd's method cuts up a convolution, for the files that plan and run it. */
#ifndef RUSH_CPU_WINOGRAD_H
#define RUSH_CPU_WINOGRAD_H

#include "cpu/conv.h"
#include "cpu/winograd_kernels.h"

enum { WINOGRAD_STRIDE_MAX = 2, WINOGRAD_WINDOW_MAX = 7, BLOCK_TILES_MAX = 54 };

/* The tiles along one axis. Where they would cover more than the result, some give up a pixel at
 * either end, and so need one point fewer. */
typedef struct tile_axis {
    int64_t tiles;
    int64_t late;  /* the first so many lack their first pixel */
    int64_t early; /* and the last so many their last */
} tile_axis;

typedef struct winograd {
    conv_shape shape;
    view x;
    product of; /* the direct method's right operand, result and finishing */

    /* What the transforms see: the same, unless the stride is folded into a few channels. */
    bool folds;
    conv_shape seen;
    view image;

    /* The taps that lie a stride apart make a phase, which is a convolution of stride 1. */
    int64_t phases, taps; /* along one axis; a phase may have one tap fewer */
    int64_t tile_size;
    tile_axis down, across;
    sharing blocks; /* of the tiles */
    int64_t column_blocks;
    sharing work;  /* of the blocks' column blocks */
    int64_t strip; /* columns that are worked on together */
    int64_t depth; /* channels in a piece of the weights */
    int64_t width; /* of their packed panels */

    /* A block's transformed image is [phase, panel, row, a pair of vectors]. Each thread makes its
     * own in local memory, unless so many have the same block that they share it in `inputs`. */
    int64_t rows, panels, pair;
    bool shares_inputs;
    place inputs;
    sharing transforms; /* of the blocks' phases' panels */

    /* A thread transforms a piece of the weights at a time; or, if they are few, all at once, as
     * [strip, phase, point, channel, column]; or, if the tiles are few, each as it uses it. */
    bool keeps_weights, in_registers;
    int64_t point_floats; /* of a piece's transformed weights, for one point */

    /* Floats into local memory, which starts with a pixel of zeros. */
    int64_t block_at, inputs_at, panel_at, weights_at, sums_at, rest_at;
} winograd;

typedef struct tile_position {
    int64_t image, y, x; /* of its pixel 0, stored or not */
} tile_position;

/* Some tiles. Each point has a run of rows, one for each tile that needs it; the last row of all
 * stands in where a tile does not. */
typedef struct tile_block {
    int64_t count;
    int32_t starts[WINOGRAD_POINTS], counts[WINOGRAD_POINTS];
    winograd_tile tiles[BLOCK_TILES_MAX + 1]; /* one more says where to fetch ahead */
    tile_position positions[BLOCK_TILES_MAX];
} tile_block;

/* The most rows of a block of so many tiles. */
static inline int64_t block_rows(int64_t tiles) {
    return WINOGRAD_POINTS * (tiles | 1) + 1;
}

static inline int64_t phase_taps(const winograd *s, int64_t phase) {
    return piece_count(s->seen.y.window - phase, s->phases);
}

static inline int64_t block_input_floats(const winograd *s) {
    return s->phases * s->phases * s->panels * s->rows * s->pair;
}

static inline int64_t phase_weight_floats(const winograd *s) {
    return WINOGRAD_POINTS * s->point_floats;
}

void describe_block(const winograd *s, int64_t number, tile_block *b);

/* The plain weights of some channels, from that column to the end of its packed panel's rows. */
piece winograd_piece(const winograd *s, const worker *w, int64_t channel, int64_t channels,
                     int64_t column);
const float *winograd_panel(const winograd *s, const worker *w, const piece *p);

/* Overwrites the transformed image. */
void keep_weights(const winograd *s, const worker *w);

/* Adds every phase of a piece to the sums. `call` lacks only the points and their weights. */
void multiply_by_piece(const winograd *s, const worker *w, const piece *p, winograd_products call);

/* Computes a tile's pixels, for some columns, as plain sums. */
void convolve_directly(const winograd *s, const worker *w, const winograd_result *r,
                       const winograd_tile *t, tile_position at, int64_t column);

task_fn winograd_inputs_task, winograd_task;
opening_fn winograd_opening;

#endif
