/* Batching rules for slices and for the operators that follow indices. An index along a ragged axis
 * is held to its own example's size before it becomes a row of the whole batch. */
#include "passes/batch/movement.h"
#include "passes/batch/rules.h"

/* Holds indices, which have a first axis of rows of the size `rows`, to each example's `size`. */
static value check_rows(batcher *b, value indices, dim rows, dim size, bool wraps) {
    graph *g = b->to;
    const dim total = size_along(g, indices, 0);
    const value operands[] = {indices, emit_expand(g, batch_size_by_row(b, size, rows), 1, &total)};
    return emit_node(g, OP_CHECK_INDEX, operands, 2, (dim[]){wraps}, 1);
}

/* Whether the old graph has already held these indices to that size. */
static bool is_in_range(const batcher *b, value indices, dim size) {
    while (op_table[indices->is.op].family == FAMILY_VIEW)
        indices = indices->is.operands[0];
    return indices->is.op == OP_WRAP_INDEX && size_equal(b->to->sizes, indices->is.attrs[0], size);
}

bool batch_wrap_index(batcher *b, value n, const batched *in, batched *out) {
    value indices = batch_packed(b, in[0]);
    dim size = n->is.attrs[0];
    *out = batch_of(n->type, batch_is_ragged(b, size)
                                 ? check_rows(b, indices, batch_row_size(b, n->type), size, true)
                                 : emit_node(b->to, OP_WRAP_INDEX, &indices, 1, &size, 1));
    return true;
}

bool batch_check_index(batcher *b, value n, const batched *in, batched *out) {
    if (batch_ragged_axes(b, n->type) > 1)
        return batch_decline(b, "an axis after its first is ragged");
    axis_list rows = axes_of(1);
    value indices = lay(b, in[0], rows);
    const value operands[] = {indices, lay(b, in[1], rows)};
    *out = unlay(b, n->type, emit_node(b->to, OP_CHECK_INDEX, operands, 2, n->is.attrs, 1), rows);
    return true;
}

/* take(x, indices; axis), whose result has the type `t`. */
typedef struct taking {
    batched x, indices;
    int axis;
    type t;
    bool in_range;
} taking;

/* The axes of the result that come from the indices. */
static uint32_t index_axes(const taking *k) {
    return all_axes(k->indices.type) << k->axis;
}

/* [rows of the result, static axes of the indices...] */
static value indices_by_row(batcher *b, const taking *k) {
    graph *g = b->to;
    dim shape[RANK_MAX];
    for (int axis = 0; axis < k->t.rank; axis++)
        shape[axis] = has_axis(index_axes(k), axis) ? k->t.shape[axis] : 1;
    batched padded = k->indices;
    padded.type = (type){RUSH_I64, k->t.rank, shape};
    value data = padded.data;
    if (padded.is_batched && batch_ragged_axes(b, padded.type) != batch_ragged_axes(b, k->t)) {
        padded.data =
            reshape_rows(b, data, size_along(g, data, 0), padded.type, static_axes(b, padded.type));
        data = batch_broadcast(b, padded, k->t);
        axis_list own = axes_of(index_axes(k) & ~batch_ragged_axes(b, k->t));
        return reshape_rows(b, data, size_along(g, data, 0), k->t, own);
    }
    if (padded.is_batched)
        return batch_packed(b, k->indices);
    data_shape spread = shape_of_rows(batch_total(b, batch_row_size(b, k->t)), k->indices.type,
                                      axes_of(all_axes(k->indices.type)));
    return emit_expand(g, data, spread.rank, spread.sizes);
}

