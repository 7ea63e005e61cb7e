/* Recognises SiLU, both GELUs and RMS norm, however their products and sums are arranged. Only in
 * f32: the 16-bit dtypes round after each operator, and f64 would show the constants' last digits.
 */
#include "passes/idioms.h"

#include "passes/views.h"

#include <math.h>

/* The depth bounds each search, so the pass stays linear. */
enum { DEPTH_MAX = 6, TERMS = 4 };

static bool scalar_of(value v, double *c) {
    return v->type.rank == 0 && value_as_real(v, c);
}

static bool is_near(double x, double wanted) {
    return fabs(x - wanted) <= 2e-7 * fabs(wanted);
}

/* If `v` is `x op c` or `c op x` for a scalar c, gives x. */
static value beside_scalar(value v, opcode op, double *c) {
    for (int i = 0; v->is.op == op && i < 2; i++)
        if (scalar_of(v->is.operands[i], c))
            return v->is.operands[1 - i];
    return NULL;
}

/* c[0] + c[1] x + c[2] x^2 + c[3] x^3 */
typedef struct cubic {
    double c[TERMS];
} cubic;

static bool multiply(const cubic *a, const cubic *b, cubic *result) {
    cubic product = {0};
    for (int i = 0; i < TERMS; i++) {
        for (int k = 0; k < TERMS; k++) {
            if (i + k < TERMS)
                product.c[i + k] += a->c[i] * b->c[k];
            else if (a->c[i] != 0 && b->c[k] != 0)
                return false;
        }
    }
    *result = product;
    return true;
}

/* Coefficients must be positive, so that no terms cancel where x is infinite. */
static bool as_cubic(value v, value x, int depth, cubic *result) {
    *result = (cubic){{0, v == x}};
    if (v == x)
        return true;
    if (scalar_of(v, &result->c[0]))
        return result->c[0] > 0;
    opcode op = v->is.op;
    cubic a;
    cubic b;
    if (depth == DEPTH_MAX || (op != OP_ADD && op != OP_MUL && op != OP_DIV && op != OP_POW) ||
        !as_cubic(v->is.operands[0], x, depth + 1, &a) ||
        !as_cubic(v->is.operands[1], x, depth + 1, &b))
        return false;
    if (op == OP_MUL)
        return multiply(&a, &b, result);
    if (op != OP_ADD && !v->is.operands[1]->constant)
        return false;
    if (op == OP_POW)
        return (b.c[0] == 2 || b.c[0] == 3) && multiply(&a, &a, result) &&
               (b.c[0] == 2 || multiply(result, &a, result));
    for (int i = 0; i < TERMS; i++)
        result->c[i] = op == OP_ADD ? a.c[i] + b.c[i] : a.c[i] / b.c[0];
    return true;
}

static bool is_cubic(value v, value x, double linear, double cubed) {
    cubic p;
    return as_cubic(v, x, 0, &p) && p.c[0] == 0 && is_near(p.c[1], linear) && p.c[2] == 0 &&
           is_near(p.c[3], cubed);
}

/* The GELU that `0.5 * x * gate` is, or OP_COUNT. */
static opcode gelu_with_gate(value x, value gate) {
    const double root_2_over_pi = 0.7978845608028654;
    double one = 0;
    value curve = beside_scalar(gate, OP_ADD, &one);
    if (!curve || one != 1)
        return OP_COUNT;
    if (curve->is.op == OP_ERF && is_cubic(curve->is.operands[0], x, sqrt(0.5), 0))
        return OP_GELU;
    if (curve->is.op == OP_TANH &&
        is_cubic(curve->is.operands[0], x, root_2_over_pi, root_2_over_pi * 0.044715))
        return OP_GELU_TANH;
    return OP_COUNT;
}

static value without_half(value v) {
    double half = 0;
    value rest = beside_scalar(v, OP_MUL, &half);
    return rest && half == 0.5 ? rest : NULL;
}

static value emit_unary(rewriter *r, opcode op, value x) {
    return op == OP_COUNT ? NULL : rewriter_emit(r, &(operation){op, 1, 0, &x, NULL, {0}, {0}});
}

/* a * b, where the half is a factor of either. */
static value recognize_gelu(rewriter *r, value a, value b) {
    value x = without_half(a);
    value gate = without_half(b);
    value found = x ? emit_unary(r, gelu_with_gate(x, b), x) : NULL;
    if (!found && gate)
        found = emit_unary(r, gelu_with_gate(a, gate), a);
    double half = 0;
    for (int i = 0; !found && i < 2 && b->is.op == OP_MUL && scalar_of(a, &half) && half == 0.5;
         i++)
        found = emit_unary(r, gelu_with_gate(b->is.operands[i], b->is.operands[1 - i]),
                           b->is.operands[i]);
    return found;
}

/* Whether `root` is sqrt(mean(x * x) + epsilon) along the last axis. */
static bool is_root_mean_square(value root, value x, double *epsilon) {
    value mean =
        root->is.op == OP_SQRT ? beside_scalar(root->is.operands[0], OP_ADD, epsilon) : NULL;
    double count = 0;
    if (!mean || mean->is.op != OP_DIV || !scalar_of(mean->is.operands[1], &count))
        return false;
    const operation *sum = &mean->is.operands[0]->is;
    int last = x->type.rank - 1;
    if (sum->op != OP_SUM || sum->attr_count != 1 || sum->attrs[0] != last ||
        (double)x->type.shape[last] != count || !(*epsilon >= 0))
        return false;
    const operation *square = &sum->operands[0]->is;
    return square->op == OP_MUL && square->operands[0] == x && square->operands[1] == x;
}

static value emit_rms_norm(rewriter *r, value x, value weight, double epsilon) {
    if (!weight)
        weight =
            make_expand(r, graph_real(r->to, RUSH_F32, 1), 1, &x->type.shape[x->type.rank - 1]);
    const value operands[] = {x, weight};
    return rewriter_emit(r, &(operation){OP_RMS_NORM, 2, 0, operands, NULL, {epsilon}, {0}});
}

static value recognize_product(rewriter *r, value a, value b) {
    double c = 0;
    if (b->is.op == OP_SIGMOID && b->is.operands[0] == a)
        return emit_unary(r, OP_SILU, a);
    if (b->is.op == OP_DIV && scalar_of(b->is.operands[0], &c) && c == 1 &&
        is_root_mean_square(b->is.operands[1], a, &c))
        return emit_rms_norm(r, a, NULL, c);
    if (a->is.op == OP_RMS_NORM && same_shape(&b->type, &a->is.operands[1]->type) &&
        value_as_real(unexpanded(a->is.operands[1]), &c) && c == 1)
        return emit_rms_norm(r, a->is.operands[0], b, a->is.reals[0]);
    return recognize_gelu(r, a, b);
}

value recognize_idiom(rewriter *r, value v) {
    const value *x = v->is.operands;
    double epsilon = 0;
    if (v->type.dtype != RUSH_F32)
        return NULL;
    if (v->is.op == OP_DIV && is_root_mean_square(x[1], x[0], &epsilon))
        return emit_rms_norm(r, x[0], NULL, epsilon);
    if (v->is.op != OP_MUL)
        return NULL;
    value found = recognize_product(r, x[0], x[1]);
    return found ? found : recognize_product(r, x[1], x[0]);
}
