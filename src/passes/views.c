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

value make_reshape(rewriter *r, value x, int rank, const dim *shape) {
    type wanted = {x->type.dtype, rank, shape};
    if (!same_shape(&x->type, &wanted) && x->is.op == OP_RESHAPE)
        x = x->is.operands[0];
    return same_shape(&x->type, &wanted) ? x : make_view(r, OP_RESHAPE, x, rank, shape);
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
