/* Batching rules for the segment operators: every example's segments, end to end. */
#include "passes/batch/movement.h"
#include "passes/batch/rules.h"

/* i64[count * B]: a part of each example's offsets. */
static value some_offsets(batcher *b, batched offsets, dim start, dim count) {
    const type t = {RUSH_I64, 1, &count};
    return lay(b, slice_along(b, offsets, t, 0, start, 1), axes_of(1));
}

/* The operator checks that the joined offsets rise, but cannot see where an example ends. */
static value join_offsets(batcher *b, batched given, dim segments, dim rows) {
    graph *g = b->to;
    batched offsets = batch_of(given.type, batch_packed(b, given));
    value begins = emit_is_zero(g, some_offsets(b, offsets, 0, 1));
    value ends = emit_binary(g, OP_EQ, some_offsets(b, offsets, segments, 1), batch_sizes(b, rows));
    batch_add_check(b, emit_binary(g, OP_AND, begins, ends), BATCH_CHECK_OFFSETS,
                    "every example's offsets run from 0 to its count of rows");
    const value parts[] = {emit_add(g, some_offsets(b, offsets, 0, segments),
                                    batch_repeat(b, batch_starts(b, rows), segments)),
                           emit_iota(g, 1, batch_total(b, rows), 1)};
    return emit_concat(g, parts, 2, 0);
}

bool batch_segment_ids(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    dim rows = n->type.shape[0];
    dim segments = size_sub(g, in[0].type.shape[0], 1);
    const dim total = batch_total(b, rows);
    value offsets = join_offsets(b, in[0], segments, rows);
    value ids = emit_node(g, OP_SEGMENT_IDS, &offsets, 1, &total, 1);
    ids = emit_sub(g, ids, batch_repeat(b, batch_starts(b, segments), rows));
    *out = unlay(b, n->type, ids, axes_of(1));
    return true;
}

bool batch_within_segments(batcher *b, value n, const batched *in, batched *out) {
    if (batch_ragged_axes(b, in[0].type) > 1)
        return batch_decline(b, "an axis after its first is ragged");
    dim segments = size_sub(b->to, in[1].type.shape[0], 1);
    value x = lay(b, in[0], axes_of(1));
    const value operands[] = {x, join_offsets(b, in[1], segments, in[0].type.shape[0])};
    value data = emit_node(b->to, n->is.op, operands, 2, n->is.attrs, n->is.attr_count);
    *out = unlay(b, n->type, data, axes_of(1));
    return true;
}

/* Only a graph that has been batched already holds these. */
bool batch_segment_product(batcher *b, value n, const batched *in, batched *out) {
    (void)n;
    (void)in;
    (void)out;
    return batch_decline(b, "it works on a batch already");
}
