/* Matmul and convolution whose weights are f16, bf16 or i8. */
#ifndef RUSH_CPU_NARROW_H
#define RUSH_CPU_NARROW_H

#include "cpu/conv.h"
#include "cpu/narrow_kernels.h"

static inline bool has_narrow_weights(value n) {
    return is_narrow_pair(n->is.operands[0]->type.dtype, n->is.operands[1]->type.dtype);
}

/* Whether a matmul is to narrow its f32 weights, to the dtype that is its attribute. */
static inline bool narrows_weights(value n) {
    return node_main(n)->is.attr_count > 0;
}

/* The tile for weights of that dtype and depth, or NULL if they must be widened first. */
static inline const narrow_tile *narrow_tile_for(const kernel_table *k, dtype left, dtype right,
                                                 int64_t depth) {
    /* A deeper sum of products of 255 and 128 might not fit an i32. */
    enum { I8_DEPTH_MAX = 1 << 16 };
    if (!is_narrow_pair(left, right) || depth == 0)
        return NULL;
    if (right == RUSH_I8)
        return depth <= I8_DEPTH_MAX ? k->i8_tile : NULL;
    return right == RUSH_F16 ? k->f16_tile : k->bf16_tile;
}

/* Up to so many columns, panels would be mostly zeros, so 16-bit weights are read in place. */
enum { UNPACKED_COLUMNS_MAX = 4 };

/* A left operand whose rows are the windows of an f32 image with adjacent channels. Their depth
 * runs over (y, x, channel). */
typedef struct windows {
    conv_shape shape;
    view image;
} windows;

void gather_window(const windows *from, const worker *w, int64_t pixel, float *to);

/* The left operand is neither transposed nor gathered, and the right one has one tap. */
typedef struct narrow_product {
    product of;
    const narrow_tile *tile;
    bool narrows; /* the right operand is f32, and not of the tile's dtype */
    bool has_windows;
    windows windows; /* the left operand, if it has them */
} narrow_product;

void plan_narrow_product(planning *p, const narrow_product *what);

/* Makes a node's prepared state the panels of its constant right operand. `depth` gives the offsets
 * of a column's elements. */
status prepare_narrow_panels(const kernel_table *k, const narrow_tile *t, const constant *c,
                             const nest *depth, int columns_axis, prepared *result);

/* Both take a node that has narrow weights. */
status prepare_narrow_matmul(const kernel_table *k, value n, prepared *result);
status prepare_narrow_conv(const kernel_table *k, value n, prepared *result);

/* The tile for a convolution with such weights, or NULL if f32's algorithms would be faster. */
const narrow_tile *narrow_conv_tile(const kernel_table *k, value n, dtype left, dtype right);

/* Writes `y`, which is f32 and channels-last, and finishes it. */
void plan_narrow_conv(planning *p, const narrow_tile *t, const conv_shape *shape, const view *y);

#endif
