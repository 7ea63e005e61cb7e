/* Batching rules for the operators that make, map or check elements one at a time. */
#include "passes/batch/movement.h"
#include "passes/batch/private.h"
#include "passes/batch/rules.h"

batched batch_range(batcher *b, const dim *length, dim start, dim step) {
    graph *g = b->to;
    const type t = {RUSH_I64, 1, length};
    bool is_ragged = batch_is_ragged(b, *length);
    if (!is_ragged && !batch_is_ragged(b, start) && !batch_is_ragged(b, step))
        return batch_shared(emit_iota(g, *length, start, step));
    dim rows = is_ragged ? *length : 1;
    int rank = is_ragged ? 1 : 2;
    value range = is_ragged ? batch_positions(b, rows) : emit_iota(g, *length, 0, 1);
    if (step != 1)
        range = emit_mul(g, range, align_rows(g, batch_size_by_row(b, step, rows), rank));
    if (start != 0)
        range = emit_add(g, range, align_rows(g, batch_size_by_row(b, start, rows), rank));
    return batch_of(t, range);
}

bool batch_iota(batcher *b, value n, const batched *in, batched *out) {
    (void)in;
    *out = batch_range(b, n->type.shape, n->is.attrs[1], n->is.attrs[2]);
    return true;
}

/* A shared operand keeps as few axes as it can, so that scalars and biases fuse as they did. */
static value as_operand(batcher *b, batched x, type t) {
    if (x.is_batched)
        return batch_broadcast(b, x, t);
    uint32_t dropped = batch_ragged_axes(b, t) >> (t.rank - x.type.rank);
    data_shape shape = shape_of_rows(1, x.type, axes_of(all_axes(x.type) & ~dropped));
    return emit_reshape(b->to, x.data, shape.rank - 1, shape.sizes + 1);
}

bool batch_elementwise(batcher *b, value n, const batched *in, batched *out) {
    enum { OPERANDS_MAX = 3 };
    value operands[OPERANDS_MAX];
    for (int i = 0; i < n->is.operand_count; i++)
        operands[i] = as_operand(b, in[i], n->type);
    value data =
        emit_node(b->to, n->is.op, operands, n->is.operand_count, n->is.attrs, n->is.attr_count);
    *out = batch_of(n->type, data);
    return true;
}

/* Its operands do not broadcast. */
bool batch_detach(batcher *b, value n, const batched *in, batched *out) {
    value x = batch_packed(b, in[0]);
    *out = batch_of(n->type, n->is.operand_count == 1
                                 ? emit_unary(b->to, OP_DETACH, x)
                                 : emit_binary(b->to, OP_DETACH, x, batch_packed(b, in[1])));
    return true;
}

/* One draw serves the whole batch, so examples differ even where their seeds are equal. */
bool batch_random(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    value seed = in[0].data;
    if (in[0].is_batched)
        seed = emit_reshape(g, emit_along(g, OP_SUM, batch_packed(b, in[0]), 0), 0, NULL);
    type packed = batch_packed_type(b, n->type);
    dim attrs[RANK_MAX + 3] = {n->is.attrs[0], n->is.attrs[1]};
    if (batch_is_ragged(b, attrs[0]))
        return batch_decline(b, "its stream differs between examples");
    for (int axis = 0; axis < packed.rank; axis++)
        attrs[2 + axis] = packed.shape[axis];
    *out = batch_of(n->type, emit_node(g, n->is.op, &seed, 1, attrs, 2 + packed.rank));
    return true;
}

bool batch_guard(batcher *b, value n, const batched *in, batched *out) {
    value holds = batch_packed(b, in[0]);
    *out = batch_shared(emit_node(b->to, OP_GUARD, &holds, 1, n->is.attrs, 1));
    return true;
}

/* Each example's value is only a tensor, so nothing is bound until a total is needed. */
bool batch_bind(batcher *b, value n, const batched *in, batched *out) {
    int index = size_symbol_index(b->to->sizes, n->is.attrs[0]);
    if (in[0].is_batched || !b->pass->shared[index])
        batch_set_symbol(b, index, batch_packed(b, in[0]));
    else
        graph_copy_node(b->to, n, &in[0].data, NULL);
    *out = in[0];
    return true;
}
