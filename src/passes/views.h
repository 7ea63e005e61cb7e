/* Views, for the passes and the planner: what one does to strides, and making one in few nodes. */
#ifndef RUSH_PASSES_VIEWS_H
#define RUSH_PASSES_VIEWS_H

#include "passes/rewriter.h"

/* Turns `l` into the view's layout, adding to `offset` in bytes. `attrs` are evaluated, and the
 * view is not empty. False, with nothing changed, for a reshape that the strides do not allow. */
bool view_apply(const operation *what, const int64_t *attrs, layout *l, int64_t *offset);

bool dims_are_numbers(const dim *dims, int count);
bool same_shape(const type *a, const type *b);

/* Each of these merges with a view that `x` already is, gives back its source if they cancel, and
 * gives a constant with other strides if `x` is a constant. */
value make_reshape(rewriter *r, value x, int rank, const dim *shape);
value make_permute(rewriter *r, value x, const dim *axes);
value make_slice(rewriter *r, value x, const dim *attrs);

/* Expanded constants stay nodes, so that their users can see that little is there. */
value make_expand(rewriter *r, value x, int rank, const dim *shape);

/* Adds leading axes of size 1. */
value make_rank(rewriter *r, value x, int rank);

static inline value unexpanded(value x) {
    return x->is.op == OP_EXPAND ? x->is.operands[0] : x;
}

#endif
