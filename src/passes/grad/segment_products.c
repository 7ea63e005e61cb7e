/* The gradient rules of matmul and attention within segments, and attention's spelling. */
#include "passes/grad/spelling.h"

#include <math.h>

/* For y = a b, da = dy b^T and db = a^T dy. An operand that is read transposed gets the transpose
 * of that: b dy^T, or dy^T a. */
void grad_segment_matmul(graph *g, const pullback *p) {
    const block_matrix a = {p->x[0], p->is->attrs[PRODUCT_TRANSPOSE_A]};
    const block_matrix b = {p->x[1], p->is->attrs[PRODUCT_TRANSPOSE_B]};
    const block_matrix dy = {p->dy, false};
    const block_matrix dy_turned = {p->dy, true};
    value m = p->x[2];
    value k = p->x[3];
    value n = p->x[4];
    const dim a_rows = size_along(g, a.blocks, 0);
    const dim b_rows = size_along(g, b.blocks, 0);
    if (p->wanted[0] && a.transposed)
        p->dx[0] = emit_segment_matmul(g, b, dy_turned, (value[]){k, n, m}, a_rows);
    else if (p->wanted[0])
        p->dx[0] = emit_segment_matmul(g, dy, (block_matrix){b.blocks, !b.transposed},
                                       (value[]){m, n, k}, a_rows);
    if (p->wanted[1] && b.transposed)
        p->dx[1] = emit_segment_matmul(g, dy_turned, a, (value[]){n, m, k}, b_rows);
    else if (p->wanted[1])
        p->dx[1] = emit_segment_matmul(g, (block_matrix){a.blocks, !a.transposed}, dy,
                                       (value[]){k, m, n}, b_rows);
}

static value emit_lengths(graph *g, value offsets) {
    const dim count = size_sub(g, size_along(g, offsets, 0), 1);
    return emit_sub(g, emit_slice(g, offsets, 0, 1, count, 1),
                    emit_slice(g, offsets, 0, 0, count, 1));
}

static value emit_positions(graph *g, value offsets, dim rows) {
    return emit_sub(g, emit_iota(g, rows, 0, 1), emit_segment_repeat(g, offsets, offsets, rows));
}

/* The softmax within segments, with zeros for a segment that is all hidden. */
static value emit_weights(graph *g, value scores, value offsets) {
    value ids = emit_segment_ids(g, offsets, size_along(g, scores, 0));
    value largest = emit_unary(g, OP_DETACH, emit_segment_reduce(g, scores, offsets, SCATTER_MAX));
    value hidden = emit_binary(g, OP_EQ, largest, emit_number(g, scores, -INFINITY));
    value base = emit_take(g, emit_drop(g, hidden, largest), ids, 0);
    value weights = emit_unary(g, OP_EXP, emit_sub(g, scores, base));
    value sums = emit_segment_reduce(g, weights, offsets, SCATTER_ADD);
    sums = emit_where(g, hidden, emit_number(g, sums, 1), sums);
    return emit_div(g, weights, emit_take(g, sums, ids, 0));
}

/* Attention's result, and its masked scores as [pairs, H]. The heads of a group are the rows of a
 * block, so they meet their keys at once. */
