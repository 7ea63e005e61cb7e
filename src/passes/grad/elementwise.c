/* Gradients of the elementwise operators, with eager's choices at ties, zero, infinity and NaN. */
#include "passes/grad/rule.h"

#include <math.h>

void grad_identity(graph *g, const pullback *p) {
    (void)g;
    p->dx[0] = p->dy;
}

void grad_detach(graph *g, const pullback *p) {
    (void)g;
    p->dx[1] = p->dy;
}

/* A step function is flat, but its operands still count as used. */
void grad_step(graph *g, const pullback *p) {
    for (int i = 0; i < p->is->operand_count; i++)
        p->dx[i] = emit_zeros(g, p->x[i]->type);
}

void grad_neg(graph *g, const pullback *p) {
    p->dx[0] = emit_neg(g, p->dy);
}

/* A gradient whose own gradient with respect to x is zeros, as in eager, rather than none. */
static value flat_in(graph *g, value gradient, value x) {
    value model = emit_where(g, graph_integer(g, RUSH_BOOL, 1), gradient, x);
    return emit_binary(g, OP_DETACH, gradient, model);
}

void grad_relu(graph *g, const pullback *p) {
    value is_off = emit_binary(g, OP_LE, p->y, emit_number(g, p->y, 0));
    p->dx[0] = flat_in(g, emit_drop(g, is_off, p->dy), p->y);
}

/* The sign of 0 and of NaN is 0. */
void grad_abs(graph *g, const pullback *p) {
    value x = p->x[0];
    value zero = emit_number(g, x, 0);
    value positive = emit_cast(g, emit_binary(g, OP_LT, zero, x), x->type.dtype);
    value negative = emit_cast(g, emit_binary(g, OP_LT, x, zero), x->type.dtype);
    p->dx[0] = flat_in(g, emit_mul(g, p->dy, emit_sub(g, positive, negative)), x);
}

void grad_sqrt(graph *g, const pullback *p) {
    p->dx[0] = emit_div(g, p->dy, emit_scale(g, p->y, 2));
}

void grad_exp(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, p->y);
}

void grad_expm1(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, emit_offset(g, p->y, 1));
}

void grad_log(graph *g, const pullback *p) {
    p->dx[0] = emit_div(g, p->dy, p->x[0]);
}

void grad_log1p(graph *g, const pullback *p) {
    p->dx[0] = emit_div(g, p->dy, emit_offset(g, p->x[0], 1));
}

void grad_sin(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, emit_unary(g, OP_COS, p->x[0]));
}

void grad_cos(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, emit_neg(g, emit_unary(g, OP_SIN, p->x[0])));
}

void grad_tanh(graph *g, const pullback *p) {
    p->dx[0] = emit_binary(g, OP_TANH_GRAD, p->dy, p->y);
}

void grad_tanh_grad(graph *g, const pullback *p) {
    if (p->wanted[0])
        p->dx[0] = emit_binary(g, OP_TANH_GRAD, p->dy, p->x[1]);
    if (p->wanted[1])
        p->dx[1] = emit_scale(g, emit_mul(g, emit_mul(g, p->dy, p->x[0]), p->x[1]), -2);
}

/* height * exp(-rate * x^2) */
static value emit_bell(graph *g, value x, double height, double rate) {
    return emit_scale(g, emit_unary(g, OP_EXP, emit_scale(g, emit_square(g, x), -rate)), height);
}

void grad_erf(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, emit_bell(g, p->x[0], M_2_SQRTPI, 1));
}

void grad_sigmoid(graph *g, const pullback *p) {
    p->dx[0] = emit_mul(g, p->dy, emit_mul(g, emit_complement(g, p->y), p->y));
}

void grad_activation(graph *g, const pullback *p) {
    static const opcode slopes[OP_COUNT] = {
        [OP_SILU] = OP_SILU_SLOPE, [OP_GELU] = OP_GELU_SLOPE, [OP_GELU_TANH] = OP_GELU_TANH_SLOPE};
    p->dx[0] = emit_mul(g, p->dy, emit_unary(g, slopes[p->is->op], p->x[0]));
}

