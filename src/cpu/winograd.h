/* The tiles of Winograd's method, which a convolution and its weights' gradient share. */
#ifndef RUSH_CPU_WINOGRAD_H
#define RUSH_CPU_WINOGRAD_H

#include "cpu/conv.h"

/* To transform one vector of a tile's channels, cache misses included. */
enum { TILE_CYCLES = 150 };

static inline bool axis_suits_winograd(const conv_axis *a) {
    return a->window == 3 && a->stride == 1 && a->dilation == 1 && a->input > 0;
}

static inline bool suits_winograd(const conv_shape *s) {
    return s->groups == 1 && s->inputs >= LINE_FLOATS && axis_suits_winograd(&s->y) &&
           axis_suits_winograd(&s->x);
}

static inline int64_t count_tiles(const conv_shape *s) {
    return s->images * piece_count(s->y.output, WINOGRAD_TILE) *
           piece_count(s->x.output, WINOGRAD_TILE);
}

typedef struct tile_position {
    int64_t image, y, x; /* of its first pixel */
} tile_position;

/* In the convolution's result. */
static inline tile_position find_tile(const conv_shape *s, int64_t number) {
    const int64_t high = piece_count(s->y.output, WINOGRAD_TILE);
    const int64_t wide = piece_count(s->x.output, WINOGRAD_TILE);
    const int64_t row = number / wide;
    return (tile_position){
        .image = row / high, .y = row % high * WINOGRAD_TILE, .x = number % wide * WINOGRAD_TILE};
}

/* The patch of the image that a tile reads. */
static inline tile_position patch_of(const conv_shape *s, tile_position at) {
    return (tile_position){at.image, at.y - s->y.before, at.x - s->x.before};
}

/* Points at a channel of each pixel in a square. Those outside the picture get the worker's local
 * memory, which must start with enough zeros. */
static inline void find_square(const worker *w, const view *image, tile_position at, int side,
                               int64_t channel, const float **pixels) {
    const layout *l = &image->layout;
    const float *start = (const float *)view_data(w, image) + at.image * l->strides[0] + channel;
    for (int64_t y = at.y; y < at.y + side; y++) {
        for (int64_t x = at.x; x < at.x + side; x++) {
            bool inside = y >= 0 && y < l->shape[2] && x >= 0 && x < l->shape[3];
            *pixels++ = inside ? start + y * l->strides[2] + x * l->strides[3] : w->local;
        }
    }
}

#endif