static value spell_with_scores(graph *g, const operation *what, const value *x, int count,
                               value *masked) {
    value q = x[ATTENTION_QUERY];
    const dim rows = size_along(g, q, 0);
    const dim heads = size_along(g, q, 1);
    const dim groups = size_along(g, x[ATTENTION_KEY], 1);
    const dim members = heads == groups ? 1 : size_apply(g->sizes, SIZE_DIV, heads, groups);
    const dim pairs = what->attrs[SEGMENT_PAIRS];
    value queries = emit_lengths(g, x[SEGMENT_QUERY_OFFSETS]);
    value keys = emit_lengths(g, x[SEGMENT_KEY_OFFSETS]);
    value ones = emit_full(g, keys->type, 1);

    const block_matrix grouped = {
        emit_reshape(g, q, 4, (dim[]){rows, groups, members, size_along(g, q, 2)}), false};
    value scores = emit_segment_matmul(g, grouped,
                                       (block_matrix){emit_unsqueeze(g, x[ATTENTION_KEY], 2), true},
                                       (value[]){queries, ones, keys}, pairs);
    scores = emit_scale(g, emit_reshape(g, scores, 2, (dim[]){pairs, heads}), what->reals[0]);
    value lowest = emit_number(g, q, -INFINITY);
    if (count > SEGMENT_MASK) {
        value mask = x[SEGMENT_MASK];
        scores =
            emit_add(g, scores, mask->type.dtype == RUSH_BOOL ? emit_drop(g, mask, lowest) : mask);
    }
    *masked = scores;

    /* Each query's scores are a segment of the pairs. */
    value lengths = emit_segment_repeat(g, keys, x[SEGMENT_QUERY_OFFSETS], rows);
    value offsets = emit_pad(g, emit_along(g, OP_CUMSUM, lengths, 0), 0, 1, 0, 0);
    if (what->attrs[ATTENTION_CAUSAL]) {
        value query = emit_positions(g, x[SEGMENT_QUERY_OFFSETS], rows);
        value seen = emit_binary(g, OP_LE, emit_positions(g, offsets, pairs),
                                 emit_segment_repeat(g, query, offsets, pairs));
        scores = emit_where(g, emit_by_row(g, seen, scores), scores, lowest);
    }
    value weights = emit_weights(g, scores, offsets);
    if (count > SEGMENT_KEPT)
        weights = emit_mul(g, weights, emit_cast(g, x[SEGMENT_KEPT], q->type.dtype));

    const block_matrix shares = {emit_reshape(g, weights, 4, (dim[]){pairs, groups, members, 1}),
                                 false};
    value y = emit_segment_matmul(g, shares,
                                  (block_matrix){emit_unsqueeze(g, x[ATTENTION_VALUE], 2), false},
                                  (value[]){queries, keys, ones}, rows);
    return emit_reshape(g, y, 3, (dim[]){rows, heads, size_along(g, x[ATTENTION_VALUE], 2)});
}

value spell_segment_attention(graph *g, const operation *what) {
    value scores = NULL;
    return spell_with_scores(g, what, what->operands, what->operand_count, &scores);
}

/* The gradients that the kernel gives: those of q, k and v, and then that of the scores. */
enum { PART_SCORES = ATTENTION_VALUE + 1, PARTS_MAX };

static int part_count(const operation *what) {
    return what->attrs[SEGMENT_GRAD_SCORES] ? PARTS_MAX : PART_SCORES;
}

/* Only for operands that are a graph's inputs, so that none depends on another. */
static value spell_segment_attention_grad(graph *g, const operation *what) {
    const value *x = what->operands + 1;
    value inputs[PARTS_MAX] = {x[ATTENTION_QUERY], x[ATTENTION_KEY], x[ATTENTION_VALUE]};
    value y = spell_with_scores(g, what, x, what->operand_count - 1, &inputs[PART_SCORES]);
    value parts[PARTS_MAX] = {NULL};
    if (!graph_failed(g))
        emit_gradients(g, &y, what->operands, 1, inputs, part_count(what), parts);
    if (graph_failed(g))
        return y;
    for (int i = 0; i < part_count(what); i++) {
        value part = parts[i] ? parts[i] : emit_zeros(g, inputs[i]->type);
        if (i == PART_SCORES)
            part = emit_transpose(g, part, 0, 1);
        const dim count = size_product(g, part->type.shape, part->type.rank);
        parts[i] = emit_reshape(g, part, 1, &count);
    }
    return emit_concat(g, parts, part_count(what), 0);
}

void grad_segment_attention_grad(graph *g, const pullback *p) {
    grad_of_spelling(g, p, spell_segment_attention_grad);
}

void grad_segment_attention(graph *g, const pullback *p) {
    const int count = p->is->operand_count;
    value operands[SEGMENT_KEPT + 2] = {p->dy};
    for (int i = 0; i < count; i++)
        operands[i + 1] = p->x[i];
    const dim attrs[] = {p->is->attrs[ATTENTION_CAUSAL], p->is->attrs[SEGMENT_PAIRS],
                         count > SEGMENT_MASK && p->wanted[SEGMENT_MASK]};
    const operation what = {OP_SEGMENT_ATTENTION_GRAD, count + 1, 3, operands, attrs,
                            {p->is->reals[0]},         {0}};
    value all = graph_emit(g, &what);

    const dim scores[] = {size_along(g, p->dy, 1), attrs[SEGMENT_PAIRS]};
    dim start = 0;
    for (int i = 0; i < part_count(&what); i++) {
        const type t = i == PART_SCORES ? (type){RUSH_F32, 2, scores} : p->x[i]->type;
        const dim length = size_product(g, t.shape, t.rank);
        value part = emit_reshape(g, emit_slice(g, all, 0, start, length, 1), t.rank, t.shape);
        if (i == PART_SCORES)
            p->dx[SEGMENT_MASK] = emit_transpose(g, part, 0, 1);
        else
            p->dx[i] = part;
        start = size_add(g, start, length);
    }
}
