/* Gradients of the reductions and scans. */
#include "passes/grad/rule.h"

void grad_sum(graph *g, const pullback *p) {
    p->dx[0] = emit_expand(g, p->dy, p->x[0]->type.rank, p->x[0]->type.shape);
}

/* Tied extremes share equally. */
void grad_extreme(graph *g, const pullback *p) {
    value chosen = emit_cast(g, emit_binary(g, OP_EQ, p->x[0], p->y), p->dy->type.dtype);
    value count = emit_reduce(g, OP_SUM, chosen, p->is->attrs, p->is->attr_count);
    p->dx[0] = emit_mul(g, emit_div(g, p->dy, count), chosen);
}

/* Moves the elements one place along the axis, and puts a 1 first. */
static value emit_shift(graph *g, value x, int axis) {
    return emit_slice(g, emit_pad(g, x, axis, 1, 0, 1), axis, 0, size_along(g, x, axis), 1);
}

static value emit_product_before(graph *g, value x, int axis) {
    return emit_shift(g, emit_along(g, OP_CUMPROD, x, axis), axis);
}

/* Each element's slope is the product of the others. Found without dividing, it is right at zeros,
 * and so are its own derivatives. Several axes are reduced one after another. */
void grad_prod(graph *g, const pullback *p) {
    value x = p->x[0];
    value dx = p->dy;
    for (int i = 0; i < p->is->attr_count; i++) {
        int axis = (int)p->is->attrs[i];
        value before = emit_product_before(g, x, axis);
        value after = emit_flip(g, emit_product_before(g, emit_flip(g, x, axis), axis), axis);
        dx = emit_mul(g, dx, emit_mul(g, before, after));
        x = emit_along(g, OP_PROD, x, axis);
    }
    p->dx[0] = dx;
}

static value emit_sum_from_end(graph *g, value x, int axis) {
    return emit_flip(g, emit_along(g, OP_CUMSUM, emit_flip(g, x, axis), axis), axis);
}

void grad_cumsum(graph *g, const pullback *p) {
    p->dx[0] = emit_sum_from_end(g, p->dy, (int)p->is->attrs[0]);
}

/* dx[i] is the sum of dy[j] y[j] / x[i] over j >= i. The first zero is left out of the products in
 * place of dividing by it, and later ones get nothing. */
static value cumprod_gradient_by_scans(graph *g, const pullback *p, int axis) {
    value x = p->x[0];
    value zero = emit_is_zero(g, x);
    value zeros_so_far = emit_along(g, OP_CUMSUM, emit_cast(g, zero, RUSH_I64), axis);
    value one_so_far = emit_binary(g, OP_EQ, zeros_so_far, emit_number(g, zeros_so_far, 1));
    value first = emit_binary(g, OP_AND, zero, one_so_far);
    value without = emit_along(g, OP_CUMPROD, emit_where(g, first, emit_number(g, x, 1), x), axis);
    value at_first = emit_sum_from_end(g, emit_mul(g, p->dy, without), axis);
    value elsewhere = emit_div(g, emit_sum_from_end(g, emit_mul(g, p->dy, p->y), axis), x);
    return emit_where(g, first, at_first, emit_drop(g, zero, elsewhere));
}

/* dx[i] = y[i - 1] s[i], where s[i] = dy[i] + x[i + 1] s[i + 1]. */
static value cumprod_gradient_by_loop(graph *g, const pullback *p, int axis) {
    value x = emit_flip(g, emit_transpose(g, p->x[0], 0, axis), 0);
    value dy = emit_flip(g, emit_transpose(g, p->dy, 0, axis), 0);
    if (graph_failed(g))
        return x;
    type row = {x->type.dtype, x->type.rank - 1, x->type.shape + 1};

    counted_loop loop = loop_begin(g, x->type.shape[0], 3);
    graph *body = loop.body;
    value later = loop_carry(&loop, emit_zeros(g, row));
    value s = emit_add(body, emit_take(body, loop_pass(&loop, dy), loop.iteration, 0), later);
    graph_output(body, emit_mul(body, emit_take(body, loop_pass(&loop, x), loop.iteration, 0), s));
    graph_output(body, s);

    value sums = emit_transpose(g, emit_flip(g, emit_result(g, loop_end(&loop), 1), 0), 0, axis);
    return emit_mul(g, emit_shift(g, p->y, axis), sums);
}

/* The scans are fast, but only the loop has the right derivatives at zeros. */
void grad_cumprod(graph *g, const pullback *p) {
    int axis = (int)p->is->attrs[0];
    value fast = cumprod_gradient_by_scans(g, p, axis);
    p->dx[0] = emit_binary(g, OP_DETACH, fast, cumprod_gradient_by_loop(g, p, axis));
}
