/* Batching rules for concat, pad and update, which put parts in their places in a whole. */
#include "passes/batch/movement.h"
#include "passes/batch/rules.h"

/* Where a part lies in a whole. Axes that are not listed have the same static size in both. */
typedef struct placing {
    type whole;
    axis_list list; /* the axes that both are laid out by */
    dim starts[RANK_MAX];
    int stepped_axis;
    dim step;
} placing;

static placing placing_by(const batcher *b, type whole, uint32_t moved) {
    return (placing){whole, axes_then(axes_of(batch_ragged_axes(b, whole)), moved), {0}, 0, 1};
}

/* For each laid row of the part, its row in the laid whole. */
static value destinations(batcher *b, const placing *p, type part) {
    graph *g = b->to;
    dim rows = axes_size(g, part, p->list);
    value coordinates[RANK_MAX] = {0};
    find_coordinates(b, part, p->list, coordinates);
    for (int i = 0; i < p->list.count; i++) {
        int axis = p->list.axes[i];
        value *c = &coordinates[axis];
        if (axis == p->stepped_axis && p->step != 1)
            *c = emit_mul(g, *c, emit_size(g, RUSH_I64, p->step));
        if (p->starts[axis] != 0)
            *c = emit_add(g, *c, batch_size_by_row(b, p->starts[axis], rows));
    }
    return flat_index(b, rows, p->whole, p->list, coordinates,
                      batch_starts(b, axes_size(g, p->whole, p->list)));
}

static batched overwrite(batcher *b, const placing *p, value laid_whole, batched part) {
    graph *g = b->to;
    value rows = lay(b, part, p->list);
    value places = align_rows(g, destinations(b, p, part.type), rows->type.rank);
    places = emit_expand(g, places, rows->type.rank, rows->type.shape);
    return unlay(b, p->whole, emit_scatter(g, laid_whole, places, rows, 0, SCATTER_SET), p->list);
}

/* The parts' rows end to end, and then one take that interleaves them. */
static batched interleave(batcher *b, value n, const batched *in, value *parts, value *places) {
    graph *g = b->to;
    int axis = (int)n->is.attrs[0];
    int count = n->is.operand_count;
    placing p = placing_by(b, n->type, 1U << axis);
    for (int i = 0; i < count; i++) {
        parts[i] = lay(b, in[i], p.list);
        places[i] = destinations(b, &p, in[i].type);
        p.starts[axis] = size_add(g, p.starts[axis], in[i].type.shape[axis]);
    }
    value joined = emit_concat(g, parts, count, 0);
    dim total = size_along(g, joined, 0);
    batch_set_total(b, axes_size(g, n->type, p.list), total);
    value numbers = emit_iota(g, total, 0, 1);
    value sources =
        emit_scatter(g, numbers, emit_concat(g, places, count, 0), numbers, 0, SCATTER_SET);
    return unlay(b, n->type, emit_take(g, joined, sources, 0), p.list);
}

bool batch_concat(batcher *b, value n, const batched *in, batched *out) {
    int axis = (int)n->is.attrs[0];
    int count = n->is.operand_count;
    value *parts = (value *)batch_alloc(b, 2 * (size_t)count, sizeof(value));
    if (!parts)
        return true;
    bool is_static = true;
    for (int i = 0; i < count; i++)
        is_static = is_static && !batch_is_ragged(b, in[i].type.shape[axis]);
    if (!is_static) {
        *out = interleave(b, n, in, parts, parts + count);
        return true;
    }
    for (int i = 0; i < count; i++)
        parts[i] = batch_packed(b, in[i]);
    *out = batch_of(n->type, emit_concat(b->to, parts, count, batch_data_axis(b, n->type, axis)));
    return true;
}

/* Pads the static axes that are not in `moved` by an ordinary pad, and writes the type's `shape`.
 */
static batched pad_static_axes(batcher *b, value n, const batched *in, uint32_t moved, dim *shape) {
    type t = in[0].type;
    dim amounts[RANK_MAX + 1][2] = {{0}};
    bool any = false;
    for (int axis = 0; axis < t.rank; axis++) {
        shape[axis] = has_axis(moved, axis) ? t.shape[axis] : n->type.shape[axis];
        if (has_axis(moved, axis) || size_equal(b->to->sizes, shape[axis], t.shape[axis]))
            continue;
        for (int end = 0; end < 2; end++)
            amounts[batch_data_axis(b, t, axis)][end] = n->is.attrs[2 * axis + end];
        any = true;
    }
    if (!any)
        return in[0];
    const value operands[] = {batch_packed(b, in[0]), in[1].data};
    value data =
        emit_node(b->to, OP_PAD, operands, 2, (const dim *)amounts, 2 * operands[0]->type.rank);
    return batch_of((type){t.dtype, t.rank, shape}, data);
}

bool batch_pad(batcher *b, value n, const batched *in, batched *out) {
    type t = n->type;
    uint32_t moved = 0;
    for (int axis = 0; axis < t.rank; axis++) {
        dim size = in[0].type.shape[axis];
        bool varies = in[1].is_batched || batch_is_ragged(b, size) ||
                      batch_is_ragged(b, t.shape[axis]) ||
                      batch_is_ragged(b, n->is.attrs[2 * (size_t)axis]);
        moved |= (uint32_t)(varies && !size_equal(b->to->sizes, size, t.shape[axis])) << axis;
    }
    dim shape[RANK_MAX];
    batched part = pad_static_axes(b, n, in, moved, shape);
    if (moved == 0) {
        *out = part;
        out->type = t;
        return true;
    }
    placing p = placing_by(b, t, moved);
    for (int axis = 0; axis < t.rank; axis++)
        p.starts[axis] = has_axis(moved, axis) ? n->is.attrs[2 * (size_t)axis] : 0;
    dim rows = axes_size(b->to, t, p.list);
    data_shape laid =
        shape_of_rows(batch_total(b, rows), t, axes_of(all_axes(t) & ~axes_set(p.list)));
    value filling = in[1].data;
    if (in[1].is_batched)
        filling = align_rows(b->to, batch_repeat(b, batch_packed(b, in[1]), rows), laid.rank);
    *out = overwrite(b, &p, emit_expand(b->to, filling, laid.rank, laid.sizes), part);
    return true;
}

bool batch_update(batcher *b, value n, const batched *in, batched *out) {
    int axis = (int)n->is.attrs[0];
    dim start = n->is.attrs[1];
    dim step = n->is.attrs[2];
    if (batch_is_ragged(b, n->type.shape[axis]) || batch_is_ragged(b, start) ||
        batch_is_ragged(b, in[1].type.shape[axis])) {
        placing p = placing_by(b, n->type, 1U << axis);
        p.starts[axis] = start;
        p.stepped_axis = axis;
        p.step = step;
        *out = overwrite(b, &p, lay(b, in[0], p.list), in[1]);
        return true;
    }
    value whole = batch_packed(b, in[0]);
    *out = batch_of(n->type, emit_update(b->to, whole, batch_packed(b, in[1]),
                                         batch_data_axis(b, n->type, axis), start, step));
    return true;
}