/* The general form: one take of rows, which reads a selection where it lies. */
static batched take_rows(batcher *b, const taking *k) {
    uint32_t ragged = batch_ragged_axes(b, k->t);
    dim rows = batch_row_size(b, k->t);
    value of_result[RANK_MAX] = {0};
    if ((ragged & ~index_axes(k)) != 0)
        find_coordinates(b, k->t, axes_of(ragged), of_result);
    value coordinates[RANK_MAX] = {0};
    for (int axis = 0; axis < k->x.type.rank; axis++)
        if (axis != k->axis)
            coordinates[axis] = of_result[axis < k->axis ? axis : axis + k->indices.type.rank - 1];
    value indices = indices_by_row(b, k);
    /* Take itself checks the indices of a shared table. */
    if (k->x.is_batched && !k->in_range)
        indices = check_rows(b, indices, rows, k->x.type.shape[k->axis], false);
    coordinates[k->axis] = indices;

    axis_list has = axes_then(axes_of(index_axes(k) & ~ragged), all_axes(k->t) & ~ragged);
    value data = read_rows(b, k->x, rows, coordinates);
    return batch_of(k->t, reorder_data(b, data, has, static_axes(b, k->t)));
}

/* Whether no static axis that is longer than 1 comes before this one. */
static bool is_outermost(const batcher *b, type t, int axis) {
    axis_list before = axes_of(((1U << axis) - 1) & ~batch_ragged_axes(b, t));
    return axes_size(b->to, t, before) == 1;
}

/* Each example's own indices along an inner static axis, where take_rows would copy all of x. */
static batched take_by_gather(batcher *b, const taking *k) {
    graph *g = b->to;
    value x = batch_packed(b, k->x);
    int along = batch_data_axis(b, k->x.type, k->axis);
    dim count = size_product(g, k->indices.type.shape, k->indices.type.rank);
    dim narrow[RANK_MAX];
    dim wide[RANK_MAX] = {0};
    for (int axis = 0; axis < x->type.rank; axis++) {
        wide[axis] = axis == along ? count : x->type.shape[axis];
        narrow[axis] = axis == 0 || axis == along ? wide[axis] : 1;
    }
    value indices = emit_reshape(g, indices_by_row(b, k), x->type.rank, narrow);
    value data = emit_gather(g, x, emit_expand(g, indices, x->type.rank, wide), along);
    return batch_of(k->t, reshape_rows(b, data, wide[0], k->t, static_axes(b, k->t)));
}

static batched take(batcher *b, const taking *k) {
    batched x = k->x;
    if (!x.is_batched || batch_is_ragged(b, x.type.shape[k->axis]) ||
        batch_ragged_axes(b, k->indices.type) != 0)
        return take_rows(b, k);
    if (is_outermost(b, x.type, k->axis) && (x.starts || k->indices.is_batched))
        return take_rows(b, k);
    if (k->indices.is_batched)
        return take_by_gather(b, k);
    int along = batch_data_axis(b, x.type, k->axis);
    return batch_of(k->t, emit_take(b->to, batch_packed(b, x), k->indices.data, along));
}

bool batch_take(batcher *b, value n, const batched *in, batched *out) {
    int axis = (int)n->is.attrs[0];
    bool in_range = is_in_range(b, n->is.operands[1], in[0].type.shape[axis]);
    *out = take(b, &(taking){in[0], in[1], axis, n->type, in_range});
    return true;
}

batched slice_along(batcher *b, batched x, type t, int axis, dim start, dim step) {
    graph *g = b->to;
    const dim *length = &t.shape[axis];
    start = size_simplify(g->sizes, start);
    if (start == 0 && step == 1 && size_equal(g->sizes, *length, x.type.shape[axis]))
        return x;
    if (batch_is_ragged(b, x.type.shape[axis]) || batch_is_ragged(b, start) ||
        batch_is_ragged(b, *length))
        return take(b, &(taking){x, batch_range(b, length, start, step), axis, t, true});
    x.data = emit_slice(g, x.data, batch_data_axis(b, x.type, axis), start, *length, step);
    x.type = t;
    return x;
}

/* Its bounds were required of the sizes, so a guard has checked them in every example. */
bool batch_slice(batcher *b, value n, const batched *in, batched *out) {
    const dim *attrs = n->is.attrs;
    *out = slice_along(b, in[0], n->type, (int)attrs[SLICE_AXIS], attrs[SLICE_START],
                       attrs[SLICE_STEP]);
    return true;
}

