/* Gradients of the reductions and scans, along an axis or within segments. */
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

/* The way that a scan runs: along an axis, or within each segment of the first. */
typedef struct course {
    int axis;
    value offsets; /* or NULL */
    bool reverse;
} course;

static course turned(course c) {
    return (course){c.axis, c.offsets, !c.reverse};
}

static value emit_flip_if(graph *g, value x, int axis, bool flips) {
    return flips ? emit_flip(g, x, axis) : x;
}

static value emit_scan(graph *g, opcode op, value x, course c) {
    const scatter_mode mode = op == OP_CUMSUM ? SCATTER_ADD : SCATTER_MUL;
    if (c.offsets)
        return emit_segment_scan(g, x, c.offsets, mode, c.reverse);
    value scanned = emit_along(g, op, emit_flip_if(g, x, c.axis, c.reverse), c.axis);
    return emit_flip_if(g, scanned, c.axis, c.reverse);
}

/* Whether a scan within segments starts again at each row of x. */
static value emit_restarts(graph *g, value x, course c) {
    const dim rows = size_along(g, x, 0);
    value bounds =
        emit_slice(g, c.offsets, 0, c.reverse, size_sub(g, size_along(g, c.offsets, 0), 1), 1);
    value bound = emit_segment_repeat(g, bounds, c.offsets, rows);
    return emit_by_row(g, emit_binary(g, OP_EQ, bound, emit_iota(g, rows, c.reverse, 1)), x);
}

/* Moves the elements one place along the course, and puts a 1 where it starts. */
static value emit_shift(graph *g, value x, course c) {
    value padded = emit_pad(g, x, c.axis, !c.reverse, c.reverse, 1);
    value moved = emit_slice(g, padded, c.axis, c.reverse, size_along(g, x, c.axis), 1);
    return c.offsets ? emit_where(g, emit_restarts(g, x, c), emit_number(g, x, 1), moved) : moved;
}

/* Each element's slope in a product. Found without dividing, it is right at zeros, and so are its
 * own derivatives. */
static value emit_product_of_others(graph *g, value x, course c) {
    value before = emit_shift(g, emit_scan(g, OP_CUMPROD, x, c), c);
    return emit_mul(g, before, emit_shift(g, emit_scan(g, OP_CUMPROD, x, turned(c)), turned(c)));
}

/* Several axes are reduced one after another. */
void grad_prod(graph *g, const pullback *p) {
    value x = p->x[0];
    value dx = p->dy;
    for (int i = 0; i < p->is->attr_count; i++) {
        int axis = (int)p->is->attrs[i];
        dx = emit_mul(g, dx, emit_product_of_others(g, x, (course){.axis = axis}));
        x = emit_along(g, OP_PROD, x, axis);
    }
    p->dx[0] = dx;
}

void grad_cumsum(graph *g, const pullback *p) {
    p->dx[0] = emit_scan(g, OP_CUMSUM, p->dy, (course){(int)p->is->attrs[0], NULL, true});
}

/* dx[i] is the sum of dy[j] y[j] / x[i] over j >= i. The first zero is left out of the products in
 * place of dividing by it, and later ones get nothing. */
static value cumprod_gradient_by_scans(graph *g, const pullback *p, course c) {
    value x = p->x[0];
    value zero = emit_is_zero(g, x);
    value zeros_so_far = emit_scan(g, OP_CUMSUM, emit_cast(g, zero, RUSH_I64), c);
    value one_so_far = emit_binary(g, OP_EQ, zeros_so_far, emit_number(g, zeros_so_far, 1));
    value first = emit_binary(g, OP_AND, zero, one_so_far);
    value without = emit_scan(g, OP_CUMPROD, emit_where(g, first, emit_number(g, x, 1), x), c);
    value at_first = emit_scan(g, OP_CUMSUM, emit_mul(g, p->dy, without), turned(c));
    value elsewhere = emit_div(g, emit_scan(g, OP_CUMSUM, emit_mul(g, p->dy, p->y), turned(c)), x);
    return emit_where(g, first, at_first, emit_drop(g, zero, elsewhere));
}

