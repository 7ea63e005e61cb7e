/* Shape rules of the views, and of the operators that move elements by position or by index. */
#include "ir/shape/rule.h"

static dim element_count(rule *r, int rank, const dim *shape) {
    dim count = 1;
    for (int axis = 0; axis < rank; axis++)
        count = times(r, count, shape[axis]);
    return count;
}

bool rule_reshape(rule *r) {
    dim before = element_count(r, r->rank, r->shape);
    if (!shape_from_attrs(r, 0))
        return false;
    if (same(r, before, element_count(r, r->rank, r->shape)))
        return true;
    return reject(r, "%T does not hold %D elements", &(type){r->dtype, r->rank, r->shape}, before);
}

bool rule_permute(rule *r) {
    if (r->is->attr_count != r->rank)
        return reject(r, "it needs %d axes, not %d", r->rank, r->is->attr_count);
    bool seen[RANK_MAX] = {false};
    for (int i = 0; i < r->rank; i++) {
        if (!need_axis(r, i))
            return false;
        int axis = (int)r->attrs[i];
        if (seen[axis])
            return reject(r, "axis %d is repeated", axis);
        seen[axis] = true;
        r->shape[i] = operand_size(r, 0, axis);
    }
    return true;
}

bool rule_expand(rule *r) {
    if (!shape_from_attrs(r, 0))
        return false;
    if (operand_type(r, 0)->rank > r->rank)
        return reject(r, "it cannot lower the rank from %d to %d", operand_type(r, 0)->rank,
                      r->rank);
    return broadcasts_to(r, operand_type(r, 0), r->rank, r->shape) ||
           reject(r, "it cannot broadcast to %T", &(type){r->dtype, r->rank, r->shape});
}

/* Checks that start, start + step, ... lie within the axis. A start or a step that reaches no
 * element is made harmless, so that multiplying it by a stride cannot overflow. */
static bool need_slice(rule *r, dim size, dim length, dim *start, dim *step) {
    sizes *s = r->sizes;
    if (length == 0)
        *start = 0;
    if (length == 0 || length == 1)
        *step = 1;
    if (!dim_is_number(length) && (*step > INT32_MAX || *step < -INT32_MAX))
        return reject(r, "the step %D is too large for a symbolic length", *step);

    dim last = plus(r, *start, times(r, minus(r, length, 1), *step));
    dim inside = size_apply(s, SIZE_AND, size_apply(s, SIZE_LE, 0, *step > 0 ? *start : last),
                            size_apply(s, SIZE_LT, *step > 0 ? last : *start, size));
    /* More is learnt from the plain bounds, so an empty slice is excused only when it must be. */
    int64_t hint = 0;
    if (!size_hint(s, inside, &hint) || !hint)
        inside = size_apply(s, SIZE_OR, inside, size_apply(s, SIZE_EQ, length, 0));
    return graph_decide(r->graph, inside) ||
           reject(r, "%D elements from %D in steps of %D do not fit a size of %D", length, *start,
                  *step, size);
}

bool rule_slice(rule *r) {
    dim length = r->attrs[SLICE_LENGTH];
    if (!need_axis(r, SLICE_AXIS) || !need_at_least(r, length, 0, "the length") ||
        !need_number(r, SLICE_STEP, DIM_LOWEST, INT64_MAX, "the step"))
        return false;
    if (r->attrs[SLICE_STEP] == 0)
        return reject(r, "the step is 0");
    dim size = r->shape[r->attrs[SLICE_AXIS]];
    r->shape[r->attrs[SLICE_AXIS]] = length;
    return need_slice(r, size, length, &r->attrs[SLICE_START], &r->attrs[SLICE_STEP]);
}

