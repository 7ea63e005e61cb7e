/* Has a matmul narrow its own live weights, a piece at a time in cache, where nothing else reads
 * their narrow form. The matmul's arithmetic then hides the wait for memory. */
#include "passes/passes.h"

#include <float.h>

enum { TOP_QUANTUM = 127 };

/* The other operand of `v`, if it is `op` and has that one. Takes NULL, as the next three do. */
static value beside(value v, opcode op, value known) {
    for (int i = 0; v && v->is.op == op && i < 2; i++)
        if (v->is.operands[i] == known)
            return v->is.operands[1 - i];
    return NULL;
}

/* x, if `v` is `x op c`, or `c op x` where that is the same. */
static value beside_number(value v, opcode op, double c) {
    double found = 0;
    for (int i = op_has(op, OP_COMMUTES) ? 0 : 1; v && v->is.op == op && i < 2; i++)
        if (value_as_real(v->is.operands[i], &found) && found == c)
            return v->is.operands[1 - i];
    return NULL;
}

static value operand_of(value v, opcode op) {
    return v && v->is.op == op ? v->is.operands[0] : NULL;
}

static bool reduces(value v, opcode op, value w, int axis) {
    return operand_of(v, op) == w && v->is.attr_count == 1 && v->is.attrs[0] == axis;
}

/* Whether `scales` are what emit_narrow_weight makes of `w`. */
static bool are_scales_of(value scales, value w, int axis) {
    value reach = beside_number(beside_number(scales, OP_MAX, FLT_MIN), OP_DIV, TOP_QUANTUM);
    for (int i = 0; reach && reach->is.op == OP_MAX && i < 2; i++)
        if (reduces(reach->is.operands[i], OP_AMAX, w, axis) &&
            reduces(operand_of(reach->is.operands[1 - i], OP_NEG), OP_AMIN, w, axis))
            return true;
    return false;
}

/* A matmul's right operand, as a cast of a matrix that may then be transposed. */
typedef struct narrowed {
    value transpose; /* or NULL */
    value source;    /* of the cast; NULL if it is no such thing, or has other readers */
} narrowed;

static narrowed find_narrowed(const rewriter *r, value product) {
    if (product->is.op != OP_MATMUL)
        return (narrowed){0};
    value b = product->is.operands[1];
    if (!is_narrow_pair(product->is.operands[0]->type.dtype, b->type.dtype) || b->type.rank != 2)
        return (narrowed){0};
    value transpose = b->is.op == OP_PERMUTE && b->is.attrs[0] == 1 ? b : NULL;
    value cast = transpose ? b->is.operands[0] : b;
    value source = operand_of(cast, OP_CAST);
    const bool is_private = r->uses[b->id] == 1 && r->uses[cast->id] == 1;
    return (narrowed){transpose,
                      source && source->type.dtype == RUSH_F32 && is_private ? source : NULL};
}

static value emit_narrowing_product(rewriter *r, value product, value transpose, value w) {
    value operands[] = {r->map[product->is.operands[0]->id], r->map[w->id]};
    if (transpose)
        operands[1] = graph_copy_node(r->to, transpose, &operands[1], NULL);
    const dim narrow = product->is.operands[1]->type.dtype;
    graph_set_origin(r->to, product->origin);
    return graph_emit(r->to, &(operation){OP_MATMUL, 2, 1, operands, &narrow, {0}, {0}});
}

static value absorb_cast(rewriter *r, value n) {
    const narrowed b = find_narrowed(r, n);
    if (!b.source || n->is.operands[1]->type.dtype == RUSH_I8)
        return NULL;
    return emit_narrowing_product(r, n, b.transpose, b.source);
}

/* `n` would be the product times its columns' scales. */
static value absorb_quantising(rewriter *r, value n, value product) {
    const narrowed b = find_narrowed(r, product);
    value quotient = operand_of(b.source, OP_ROUND);
    value w = operand_of(quotient, OP_DIV);
    if (!w || product->is.operands[1]->type.dtype != RUSH_I8 || r->uses[product->id] != 1)
        return NULL;
    value scales = quotient->is.operands[1];
    value factors = beside(n, OP_MUL, product);
    if (b.transpose)
        factors = factors->is.op == OP_PERMUTE && factors->is.attrs[0] == 1
                      ? factors->is.operands[0]
                      : NULL;
    if (factors != scales || !are_scales_of(scales, w, b.transpose ? 1 : 0))
        return NULL;
    return emit_narrowing_product(r, product, b.transpose, w);
}

void narrow_in_products(rewriter *r) {
    for (value n; (n = rewriter_next(r));) {
        value made = n->order ? NULL : absorb_cast(r, n);
        for (int i = 0; !made && !n->order && n->is.op == OP_MUL && i < 2; i++)
            made = absorb_quantising(r, n, n->is.operands[i]);
        r->map[n->id] = made ? made : rewriter_copy(r, n);
    }
}

bool graph_has_narrow_products(const graph *g) {
    for (int id = 0; id < g->node_count; id++) {
        const operation *is = &g->nodes[id]->is;
        if (is->op == OP_MATMUL &&
            is_narrow_pair(is->operands[0]->type.dtype, is->operands[1]->type.dtype))
            return true;
        for (int i = 0; i < REGIONS_MAX && is->regions[i]; i++)
            if (graph_has_narrow_products(is->regions[i]))
                return true;
    }
    return false;
}
