/* The right operand of a product, and the packed forms that a constant one is kept in. */
#ifndef RUSH_CPU_WEIGHTS_H
#define RUSH_CPU_WEIGHTS_H

#include "cpu/dense_kernels.h"

/* A stack of `count` matrices. The depth runs over channels and, within each, over the taps of a
 * convolution's window. Where one stride covers the whole depth, there is one tap. */
typedef struct weight_layout {
    int64_t count, channels, taps, columns;
    int64_t matrix_stride, channel_stride, tap_stride, column_stride;
} weight_layout;

/* The distance between the rows of a packed panel. */
static inline int64_t panel_width(const dense_kernels *k, int64_t columns) {
    return columns >= k->tile_columns ? k->tile_columns : round_up(columns, k->lanes);
}

/* The floats in one packed matrix: its panels, each of the whole depth, one after another. */
static inline int64_t packed_floats(const dense_kernels *k, int64_t depth, int64_t columns) {
    return depth * piece_count(columns, k->tile_columns) * panel_width(k, columns);
}

/* Packs `depth` rows of `columns` columns, from row `first`, of the matrix whose first wanted
 * column is at `data`. Each panel takes depth * width floats. */
void pack_weights(const dense_kernels *k, const weight_layout *l, const float *data, int64_t first,
                  int64_t depth, int64_t columns, float *panels, int64_t width);

/* The right operand of a matmul or a convolution, fused or not, if it is a constant that is not
 * empty and that nothing else in the node reads. Otherwise NULL. The second wants f32 too. */
const constant *constant_right_operand(value n);
const constant *constant_weights(value n);

/* Whether the constant's elements are its blob's, each once. */
bool constant_fills_blob(const constant *c);

/* Both make the node's prepared state a form of its right operand: the packed matrices of `l`, or
 * a dense copy in `order` of the constant seen as `l`. */
status prepare_panels(const dense_kernels *k, const constant *c, const weight_layout *l,
                      prepared *result);
status prepare_reordered(const constant *c, const layout *l, const uint8_t *order,
                         prepared *result);

#endif
