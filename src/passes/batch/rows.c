/* Row spaces: where each example's rows lie, and which example and place each row is. */
#include "passes/batch/private.h"

dim batch_row_size(const batcher *b, type t) {
    dim size = 1;
    for (int axis = 0; axis < t.rank; axis++)
        if (batch_is_ragged(b, t.shape[axis]))
            size = size_mul(b->to, size, t.shape[axis]);
    return size;
}

static value running_sum(graph *g, value each) {
    return emit_pad(g, emit_along(g, OP_CUMSUM, each, 0), 0, 1, 0, 0);
}

value batch_offsets(batcher *b, dim size) {
    graph *g = b->to;
    row_space *space = batch_space(b, size);
    if (!space->offsets)
        space->offsets = batch_is_ragged(b, size) ? running_sum(g, batch_sizes(b, size))
                                                  : emit_iota(g, size_add(g, b->count, 1), 0, size);
    return space->offsets;
}

value batch_starts(batcher *b, dim size) {
    row_space *space = batch_space(b, size);
    if (!space->starts)
        space->starts = batch_is_ragged(b, size)
                            ? emit_slice(b->to, batch_offsets(b, size), 0, 0, b->count, 1)
                            : emit_iota(b->to, b->count, 0, size);
    return space->starts;
}

/* [B or 1, 1 or size, ...] to [B * size, ...]. */
static value spread_evenly(batcher *b, value x, dim size) {
    dim shape[RANK_MAX] = {b->count, size};
    for (int axis = 2; axis < x->type.rank; axis++)
        shape[axis] = x->type.shape[axis];
    value spread = emit_expand(b->to, x, x->type.rank, shape);
    shape[1] = size_mul(b->to, b->count, size);
    return emit_reshape(b->to, spread, x->type.rank - 1, shape + 1);
}

value batch_repeat(batcher *b, value each, dim size) {
    if (size == 1)
        return each;
    if (batch_is_ragged(b, size))
        return emit_take(b->to, each, batch_examples(b, size), 0);
    return spread_evenly(b, emit_unsqueeze(b->to, each, 1), size);
}

value batch_examples(batcher *b, dim size) {
    graph *g = b->to;
    row_space *space = batch_space(b, size);
    if (space->examples)
        return space->examples;
    if (batch_is_ragged(b, size)) {
        const dim total = batch_total(b, size);
        value offsets = batch_offsets(b, size);
        space->examples = emit_node(g, OP_SEGMENT_IDS, &offsets, 1, &total, 1);
    } else {
        space->examples = batch_repeat(b, emit_iota(g, b->count, 0, 1), size);
    }
    return space->examples;
}

value batch_positions(batcher *b, dim size) {
    graph *g = b->to;
    row_space *space = batch_space(b, size);
    if (space->positions)
        return space->positions;
    if (batch_is_ragged(b, size)) {
        value starts = batch_repeat(b, batch_starts(b, size), size);
        space->positions = emit_sub(g, emit_iota(g, batch_total(b, size), 0, 1), starts);
    } else {
        space->positions = spread_evenly(b, emit_unsqueeze(g, emit_iota(g, size, 0, 1), 0), size);
    }
    return space->positions;
}

value batch_size_by_row(batcher *b, dim size, dim rows) {
    if (!batch_is_ragged(b, size))
        return emit_size(b->to, RUSH_I64, size_simplify(b->to->sizes, size));
    return batch_repeat(b, batch_sizes(b, size), rows);
}

value batch_coordinate(batcher *b, int rank, const dim *shape, int axis) {
    graph *g = b->to;
    dim rows = size_product(g, shape, rank);
    dim inner = size_product(g, shape + axis + 1, rank - axis - 1);
    value coordinate = batch_positions(b, rows);
    if (inner != 1)
        coordinate = emit_div(g, coordinate, batch_size_by_row(b, inner, rows));
    if (size_product(g, shape, axis) != 1)
        coordinate = emit_binary(g, OP_REM, coordinate, batch_size_by_row(b, shape[axis], rows));
    return coordinate;
}

value batch_segments(batcher *b, dim outer, dim inner) {
    graph *g = b->to;
    if (size_simplify(g->sizes, outer) == 1)
        return batch_offsets(b, inner);
    if (!batch_is_ragged(b, inner))
        return emit_iota(g, size_add(g, batch_total(b, outer), 1), 0, inner);
    return running_sum(g, batch_size_by_row(b, inner, outer));
}
