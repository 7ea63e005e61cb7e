/* The gradient rules of softmax and log-softmax, and of the kernel that those use. */
#include "passes/grad/spelling.h"

/* Up to here f32, whose comparisons are vectorised, holds every position. */
enum { EXACT_POSITIONS_MAX = 1 << 24 };

/* dx = dy - exp(y) sum(dy) */
static value emit_log_gradient(graph *g, value dy, value sum, value y) {
    return emit_sub(g, dy, emit_mul(g, emit_unary(g, OP_EXP, y), sum));
}

value spell_softmax_grad(graph *g, const operation *what) {
    value dy = what->operands[0];
    value y = what->operands[1];
    if (what->attrs[0])
        return emit_log_gradient(g, dy, emit_sum(g, dy, -1), y);
    return emit_mul(g, y, emit_sub(g, dy, emit_sum(g, emit_mul(g, dy, y), -1)));
}

value emit_softmax_gradient(graph *g, value dy, value y, bool of_log) {
    const operation what = {OP_SOFTMAX_GRAD, 2, 1, (value[]){dy, y}, (dim[]){of_log}, {0}, {0}};
    return emit_kernel(g, &what, spell_softmax_grad);
}

void grad_softmax(graph *g, const pullback *p) {
    p->dx[0] = emit_softmax_gradient(g, p->dy, p->y, false);
}

void grad_softmax_grad(graph *g, const pullback *p) {
    grad_of_spelling(g, p, spell_softmax_grad);
}

/* Rows that elementwise nodes compute from little, and their sums. Both are NULL if not known. */
typedef struct light_rows {
    value rows, sums;
} light_rows;

static bool is_zeros(value x) {
    double fill = 1;
    return x->is.op == OP_EXPAND && value_as_real(x->is.operands[0], &fill) && fill == 0;
}

/* Whether `dy` is the gradient of a gather of one element from each row. */
static bool has_one_in_each_row(graph *g, value dy) {
    return dy->is.op == OP_SCATTER && dy->is.attrs[0] == dy->type.rank - 1 &&
           dy->is.attrs[1] == SCATTER_ADD && is_zeros(dy->is.operands[0]) &&
           size_along(g, dy->is.operands[1], -1) == 1;
}

static bool is_level_along_rows(graph *g, value dy) {
    if (dy->is.op != OP_EXPAND)
        return false;
    value source = dy->is.operands[0];
    return source->type.rank == 0 || size_along(g, source, -1) == 1;
}

/* Of `dy`, a term of a gradient whose rows have that length. */
static light_rows as_light_rows(graph *g, value dy, dim length) {
    if (is_level_along_rows(g, dy))
        return (light_rows){dy,
                            emit_mul(g, dy->is.operands[0], emit_size(g, dy->type.dtype, length))};
    if (!has_one_in_each_row(g, dy) || size_along(g, dy, -1) != length)
        return (light_rows){NULL, NULL};
    value positions = emit_iota(g, length, 0, 1);
    value chosen = dy->is.operands[1];
    if (dim_is_number(length) && length <= EXACT_POSITIONS_MAX) {
        positions = emit_cast(g, positions, RUSH_F32);
        chosen = emit_cast(g, chosen, RUSH_F32);
    }
    value update = dy->is.operands[2];
    return (light_rows){emit_keep(g, emit_binary(g, OP_EQ, positions, chosen), update), update};
}

/* In a cross-entropy, dy holds one element in each row, plus a level if the labels are smoothed. It
 * is then never stored, and dx takes one pass over y. */
void grad_log_softmax(graph *g, const pullback *p) {
    value dy = p->dy;
    const dim length = size_along(g, dy, -1);
    light_rows light = as_light_rows(g, dy, length);
    if (dy->is.op == OP_ADD) {
        light_rows first = as_light_rows(g, dy->is.operands[0], length);
        light_rows second = as_light_rows(g, dy->is.operands[1], length);
        if (first.rows && second.rows)
            light = (light_rows){emit_add(g, first.rows, second.rows),
                                 emit_add(g, first.sums, second.sums)};
    }
    p->dx[0] = light.rows ? emit_log_gradient(g, light.rows, light.sums, p->y)
                          : emit_softmax_gradient(g, dy, p->y, true);
}
