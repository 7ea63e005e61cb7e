/* Gradients of the views, and of the operators that move elements by position or by index. */
#include "passes/grad/rule.h"

#include <string.h>

void grad_reshape(graph *g, const pullback *p) {
    p->dx[0] = emit_reshape(g, p->dy, p->x[0]->type.rank, p->x[0]->type.shape);
}

void grad_permute(graph *g, const pullback *p) {
    dim inverse[RANK_MAX];
    for (int axis = 0; axis < p->is->attr_count; axis++)
        inverse[p->is->attrs[axis]] = axis;
    p->dx[0] = emit_permute(g, p->dy, inverse);
}

void grad_concat(graph *g, const pullback *p) {
    int axis = (int)p->is->attrs[0];
    dim start = 0;
    for (int i = 0; i < p->is->operand_count; i++) {
        dim length = size_along(g, p->x[i], axis);
        if (p->wanted[i])
            p->dx[i] = emit_slice(g, p->dy, axis, start, length, 1);
        start = size_add(g, start, length);
    }
}

void grad_pad(graph *g, const pullback *p) {
    value x = p->x[0];
    const dim *amounts = p->is->attrs;
    value inner = p->dy;
    for (int axis = 0; axis < x->type.rank; axis++, amounts += 2)
        if (amounts[0] != 0 || amounts[1] != 0)
            inner = emit_slice(g, inner, axis, amounts[0], size_along(g, x, axis), 1);
    p->dx[0] = inner;
    if (p->wanted[1]) {
        value inside = emit_full(g, (type){RUSH_BOOL, x->type.rank, x->type.shape}, 1);
        const value operands[] = {inside, graph_integer(g, RUSH_BOOL, 0)};
        value mask = emit_node(g, OP_PAD, operands, 2, p->is->attrs, p->is->attr_count);
        p->dx[1] = emit_drop(g, mask, p->dy);
    }
}

void grad_update(graph *g, const pullback *p) {
    value part = p->x[1];
    int axis = (int)p->is->attrs[0];
    dim start = p->is->attrs[1];
    int64_t step = p->is->attrs[2];
    if (p->wanted[0])
        p->dx[0] = emit_update(g, p->dy, emit_zeros(g, part->type), axis, start, step);
    if (p->wanted[1])
        p->dx[1] = emit_slice(g, p->dy, axis, start, size_along(g, part, axis), step);
}

/* With its indices in a row, and repeated along the other axes, a take is a gather. */
value emit_take_gradient(graph *g, type x, value indices, int axis, value dy) {
    dim row[RANK_MAX];
    dim shape[RANK_MAX];
    for (int i = 0; i < RANK_MAX; i++)
        row[i] = 1;
    memcpy(shape, x.shape, (size_t)x.rank * sizeof(dim));
    shape[axis] = row[axis] = size_product(g, indices->type.shape, indices->type.rank);
    value repeated = emit_expand(g, emit_reshape(g, indices, x.rank, row), x.rank, shape);
    value updates = emit_reshape(g, dy, x.rank, shape);
    return emit_scatter(g, emit_zeros(g, x), repeated, updates, axis, SCATTER_ADD);
}

void grad_take(graph *g, const pullback *p) {
    p->dx[0] = emit_take_gradient(g, p->x[0]->type, p->x[1], (int)p->is->attrs[0], p->dy);
}

void grad_gather(graph *g, const pullback *p) {
    value zeros = emit_zeros(g, p->x[0]->type);
    p->dx[0] = emit_scatter(g, zeros, p->x[1], p->dy, (int)p->is->attrs[0], SCATTER_ADD);
}

/* A scatter and a gather at the indices of the scatter that is being differentiated. */

static value put(graph *g, const pullback *p, value x, value updates, scatter_mode mode) {
    return emit_scatter(g, x, p->x[1], updates, (int)p->is->attrs[0], mode);
}

static value get(graph *g, const pullback *p, value x) {
    return emit_gather(g, x, p->x[1], (int)p->is->attrs[0]);
}

/* For each update, the sum of `terms` over the other updates of the same element. */
static value sum_over_others(graph *g, const pullback *p, value terms) {
    type sums = {terms->type.dtype, p->y->type.rank, p->y->type.shape};
    return emit_sub(g, get(g, p, put(g, p, emit_zeros(g, sums), terms, SCATTER_ADD)), terms);
}

/* An update's slope is the product of the other factors. Zeros are kept out of the division. A lone
 * zero among the others comes back as a factor, so that the second derivative is right too. */
static value factor_gradient(graph *g, const pullback *p) {
    value updates = p->x[2];
    value zero = emit_is_zero(g, updates);
    value divisors = emit_where(g, zero, emit_number(g, updates, 1), updates);
    value product = emit_mul(g, p->dy, put(g, p, p->x[0], divisors, SCATTER_MUL));
    value others = emit_div(g, get(g, p, product), divisors);

    value zero_count = sum_over_others(g, p, emit_cast(g, zero, RUSH_I64));
    value is_lone = emit_binary(g, OP_EQ, zero_count, emit_number(g, zero_count, 1));
    value lone = emit_keep(g, is_lone, sum_over_others(g, p, emit_keep(g, zero, updates)));
    return emit_where(g, emit_is_zero(g, zero_count), others, emit_mul(g, others, lone));
}

/* All that equal the extreme share equally. */
static void grad_scatter_extreme(graph *g, const pullback *p) {
    value dy = emit_widen(g, p->dy);
    value kept = emit_cast(g, emit_binary(g, OP_EQ, p->x[0], p->y), dy->type.dtype);
    value won = emit_cast(g, emit_binary(g, OP_EQ, p->x[2], get(g, p, p->y)), dy->type.dtype);
    value share = emit_div(g, dy, put(g, p, kept, won, SCATTER_ADD));
    p->dx[0] = emit_mul(g, kept, share);
    p->dx[2] = emit_mul(g, won, get(g, p, share));
}

/* As in eager, an update that a later one overwrites gets the element's gradient all the same. */
void grad_scatter(graph *g, const pullback *p) {
    value updates = p->x[2];
    switch ((scatter_mode)p->is->attrs[1]) {
    case SCATTER_SET:
        p->dx[0] = put(g, p, p->dy, emit_zeros(g, updates->type), SCATTER_SET);
        p->dx[2] = get(g, p, p->dy);
        break;
    case SCATTER_ADD:
        p->dx[0] = p->dy;
        p->dx[2] = get(g, p, p->dy);
        break;
    case SCATTER_MUL:
        p->dx[0] = put(g, p, p->dy, updates, SCATTER_MUL);
        p->dx[2] = factor_gradient(g, p);
        break;
    case SCATTER_MIN:
    case SCATTER_MAX: grad_scatter_extreme(g, p); break;
    }
}