/* A gather or scatter as one along the rows of laid data. */
typedef struct row_indices {
    axis_list list; /* the other ragged axes, and then the indexed one */
    value indices;
} row_indices;

/* `v` without the expansion of its static axes, so that arithmetic on it stays narrow. */
static value before_expansion(graph *g, value v) {
    if (v->is.op != OP_EXPAND)
        return v;
    value source = v->is.operands[0];
    int added = v->type.rank - source->type.rank;
    dim shape[RANK_MAX];
    for (int axis = 0; axis < v->type.rank; axis++)
        shape[axis] = axis < added ? 1 : source->type.shape[axis - added];
    source = emit_reshape(g, source, v->type.rank, shape);
    shape[0] = v->type.shape[0];
    return emit_expand(g, source, v->type.rank, shape);
}

static row_indices index_rows(batcher *b, value n, const batched *in) {
    graph *g = b->to;
    int axis = (int)n->is.attrs[0];
    type x = in[0].type;
    axis_list others = axes_of(batch_ragged_axes(b, x) & ~(1U << axis));
    axis_list list = axes_then(others, 1U << axis);
    dim rows = axes_size(g, in[1].type, list);
    value laid = lay(b, in[1], list);
    value indices = before_expansion(g, laid);
    if (!is_in_range(b, n->is.operands[1], x.shape[axis]))
        indices = check_rows(b, indices, rows, x.shape[axis], false);
    value coordinates[RANK_MAX] = {0};
    if (others.count > 0)
        find_coordinates(b, in[1].type, list, coordinates);
    coordinates[axis] = indices;
    indices = flat_index(b, rows, x, list, coordinates, batch_starts(b, axes_size(g, x, list)));
    return (row_indices){list, emit_expand(g, indices, laid->type.rank, laid->type.shape)};
}

static bool is_along_static_axis(const batcher *b, value n, const batched *in) {
    int axis = (int)n->is.attrs[0];
    return !batch_is_ragged(b, in[0].type.shape[axis]) &&
           !batch_is_ragged(b, in[1].type.shape[axis]);
}

bool batch_gather(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    int axis = (int)n->is.attrs[0];
    if (!in[0].is_batched) {
        /* Every example's indices, end to end, into the one table. */
        axis_list list = axes_of(1U << axis);
        axis_list all = axes_of(all_axes(n->type));
        axis_list moved = axes_then(list, all_axes(n->type));
        value table = reorder_data(b, emit_unsqueeze(g, in[0].data, 0), all, moved);
        table = emit_reshape(g, table, n->type.rank, table->type.shape + 1);
        *out = unlay(b, n->type, emit_gather(g, table, lay(b, in[1], list), 0), list);
    } else if (is_along_static_axis(b, n, in)) {
        value x = batch_packed(b, in[0]);
        *out = batch_of(
            n->type, emit_gather(g, x, batch_packed(b, in[1]), batch_data_axis(b, n->type, axis)));
    } else {
        row_indices at = index_rows(b, n, in);
        *out = unlay(b, n->type, emit_gather(g, lay(b, in[0], at.list), at.indices, 0), at.list);
    }
    return true;
}

bool batch_scatter(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    scatter_mode mode = (scatter_mode)n->is.attrs[1];
    if (is_along_static_axis(b, n, in)) {
        value x = batch_packed(b, in[0]);
        value indices = batch_packed(b, in[1]);
        int along = batch_data_axis(b, n->type, (int)n->is.attrs[0]);
        *out = batch_of(n->type, emit_scatter(g, x, indices, batch_packed(b, in[2]), along, mode));
        return true;
    }
    row_indices at = index_rows(b, n, in);
    value x = lay(b, in[0], at.list);
    value data = emit_scatter(g, x, at.indices, lay(b, in[2], at.list), 0, mode);
    *out = unlay(b, n->type, data, at.list);
    return true;
}
