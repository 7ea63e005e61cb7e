/* The gradient rules of layer, RMS and group norm, and of the kernel that those use. */
#include "passes/grad/spelling.h"

enum { CHANNEL_AXIS = 1 };

static value emit_mean(graph *g, value x) {
    return emit_div(g, emit_sum(g, x, -1), emit_size(g, x->type.dtype, size_along(g, x, -1)));
}

/* With n = (x - mean(x)) / deviation and dn = dy weight,
 * dx = (dn - mean(dn) - n mean(dn n)) / deviation. RMS norm leaves out mean(x) and mean(dn). */
value spell_norm_grad(graph *g, const operation *what) {
    const bool centered = what->attrs[NORM_GRAD_CENTERED];
    value dy = what->operands[0];
    value x = what->operands[1];
    value deviation = NULL;
    if (what->operand_count > NORM_GRAD_SCALES) {
        x = emit_sub(g, x, what->operands[NORM_GRAD_CENTERS]);
        deviation = emit_div(g, emit_number(g, x, 1), what->operands[NORM_GRAD_SCALES]);
    } else {
        x = centered ? emit_sub(g, x, emit_mean(g, x)) : x;
        value variance = emit_mean(g, emit_square(g, x));
        deviation = emit_unary(g, OP_SQRT, emit_offset(g, variance, what->reals[0]));
    }
    value n = emit_div(g, x, deviation);

    value dn = emit_mul(g, dy, what->operands[2]);
    value rest = emit_sub(g, dn, emit_mul(g, n, emit_mean(g, emit_mul(g, dn, n))));
    if (centered)
        rest = emit_sub(g, rest, emit_mean(g, dn));
    value dx = emit_div(g, rest, deviation);
    if (!what->attrs[NORM_GRAD_PARAMETERS])
        return dx;
    return emit_concat(g, (value[]){dx, emit_sum(g, emit_mul(g, dy, n), 0), emit_sum(g, dy, 0)}, 3,
                       0);
}

void grad_norm_grad(graph *g, const pullback *p) {
    grad_of_spelling(g, p, spell_norm_grad);
}

/* `matrix` is the shape in which dy and x are normalized along their rows. */
static value emit_norm_grad(graph *g, const pullback *p, const dim *matrix, value dy, value weight,
                            bool parameters) {
    const value operands[] = {emit_reshape(g, dy, 2, matrix), emit_reshape(g, p->x[0], 2, matrix),
                              weight};
    const dim attrs[] = {p->is->op != OP_RMS_NORM, parameters};
    const operation what = {OP_NORM_GRAD, 3, 2, operands, attrs, {p->is->reals[0]}, {0}};
    return emit_kernel(g, &what, spell_norm_grad);
}

void grad_row_norm(graph *g, const pullback *p) {
    const type *t = &p->x[0]->type;
    const dim matrix[] = {size_product(g, t->shape, t->rank - 1), t->shape[t->rank - 1]};
    const bool parameters = p->wanted[1] || (p->is->op == OP_LAYER_NORM && p->wanted[2]);
    value all = emit_norm_grad(g, p, matrix, p->dy, p->x[1], parameters);
    p->dx[0] = emit_reshape(g, emit_slice(g, all, 0, 0, matrix[0], 1), t->rank, t->shape);
    if (parameters)
        p->dx[1] = emit_slice(g, all, 0, matrix[0], 1, 1);
    if (parameters && p->is->op == OP_LAYER_NORM)
        p->dx[2] = emit_slice(g, all, 0, size_add(g, matrix[0], 1), 1, 1);
}

/* A layer norm of each group, whose weight and bias go by channel. */
void grad_group_norm(graph *g, const pullback *p) {
    const type *t = &p->x[0]->type;
    const type *vector = &p->x[1]->type;
    dim shape[RANK_MAX] = {t->shape[CHANNEL_AXIS]};
    for (int axis = 1; axis < RANK_MAX; axis++)
        shape[axis] = 1;
    const type by_channel = {t->dtype, t->rank - 1, shape};

    if (p->wanted[0]) {
        const dim groups = p->is->attrs[0];
        const dim members = size_apply(g->sizes, SIZE_DIV, t->shape[CHANNEL_AXIS], groups);
        const dim matrix[] = {size_mul(g, t->shape[0], groups),
                              size_mul(g, members, size_product(g, t->shape + 2, t->rank - 2))};
        value dn = emit_mul(g, p->dy, emit_reshape(g, p->x[1], by_channel.rank, shape));
        value ones = emit_full(g, (type){t->dtype, 1, &matrix[1]}, 1);
        p->dx[0] =
            emit_reshape(g, emit_norm_grad(g, p, matrix, dn, ones, false), t->rank, t->shape);
    }
    if (p->wanted[1]) {
        operation plain = *p->is;
        plain.operands = (value[]){p->x[0], emit_full(g, *vector, 1), emit_zeros(g, *vector)};
        value sums = emit_sum_to(g, emit_mul(g, p->dy, graph_emit(g, &plain)), by_channel);
        p->dx[1] = emit_reshape(g, sums, 1, vector->shape);
    }
    if (p->wanted[2])
        p->dx[2] = emit_reshape(g, emit_sum_to(g, p->dy, by_channel), 1, vector->shape);
}
