/* Narrowing one weight: as nodes that each run computes, or at once if it is a constant. */
#ifndef RUSH_PASSES_PRECISION_WEIGHTS_H
#define RUSH_PASSES_PRECISION_WEIGHTS_H

#include "ir/target.h"

/* A bit for each axis of a weight. */
typedef unsigned axis_set;

/* The weight is about elements * scales. Only i8 has scales: f32, with size 1 on the summed axes.
 */
typedef struct narrow_weight {
    value elements, scales;
} narrow_weight;

static inline bool dtype_is_half(dtype t) {
    return t == RUSH_F16 || t == RUSH_BF16;
}

/* Whether each result of this matmul or conv sums enough terms for narrow weights to gain anything.
 * Those that sum few, such as a rotation of points or the angles of a rotary embedding, are also
 * those that rounding harms most. */
bool product_is_worth_narrowing(value product);

/* Likewise for a table, [entries, width]. One of few entries, such as the types of tokens, is a
 * bias that nearly all rows share, and so would be its error. */
bool table_is_worth_narrowing(value table);

/* The elements that differ only on the `summed` axes share a scale. */
narrow_weight emit_narrow_weight(graph *g, value weight, axis_set summed, dtype to);

/* The same as constants of `g`, whose blobs all the graphs over the weight's blob share. */
narrow_weight convert_constant(graph *g, const target *t, const constant *weight, axis_set summed,
                               dtype to);

/* False if such constants have an infinity or a NaN. */
bool narrow_weight_is_finite(graph *g, narrow_weight w);

/* A few terms of a product's sums, which are kept in f32.
 *
 * A weight that scores a vocabulary often has terms in which all its channels nearly agree. They
 * move every score alike, so training lets their activations grow to hundreds of times the others,
 * and rounding them or their weights would swamp the rest. */
typedef struct exact_terms {
    value positions; /* i64[terms], along the summed axis */
    value weights;   /* f32[terms, channels] */
} exact_terms;

/* Whether this [depth, channels] matrix has so many channels that it should keep some. */
bool wants_exact_terms(value matrix, dtype to);

/* Those whose weights span the least. `axis` is the matrix's summed one. */
exact_terms emit_exact_terms(graph *g, value matrix, int axis);
exact_terms constant_exact_terms(graph *g, const target *t, const constant *matrix, int axis);

/* Takes the terms out of `*x`, a product's left operand, and gives their share of its result. */
value emit_exact_share(graph *g, value *x, exact_terms terms);

#endif
