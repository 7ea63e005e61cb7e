/* The arithmetic of views. */
#include "passes/views.h"

bool view_apply(const operation *what, const int64_t *attrs, layout *l, int64_t *offset) {
    if (what->op == OP_RESHAPE)
        return layout_reshape(l, what->attr_count, attrs);
    if (what->op == OP_EXPAND) {
        *l = layout_broadcast(l, what->attr_count, attrs);
    } else if (what->op == OP_PERMUTE) {
        layout before = *l;
        for (int axis = 0; axis < l->rank; axis++) {
            l->shape[axis] = before.shape[attrs[axis]];
            l->strides[axis] = before.strides[attrs[axis]];
        }
    } else {
        int64_t axis = attrs[SLICE_AXIS];
        *offset += attrs[SLICE_START] * l->strides[axis] * (int64_t)dtype_size(l->dtype);
        l->shape[axis] = attrs[SLICE_LENGTH];
        if (l->shape[axis] > 1)
            l->strides[axis] *= attrs[SLICE_STEP];
    }
    return true;
}

bool dims_are_numbers(const dim *dims, int count) {
    for (int i = 0; i < count; i++)
        if (!dim_is_number(dims[i]))
            return false;
    return true;
}

bool same_shape(const type *a, const type *b) {
    if (a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

static value make_view(rewriter *r, opcode op, value x, int attr_count, const dim *attrs) {
    operation what = {op, 1, attr_count, &x, attrs, {0}, {0}};
    bool empty = op == OP_SLICE && attrs[SLICE_LENGTH] == 0;
    if (!graph_failed(r->to) && x->constant && op != OP_EXPAND && !empty &&
        layout_count(&x->constant->layout) > 0 && dims_are_numbers(attrs, attr_count)) {
        constant seen = *x->constant;
        int64_t offset = (int64_t)seen.offset;
        if (view_apply(&what, attrs, &seen.layout, &offset)) {
            seen.offset = (size_t)offset;
            return graph_constant(r->to, &seen);
        }
    }
    return rewriter_emit(r, &what);
}

static value unreshaped(value x) {
    return x->is.op == OP_RESHAPE ? x->is.operands[0] : x;
}

/* If `shape` only splits the axes of `whole`, sets first[a] to where axis a's parts begin. */
static bool find_splits(sizes *table, const type *whole, int rank, const dim *shape, int *first) {
    int next = 0;
    for (int axis = 0; axis < whole->rank; axis++) {
        first[axis] = next;
        dim product = 1;
        while (next < rank && product != whole->shape[axis])
            product = size_apply(table, SIZE_MUL, product, shape[next++]);
        if (product != whole->shape[axis] || product == 0)
            return false;
    }
    first[whole->rank] = next;
    return next == rank;
}

/* Axes that are merged, permuted and split again need never be merged, which may have taken a copy:
 * the split goes ahead of the permute, and there joins the first reshape. NULL if it is no split.
 */
static value split_before_permute(rewriter *r, value permute, int rank, const dim *shape) {
    int first[RANK_MAX + 1];
    if (!find_splits(r->to->sizes, &permute->type, rank, shape, first))
        return NULL;
    int place[RANK_MAX] = {0}; /* of each of the source's axes, after the permute */
    for (int axis = 0; axis < permute->type.rank; axis++)
        place[permute->is.attrs[axis]] = axis;
    dim split[RANK_MAX] = {0};
    dim axes[RANK_MAX] = {0};
    int count = 0;
    for (int axis = 0; axis < permute->type.rank; axis++) {
        for (int part = first[place[axis]]; part < first[place[axis] + 1]; part++) {
            axes[part] = count;
            split[count++] = shape[part];
        }
    }
    value source = unreshaped(permute->is.operands[0]);
    if (!same_shape(&source->type, &(type){.rank = rank, .shape = split}))
        source = make_view(r, OP_RESHAPE, source, rank, split);
    return graph_failed(r->to) ? source : make_permute(r, source, axes);
}

value make_reshape(rewriter *r, value x, int rank, const dim *shape) {
    type wanted = {x->type.dtype, rank, shape};
    if (same_shape(&x->type, &wanted))
        return x;
    x = unreshaped(x);
    if (same_shape(&x->type, &wanted))
        return x;
    bool after_reshape = x->is.op == OP_PERMUTE && x->is.operands[0]->is.op == OP_RESHAPE;
    value split = after_reshape ? split_before_permute(r, x, rank, shape) : NULL;
    return split ? split : make_view(r, OP_RESHAPE, x, rank, shape);
}

value make_permute(rewriter *r, value x, const dim *axes) {
    bool chained = x->is.op == OP_PERMUTE;
    bool moves = false;
    dim merged[RANK_MAX] = {0};
    for (int axis = 0; axis < x->type.rank; axis++) {
        merged[axis] = chained ? x->is.attrs[axes[axis]] : axes[axis];
        moves |= merged[axis] != axis;
    }
    value source = chained ? x->is.operands[0] : x;
    return moves ? make_view(r, OP_PERMUTE, source, x->type.rank, merged) : source;
}

value make_slice(rewriter *r, value x, const dim *attrs) {
    if (attrs[SLICE_START] == 0 && attrs[SLICE_STEP] == 1 &&
        attrs[SLICE_LENGTH] == x->type.shape[attrs[SLICE_AXIS]])
        return x;
    return make_view(r, OP_SLICE, x, SLICE_STEP + 1, attrs);
}

value make_expand(rewriter *r, value x, int rank, const dim *shape) {
    type wanted = {x->type.dtype, rank, shape};
    if (same_shape(&x->type, &wanted))
        return x;
    x = unexpanded(x);
    bool repeats = false;
    for (int axis = 0; axis < rank; axis++) {
        int own = axis - (rank - x->type.rank);
        repeats |= shape[axis] != (own < 0 ? 1 : x->type.shape[own]);
    }
    return repeats ? make_view(r, OP_EXPAND, x, rank, shape) : make_reshape(r, x, rank, shape);
}

value make_rank(rewriter *r, value x, int rank) {
    dim shape[RANK_MAX];
    for (int axis = 0; axis < rank; axis++) {
        int own = axis - (rank - x->type.rank);
        shape[axis] = own < 0 ? 1 : x->type.shape[own];
    }
    return make_reshape(r, x, rank, shape);
}