/* (x cdf(x))'' = (2 - x^2) pdf(x). */
void grad_gelu_slope(graph *g, const pullback *p) {
    value x = p->x[0];
    value pdf = emit_bell(g, x, 0.5 * M_2_SQRTPI * M_SQRT1_2, 0.5);
    p->dx[0] =
        emit_mul(g, p->dy, emit_mul(g, pdf, emit_sub(g, emit_number(g, x, 2), emit_square(g, x))));
}

/* With s = sigmoid(u), (x s)'' = s (1 - s) (base + x u'^2 (1 - 2 s)), where base = 2 u' + x u''. */
static value emit_gated_curvature(graph *g, value u, value base, value stretched_x) {
    value s = emit_unary(g, OP_SIGMOID, u);
    value rest = emit_complement(g, s);
    value bend = emit_add(g, base, emit_mul(g, stretched_x, emit_sub(g, rest, s)));
    return emit_mul(g, emit_mul(g, s, rest), bend);
}

void grad_silu_slope(graph *g, const pullback *p) {
    value x = p->x[0];
    p->dx[0] = emit_mul(g, p->dy, emit_gated_curvature(g, x, emit_number(g, x, 2), x));
}

/* u = a x + b x^3 */
void grad_gelu_tanh_slope(graph *g, const pullback *p) {
    const double a = M_SQRT2 * M_2_SQRTPI;
    const double b = 0.044715 * a;
    value x = p->x[0];
    value square = emit_square(g, x);
    value u = emit_mul(g, x, emit_offset(g, emit_scale(g, square, b), a));
    value du = emit_offset(g, emit_scale(g, square, 3 * b), a);
    value base = emit_offset(g, emit_scale(g, square, 12 * b), 2 * a);
    value curvature = emit_gated_curvature(g, u, base, emit_mul(g, x, emit_square(g, du)));
    p->dx[0] = emit_mul(g, p->dy, curvature);
}

void grad_add(graph *g, const pullback *p) {
    (void)g;
    p->dx[0] = p->dx[1] = p->dy;
}

void grad_sub(graph *g, const pullback *p) {
    p->dx[0] = p->dy;
    if (p->wanted[1])
        p->dx[1] = emit_neg(g, emit_sum_to(g, p->dy, p->x[1]->type));
}

void grad_mul(graph *g, const pullback *p) {
    for (int i = 0; i < 2; i++)
        if (p->wanted[i])
            p->dx[i] = emit_mul(g, p->dy, p->x[1 - i]);
}

/* Dividing twice cannot overflow where b^2 would. */
void grad_div(graph *g, const pullback *p) {
    value a = p->x[0];
    value b = p->x[1];
    if (p->wanted[0])
        p->dx[0] = emit_div(g, p->dy, b);
    if (p->wanted[1])
        p->dx[1] = emit_mul(g, emit_neg(g, p->dy), emit_div(g, emit_div(g, a, b), b));
}

/* y = a - b q, where the quotient q is a step function. */
void grad_rem(graph *g, const pullback *p) {
    p->dx[0] = p->dy;
    if (p->wanted[1]) {
        value quotient = emit_unary(g, OP_TRUNC, emit_div(g, p->x[0], p->x[1]));
        p->dx[1] = emit_mul(g, emit_neg(g, p->dy), quotient);
    }
}

void grad_mod(graph *g, const pullback *p) {
    p->dx[0] = p->dy;
    if (p->wanted[1])
        p->dx[1] = emit_mul(g, emit_neg(g, p->dy), emit_binary(g, OP_FLOOR_DIV, p->x[0], p->x[1]));
}