/* In the loop's body, the element of `x` that lies as far from the course's end as the loop is. */
static value emit_step_back(loop_builder *loop, value x, course c) {
    value steps = emit_transpose(loop->outside, x, 0, c.axis);
    steps = loop_pass(loop, emit_flip_if(loop->outside, steps, 0, !c.reverse));
    return emit_take(loop->body, steps, loop->iteration, 0);
}

/* dx[i] = y[i - 1] s[i], where s[i] = dy[i] + x[i + 1] s[i + 1]. */
static value cumprod_gradient_by_loop(graph *g, const pullback *p, course c) {
    value x = emit_transpose(g, p->x[0], 0, c.axis);
    if (graph_failed(g))
        return x;
    type row = {x->type.dtype, x->type.rank - 1, x->type.shape + 1};

    loop_builder loop = loop_begin(g, x->type.shape[0], 4);
    graph *body = loop.body;
    value later = loop_carry(&loop, emit_zeros(g, row));
    value s = emit_add(body, emit_step_back(&loop, p->dy, c), later);
    value factor = emit_step_back(&loop, p->x[0], c);
    value passed = s;
    if (c.offsets) {
        /* Both factors are dropped, so that no order of derivative multiplies a NaN by zero. */
        value restarts = emit_step_back(&loop, emit_restarts(g, x, c), c);
        factor = emit_drop(body, restarts, factor);
        passed = emit_drop(body, restarts, s);
    }
    graph_output(body, emit_mul(body, factor, passed));
    graph_output(body, s);

    value sums = emit_flip_if(g, emit_result(g, loop_end(&loop), 1), 0, !c.reverse);
    return emit_mul(g, emit_shift(g, p->y, c), emit_transpose(g, sums, 0, c.axis));
}

/* The scans are fast, but only the loop has the right derivatives at zeros. */
static value cumprod_gradient(graph *g, const pullback *p, course c) {
    value fast = cumprod_gradient_by_scans(g, p, c);
    return emit_binary(g, OP_DETACH, fast, cumprod_gradient_by_loop(g, p, c));
}

void grad_cumprod(graph *g, const pullback *p) {
    p->dx[0] = cumprod_gradient(g, p, (course){.axis = (int)p->is->attrs[0]});
}

void grad_segment_scan(graph *g, const pullback *p) {
    const course c = {0, p->x[1], p->is->attrs[SEGMENT_REVERSE]};
    if (p->is->attrs[SEGMENT_MODE] == SCATTER_ADD)
        p->dx[0] = emit_scan(g, OP_CUMSUM, p->dy, turned(c));
    else
        p->dx[0] = cumprod_gradient(g, p, c);
}

void grad_segment_reduce(graph *g, const pullback *p) {
    value x = p->x[0];
    value offsets = p->x[1];
    value ids = emit_segment_ids(g, offsets, size_along(g, x, 0));
    value dy = emit_take(g, p->dy, ids, 0);
    if (p->is->attrs[SEGMENT_MODE] == SCATTER_ADD) {
        p->dx[0] = dy;
    } else if (p->is->attrs[SEGMENT_MODE] == SCATTER_MUL) {
        p->dx[0] = emit_mul(g, dy, emit_product_of_others(g, x, (course){.offsets = offsets}));
    } else {
        /* Dividing row by row, since an empty segment's count of ties is 0. */
        value tied = emit_binary(g, OP_EQ, x, emit_take(g, p->y, ids, 0));
        value chosen = emit_cast(g, tied, dy->type.dtype);
        value count = emit_take(g, emit_segment_reduce(g, chosen, offsets, SCATTER_ADD), ids, 0);
        p->dx[0] = emit_mul(g, emit_div(g, dy, count), chosen);
    }
}