/* An operand has the first one's rank, and its sizes on every axis but that of attribute 0. */
static bool need_same_beside_axis(rule *r, int index) {
    int rank = operand_type(r, 0)->rank;
    if (!need_rank(r, index, rank, rank))
        return false;
    for (int axis = 0; axis < rank; axis++) {
        if (axis != r->attrs[0] && !same(r, operand_size(r, 0, axis), operand_size(r, index, axis)))
            return reject(r, "operands 0 and %d differ on axis %d, %D against %D", index, axis,
                          operand_size(r, 0, axis), operand_size(r, index, axis));
    }
    return true;
}

bool rule_concat(rule *r) {
    if (!need_dtype(r, 0, r->is->operand_count - 1) || !need_axis(r, 0))
        return false;
    int axis = (int)r->attrs[0];
    for (int i = 1; i < r->is->operand_count; i++) {
        if (!need_same_beside_axis(r, i))
            return false;
        r->shape[axis] = plus(r, r->shape[axis], operand_size(r, i, axis));
    }
    return true;
}

bool rule_pad(rule *r) {
    if (r->is->attr_count != 2 * r->rank)
        return reject(r, "it needs %d amounts, not %d", 2 * r->rank, r->is->attr_count);
    for (int i = 0; i < r->is->attr_count; i++) {
        if (!need_at_least(r, r->attrs[i], 0, "an amount"))
            return false;
        r->shape[i / 2] = plus(r, r->shape[i / 2], r->attrs[i]);
    }
    return need_scalar(r, 1, r->dtype, "the filling");
}

bool rule_update(rule *r) {
    if (!need_dtype(r, 0, 1) || !need_axis(r, 0) || !need_same_beside_axis(r, 1) ||
        !need_number(r, 2, 1, INT64_MAX, "the step"))
        return false;
    int axis = (int)r->attrs[0];
    return need_slice(r, r->shape[axis], operand_size(r, 1, axis), &r->attrs[1], &r->attrs[2]);
}

bool rule_wrap_index(rule *r) {
    return need_exact_dtype(r, 0, RUSH_I64, "the indices") &&
           need_at_least(r, r->attrs[0], 0, "the size");
}

bool rule_check_index(rule *r) {
    if (!need_exact_dtype(r, 0, RUSH_I64, "the indices") || !need_rank(r, 0, 1, RANK_MAX) ||
        !need_number(r, 0, 0, 1, "the wrapping flag"))
        return false;
    const type bounds = {RUSH_I64, 1, r->shape};
    return same_type(r, operand_type(r, 1), &bounds) || reject(r, "the sizes must be %T", &bounds);
}

bool rule_take(rule *r) {
    if (!need_axis(r, 0) || !need_exact_dtype(r, 1, RUSH_I64, "the indices"))
        return false;
    int axis = (int)r->attrs[0];
    int index_rank = operand_type(r, 1)->rank;
    if (r->rank + index_rank - 1 > RANK_MAX)
        return reject(r, "the result would have more than %d axes", RANK_MAX);
    r->rank += index_rank - 1;
    for (int i = axis; i < r->rank; i++) {
        bool indexed = i < axis + index_rank;
        r->shape[i] = operand_size(r, indexed, indexed ? i - axis : i - index_rank + 1);
    }
    return true;
}

static bool need_indices_along_axis(rule *r) {
    return need_axis(r, 0) && need_exact_dtype(r, 1, RUSH_I64, "the indices") &&
           need_same_beside_axis(r, 1);
}

bool rule_gather(rule *r) {
    if (!need_indices_along_axis(r))
        return false;
    take_shape(r, operand_type(r, 1));
    return true;
}

bool rule_scatter(rule *r) {
    if (!need_indices_along_axis(r) || !need_number(r, 1, SCATTER_SET, SCATTER_MAX, "the mode"))
        return false;
    type updates = {r->dtype, r->rank, operand_type(r, 1)->shape};
    return same_type(r, operand_type(r, 2), &updates) ||
           reject(r, "the updates must be %T", &updates);
}

bool rule_nonzero(rule *r) {
    return need_exact_dtype(r, 0, RUSH_BOOL, "the operand") && rule_iota(r);
}