/* dy e b^(e - 1), except that b^0 is flat even at 0. */
static value base_gradient(graph *g, const pullback *p) {
    value base = p->x[0];
    value exponent = p->x[1];
    double fixed = 0;
    if (!p->wanted[1] && value_as_real(p->is->operands[1], &fixed)) {
        if (fixed == 0)
            return emit_zeros(g, base->type);
        value lower = fixed == 1.5 ? emit_unary(g, OP_SQRT, base)
                                   : emit_binary(g, OP_POW, base, emit_number(g, base, fixed - 1));
        return emit_mul(g, p->dy, emit_scale(g, lower, fixed));
    }
    value lower = emit_binary(g, OP_POW, base, emit_offset(g, exponent, -1));
    value dx = emit_mul(g, p->dy, emit_mul(g, exponent, lower));
    return emit_drop(g, emit_is_zero(g, exponent), dx);
}

/* dy y log(b), except that 0^e is flat for e >= 0. */
static value exponent_gradient(graph *g, const pullback *p) {
    value base = p->x[0];
    value not_negative = emit_binary(g, OP_LE, emit_number(g, base, 0), p->x[1]);
    value flat = emit_binary(g, OP_AND, emit_is_zero(g, base), not_negative);
    value slope = emit_mul(g, p->y, emit_unary(g, OP_LOG, base));
    return emit_mul(g, p->dy, emit_drop(g, flat, slope));
}

void grad_pow(graph *g, const pullback *p) {
    if (p->wanted[0])
        p->dx[0] = base_gradient(g, p);
    if (p->wanted[1])
        p->dx[1] = exponent_gradient(g, p);
}

/* (da, db) = dy (b, -a) / (a^2 + b^2), and zero at the origin. */
void grad_atan2(graph *g, const pullback *p) {
    value a = p->x[0];
    value b = p->x[1];
    value norm = emit_add(g, emit_square(g, a), emit_square(g, b));
    value inverse = emit_drop(g, emit_is_zero(g, norm), emit_div(g, emit_number(g, a, 1), norm));
    if (p->wanted[0])
        p->dx[0] = emit_mul(g, emit_mul(g, p->dy, b), inverse);
    if (p->wanted[1])
        p->dx[1] = emit_mul(g, emit_mul(g, p->dy, emit_neg(g, a)), inverse);
}

/* The order is a count, and gets no gradient. */
void grad_log_gamma(graph *g, const pullback *p) {
    value next = emit_binary(g, OP_LOG_GAMMA, p->x[0], emit_offset(g, p->x[1], 1));
    p->dx[0] = emit_mul(g, p->dy, next);
}

/* dx = dy y / x, and zero at zero. */
void grad_copysign(graph *g, const pullback *p) {
    value x = p->x[0];
    p->dx[0] = emit_mul(g, p->dy, emit_drop(g, emit_is_zero(g, x), emit_div(g, p->y, x)));
    p->dx[1] = emit_zeros(g, p->x[1]->type);
}

/* A tie is shared equally, and beside NaN neither operand loses. */
static void share_between_extremes(graph *g, const pullback *p, bool largest) {
    value tied = emit_binary(g, OP_EQ, p->x[0], p->x[1]);
    value share = emit_where(g, tied, emit_scale(g, p->dy, 0.5), p->dy);
    for (int i = 0; i < 2; i++) {
        int smaller = largest ? i : 1 - i;
        if (p->wanted[i])
            p->dx[i] = emit_drop(g, emit_binary(g, OP_LT, p->x[smaller], p->x[1 - smaller]), share);
    }
}

void grad_min(graph *g, const pullback *p) {
    share_between_extremes(g, p, false);
}

void grad_max(graph *g, const pullback *p) {
    share_between_extremes(g, p, true);
}

void grad_where(graph *g, const pullback *p) {
    if (p->wanted[1])
        p->dx[1] = emit_keep(g, p->x[0], p->dy);
    if (p->wanted[2])
        p->dx[2] = emit_drop(g, p->x[0], p->dy);
}
