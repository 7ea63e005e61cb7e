/* The batching rules for attention and its gradient. The batch axis and the heads are *outer* axes:
 * those that are ragged join the examples, and those that are static make the kernel's heads. */
#include "passes/batch/layers.h"
#include "passes/batch/rules.h"
#include "passes/masks.h"

enum { OUTER_AXES = 1U << AXIS_BATCH | 1U << AXIS_HEADS };

static dim outer_size(batcher *b, type t, uint32_t axes) {
    return axes_size(b->to, t, axes_of(axes & OUTER_AXES));
}

/* A mask, spread over the scores: all of them or, if it has none of its own, one static head's. */
static batched spread_mask(batcher *b, const batched *in, batched mask, dim *shape) {
    const type q = in[ATTENTION_QUERY].type;
    const int missing = ATTENTION_RANK - mask.type.rank;
    bool has_heads = false;
    for (int axis = missing; axis <= AXIS_HEADS; axis++)
        has_heads =
            has_heads || (!batch_is_ragged(b, q.shape[axis]) &&
                          size_simplify(b->to->sizes, mask.type.shape[axis - missing]) != 1);
    for (int axis = 0; axis <= AXIS_HEADS; axis++)
        shape[axis] = has_heads || batch_is_ragged(b, q.shape[axis]) ? q.shape[axis] : 1;
    shape[AXIS_POSITIONS] = q.shape[AXIS_POSITIONS];
    shape[AXIS_FEATURES] = in[ATTENTION_KEY].type.shape[AXIS_POSITIONS];
    const type t = {mask.type.dtype, ATTENTION_RANK, shape};
    return batch_of(t, expand_to_packed(b, batch_broadcast(b, mask, t), t));
}

/* [rows, heads, the inner sizes that are not listed...] */
static value lay_heads(batcher *b, batched x, axis_list list) {
    graph *g = b->to;
    value data = lay(b, x, list);
    const uint32_t rest = all_axes(x.type) & ~axes_set(list);
    dim shape[ATTENTION_RANK] = {size_along(g, data, 0), outer_size(b, x.type, rest)};
    int rank = 2;
    for (int axis = AXIS_POSITIONS; axis < ATTENTION_RANK; axis++)
        if (has_axis(rest, axis))
            shape[rank++] = x.type.shape[axis];
    return emit_reshape(g, data, rank, shape);
}

static batched unlay_heads(batcher *b, type t, value data, axis_list list) {
    const axis_list rest = axes_of(all_axes(t) & ~axes_set(list));
    return unlay(b, t, reshape_rows(b, data, size_along(b->to, data, 0), t, rest), list);
}

/* With static positions, the examples join the batch axis. */
static batched attend_in_batch(batcher *b, value n, const batched *in, operation what) {
    const axis_list list = axes_of(batch_ragged_axes(b, n->type));
    value operands[ATTENTION_KEPT + 1];
    for (int i = 0; i < what.operand_count; i++) {
        dim shape[ATTENTION_RANK];
        operands[i] =
            lay_heads(b, i < ATTENTION_MASK ? in[i] : spread_mask(b, in, in[i], shape), list);
    }
    what.operands = operands;
    return unlay_heads(b, n->type, graph_emit(b->to, &what), list);
}

/* The queries of all examples meet shared keys as one long sequence. */
static batched attend_to_shared(batcher *b, value n, const batched *in, operation what) {
    graph *g = b->to;
    const axis_list positions = axes_of(1U << AXIS_POSITIONS);
    value q = emit_permute(g, lay(b, in[ATTENTION_QUERY], positions), (dim[]){1, 2, 0, 3});
    what.operands = (value[]){q, in[ATTENTION_KEY].data, in[ATTENTION_VALUE].data};
    value y = emit_permute(g, graph_emit(g, &what), (dim[]){2, 0, 1, 3});
    return unlay(b, n->type, y, positions);
}

static batched attend_in_segments(batcher *b, value n, const batched *in, operation what) {
    graph *g = b->to;
    const uint32_t outer = batch_ragged_axes(b, n->type) & OUTER_AXES;
    const axis_list list = axes_of(outer | 1U << AXIS_POSITIONS);
    const dim segments = outer_size(b, n->type, outer);
    const dim queries = n->type.shape[AXIS_POSITIONS];
    const dim keys = in[ATTENTION_KEY].type.shape[AXIS_POSITIONS];
    const dim pairs = batch_total(b, size_mul(g, segments, size_mul(g, queries, keys)));

    value operands[SEGMENT_KEPT + 1];
    for (int i = ATTENTION_QUERY; i <= ATTENTION_VALUE; i++)
        operands[i] = emit_widen(g, lay_heads(b, in[i], list));
    operands[SEGMENT_QUERY_OFFSETS] = batch_segments(b, segments, queries);
    operands[SEGMENT_KEY_OFFSETS] = size_equal(g->sizes, queries, keys)
                                        ? operands[SEGMENT_QUERY_OFFSETS]
                                        : batch_segments(b, segments, keys);
    int count = SEGMENT_MASK;
    for (int i = ATTENTION_MASK; i < what.operand_count; i++) {
        dim shape[ATTENTION_RANK];
        const batched mask = spread_mask(b, in, in[i], shape);
        operands[count++] = emit_widen(g, lay_heads(b, mask, axes_then(list, 1U << AXIS_FEATURES)));
    }
    const dim attrs[] = {n->is.attrs[ATTENTION_CAUSAL], pairs};
    what = (operation){OP_SEGMENT_ATTENTION, count, 2, operands, attrs, {what.reals[0]}, {0}};
    value y = emit_kernel(g, &what, spell_segment_attention);
    return unlay_heads(b, n->type, emit_cast(g, y, n->type.dtype), list);
}

bool batch_attention(batcher *b, value n, const batched *in, batched *out) {
    const type q = in[ATTENTION_QUERY].type;
    const type v = in[ATTENTION_VALUE].type;
    const uint32_t ragged = batch_ragged_axes(b, q) | batch_ragged_axes(b, v);
    if (has_axis(ragged, AXIS_FEATURES))
        return batch_decline(b, "its count of features differs between examples");
    if (has_axis(ragged, AXIS_HEADS) &&
        !size_equal(b->to->sizes, q.shape[AXIS_HEADS], v.shape[AXIS_HEADS]))
        return batch_decline(b, "its groups of heads differ between examples");

    operation what = n->is;
    if (what.operand_count == ATTENTION_MASK + 1 &&
        mask_is_idle(b->to->sizes, what.operands[ATTENTION_MASK]))
        what.operand_count--;
    if (!in[ATTENTION_KEY].is_batched && !in[ATTENTION_VALUE].is_batched &&
        what.operand_count == ATTENTION_MASK && !what.attrs[ATTENTION_CAUSAL])
        *out = attend_to_shared(b, n, in, what);
    else if (has_axis(ragged, AXIS_POSITIONS))
        *out = attend_in_segments(b, n, in, what);
    else
        *out = attend_in_batch(b, n, in, what);
    return true;
}

/* A function that differentiates itself is mostly differentiated again, which spells this anyway.
 */
bool batch_attention_grad(batcher *b, value n, const batched *in, batched *out) {
    return batch_spelling(b, n, in, out, spell_attention_grad);
}
