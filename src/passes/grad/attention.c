/* The gradient rules of attention, and of the kernel that it uses. */
#include "passes/grad/spelling.h"

#include <math.h>

/* The gradients that the kernel gives, in order. That of the scores stands where the mask does. */
enum { PARTS_MAX = ATTENTION_MASK + 1 };

static const dim heads_inside[] = {AXIS_BATCH, AXIS_POSITIONS, AXIS_HEADS, AXIS_FEATURES};

/* [B, H, L, n] as [B, G, H / G * L, n], in which the heads of a group meet their keys at once. */
static value by_group(graph *g, value x, value keys) {
    const dim heads = size_along(g, x, AXIS_HEADS);
    const dim groups = size_along(g, keys, AXIS_HEADS);
    if (heads == groups || graph_failed(g))
        return x;
    const dim members = size_apply(g->sizes, SIZE_DIV, heads, groups);
    const dim shape[] = {size_along(g, x, AXIS_BATCH), groups,
                         size_mul(g, members, size_along(g, x, AXIS_POSITIONS)),
                         size_along(g, x, AXIS_FEATURES)};
    return emit_reshape(g, x, ATTENTION_RANK, shape);
}

/* Each head of `x` times its group's matrix. */
static value times_shared(graph *g, value x, value shared) {
    if (graph_failed(g))
        return x;
    const dim shape[] = {size_along(g, x, AXIS_BATCH), size_along(g, x, AXIS_HEADS),
                         size_along(g, x, AXIS_POSITIONS), size_along(g, shared, AXIS_FEATURES)};
    return emit_reshape(g, emit_matmul(g, by_group(g, x, shared), shared), ATTENTION_RANK, shape);
}

/* factors^T x, summed over the heads of each group. */
static value sum_over_queries(graph *g, value factors, value x, value keys) {
    return emit_matmul(g, emit_transpose(g, by_group(g, factors, keys), -2, -1),
                       by_group(g, x, keys));
}

/* The softmax of the masked scores. A row that is all hidden is kept from it, since its NaN would
 * spread to the gradients of the keys. */
static value emit_weights(graph *g, const operation *what, const value *x, int count) {
    value q = x[ATTENTION_QUERY];
    value k = x[ATTENTION_KEY];
    value scores = emit_scale(g, times_shared(g, q, emit_transpose(g, k, -2, -1)), what->reals[0]);
    value lowest = emit_number(g, q, -INFINITY);
    if (count > ATTENTION_MASK) {
        value mask = x[ATTENTION_MASK];
        if (mask->type.dtype == RUSH_BOOL)
            mask = emit_drop(g, mask, lowest);
        scores = emit_add(g, scores, mask);
    }
    if (what->attrs[ATTENTION_CAUSAL]) {
        value query = emit_unsqueeze(g, emit_iota(g, size_along(g, q, AXIS_POSITIONS), 0, 1), -1);
        value key = emit_iota(g, size_along(g, k, AXIS_POSITIONS), 0, 1);
        scores = emit_where(g, emit_binary(g, OP_LE, key, query), scores, lowest);
    }
    value hidden = emit_binary(g, OP_EQ, emit_along(g, OP_AMAX, scores, -1), lowest);
    return emit_drop(g, hidden, emit_unary(g, OP_SOFTMAX, emit_drop(g, hidden, scores)));
}

static void spell_parts(graph *g, const operation *what, value parts[PARTS_MAX]) {
    value dy = what->operands[0];
    const value *x = what->operands + 1;
    const int count = what->operand_count - 1;
    value k = x[ATTENTION_KEY];
    value weights = emit_weights(g, what, x, count);
    value used = weights;
    value dweights = times_shared(g, dy, emit_transpose(g, x[ATTENTION_VALUE], -2, -1));
    if (count > ATTENTION_KEPT) {
        value factors = emit_cast(g, x[ATTENTION_KEPT], dy->type.dtype);
        used = emit_mul(g, weights, factors);
        dweights = emit_mul(g, dweights, factors);
    }
    parts[ATTENTION_MASK] = emit_softmax_gradient(g, dweights, weights, false);
    value dproducts = emit_scale(g, parts[ATTENTION_MASK], what->reals[0]);
    parts[ATTENTION_QUERY] = times_shared(g, dproducts, k);
    parts[ATTENTION_KEY] = sum_over_queries(g, dproducts, x[ATTENTION_QUERY], k);
    parts[ATTENTION_VALUE] = sum_over_queries(g, used, dy, k);
}

static int part_count(const operation *what) {
    return what->attrs[ATTENTION_GRAD_SCORES] ? PARTS_MAX : PARTS_MAX - 1;
}

value spell_attention_grad(graph *g, const operation *what) {
    value parts[PARTS_MAX];
    spell_parts(g, what, parts);
    for (int i = 0; i < part_count(what); i++) {
        value part = i == ATTENTION_MASK ? parts[i] : emit_permute(g, parts[i], heads_inside);
        const dim count = size_product(g, part->type.shape, part->type.rank);
        parts[i] = emit_reshape(g, part, 1, &count);
    }
    return emit_concat(g, parts, part_count(what), 0);
}

void grad_attention_grad(graph *g, const pullback *p) {
    grad_of_spelling(g, p, spell_attention_grad);
}

static void cut_parts(graph *g, const operation *what, value parts[PARTS_MAX]) {
    const value *x = what->operands + 1;
    value all = graph_emit(g, what);
    dim start = 0;
    for (int i = 0; i < part_count(what); i++) {
        dim shape[ATTENTION_RANK];
        for (int axis = 0; axis < ATTENTION_RANK; axis++)
            shape[axis] = i == ATTENTION_MASK ? size_along(g, x[ATTENTION_QUERY], axis)
                                              : size_along(g, x[i], (int)heads_inside[axis]);
        if (i == ATTENTION_MASK)
            shape[AXIS_FEATURES] = size_along(g, x[ATTENTION_KEY], AXIS_POSITIONS);
        const dim count = size_product(g, shape, ATTENTION_RANK);
        value part = emit_reshape(g, emit_slice(g, all, 0, start, count, 1), ATTENTION_RANK, shape);
        parts[i] = i == ATTENTION_MASK ? part : emit_permute(g, part, heads_inside);
        start = size_add(g, start, count);
    }
}

void grad_attention(graph *g, const pullback *p) {
    const int count = p->is->operand_count;
    value operands[ATTENTION_KEPT + 2] = {p->dy};
    for (int i = 0; i < count; i++) {
        value x = p->x[i];
        operands[i + 1] = i >= ATTENTION_MASK && x->is.op == OP_EXPAND ? x->is.operands[0] : x;
    }
    const dim attrs[] = {p->is->attrs[ATTENTION_CAUSAL],
                         count > ATTENTION_MASK && p->wanted[ATTENTION_MASK]};
    const operation what = {OP_ATTENTION_GRAD, count + 1, 2, operands, attrs,
                            {p->is->reals[0]}, {0}};
    value parts[PARTS_MAX] = {NULL};
    if (p->dy->type.dtype == RUSH_F32)
        cut_parts(g, &what, parts);
    else
        spell_parts(g, &what, parts);
    for (int i = 0; i < part_count(&what); i++)
        p->dx[i] = parts[i];
}
