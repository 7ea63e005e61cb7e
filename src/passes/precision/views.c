/* Follows the axes along which a weight is summed back through a view, and its scales forward. */
#include "passes/precision/views.h"

#include "passes/grad/emit.h"
#include "passes/views.h"

static bool has_known_count(const type *t) {
    layout l = {.dtype = t->dtype, .rank = t->rank};
    size_t bytes = 0;
    for (int axis = 0; axis < t->rank; axis++)
        l.shape[axis] = t->shape[axis];
    return dims_are_numbers(t->shape, t->rank) && layout_bytes(&l, &bytes) == RUSH_OK && bytes > 0;
}

/* An axis of the source is summed if the axes of the result that overlap it all are. */
static bool summed_before_reshape(const type *source, const type *result, axis_set summed,
                                  axis_set *before) {
    if (!has_known_count(source) || !has_known_count(result))
        return false;
    int64_t covered = 1;
    int64_t reached = 1;
    axis_set is_summed = 0;
    for (int axis = 0, next = 0; axis < source->rank; axis++) {
        bool is_decided = reached > covered;
        for (covered *= source->shape[axis]; reached < covered; next++) {
            if (result->shape[next] == 1)
                continue;
            if (is_decided && is_summed != (summed >> next & 1U))
                return false;
            is_decided = true;
            is_summed = summed >> next & 1U;
            reached *= result->shape[next];
        }
        *before |= is_summed << axis;
    }
    return true;
}

bool summed_before_view(value view, axis_set summed, axis_set *before) {
    const type *source = &view->is.operands[0]->type;
    *before = 0;
    switch (view->is.op) {
    case OP_RESHAPE: return !summed || summed_before_reshape(source, &view->type, summed, before);
    case OP_PERMUTE:
        for (int axis = 0; axis < source->rank; axis++)
            *before |= (summed >> axis & 1U) << view->is.attrs[axis];
        return true;
    default: *before = summed >> (view->type.rank - source->rank); return true;
    }
}

static value view_of_scales(graph *g, value view, axis_set summed, value scales) {
    dim shape[RANK_MAX];
    for (int axis = 0; axis < view->type.rank; axis++)
        shape[axis] = summed >> axis & 1U ? 1 : view->type.shape[axis];
    if (view->is.op == OP_RESHAPE)
        return emit_reshape(g, scales, view->type.rank, shape);
    if (view->is.op == OP_EXPAND)
        return emit_expand(g, scales, view->type.rank, shape);
    if (view->is.op == OP_SLICE && summed >> view->is.attrs[SLICE_AXIS] & 1U)
        return scales;
    return graph_copy_node(g, view, &scales, NULL);
}

narrow_weight emit_narrow_view(graph *g, value view, axis_set summed, narrow_weight w) {
    if (!w.elements)
        return w;
    return (narrow_weight){graph_copy_node(g, view, &w.elements, NULL),
                           w.scales ? view_of_scales(g, view, summed, w.scales) : NULL};
}
