/* Which rule each operator has, and the checks that the rules share. */
#include "ir/shape/rule.h"

#include <stdarg.h>

/* Columns: the rule, then how many attributes, reals and regions the operator takes. */
static const shape_rule by_family[FAMILY_COUNT] = {
    [FAMILY_ELEMENTWISE] = {rule_elementwise, 0, 0, 0},
    [FAMILY_REDUCE] = {rule_reduce, ANY_COUNT, 0, 0},
    [FAMILY_SCAN] = {rule_scan, 1, 0, 0},
    [FAMILY_NORM] = {rule_last_axis_norm, 0, 0, 0},
    [FAMILY_RANDOM] = {rule_random, ANY_COUNT, 0, 0},
};

static const shape_rule by_operator[OP_COUNT] = {
    [OP_INPUT] = {rule_made_elsewhere, 0, 0, 0},
    [OP_CONSTANT] = {rule_made_elsewhere, 0, 0, 0},
    [OP_IOTA] = {rule_iota, 3, 0, 0},
    [OP_CAST] = {rule_cast, 1, 0, 0},
    [OP_DETACH] = {rule_detach, 0, 0, 0},
    [OP_WHERE] = {rule_where, 0, 0, 0},
    [OP_ARGMAX] = {rule_arg_reduce, 1, 0, 0},
    [OP_ARGMIN] = {rule_arg_reduce, 1, 0, 0},
    [OP_RESHAPE] = {rule_reshape, ANY_COUNT, 0, 0},
    [OP_PERMUTE] = {rule_permute, ANY_COUNT, 0, 0},
    [OP_EXPAND] = {rule_expand, ANY_COUNT, 0, 0},
    [OP_SLICE] = {rule_slice, 4, 0, 0},
    [OP_CONCAT] = {rule_concat, 1, 0, 0},
    [OP_PAD] = {rule_pad, ANY_COUNT, 0, 0},
    [OP_UPDATE] = {rule_update, 3, 0, 0},
    [OP_WRAP_INDEX] = {rule_wrap_index, 1, 0, 0},
    [OP_CHECK_INDEX] = {rule_check_index, 1, 0, 0},
    [OP_TAKE] = {rule_take, 1, 0, 0},
    [OP_GATHER] = {rule_gather, 1, 0, 0},
    [OP_SCATTER] = {rule_scatter, 2, 0, 0},
    [OP_NONZERO] = {rule_nonzero, 1, 0, 0},
    [OP_MATMUL] = {rule_matmul, ANY_COUNT, 0, 0},
    [OP_CONV] = {rule_conv, 9, 0, 0},
    [OP_CONV_TRANSPOSE] = {rule_conv_transpose, 9, 0, 0},
    [OP_CONV_WEIGHT_GRAD] = {rule_conv_weight_grad, 9, 0, 0},
    [OP_MAX_POOL] = {rule_max_pool, 10, 0, 0},
    [OP_ARGMAX_POOL] = {rule_max_pool, 10, 0, 0},
    [OP_AVG_POOL] = {rule_avg_pool, 10, 0, 0},
    [OP_ADAPTIVE_POOL] = {rule_adaptive_pool, 2, 0, 0},
    [OP_RESIZE] = {rule_resize, 4, 2, 0},
    [OP_MAX_POOL_GRAD] = {rule_max_pool_grad, 10, 0, 0},
    [OP_POOL_TRANSPOSE] = {rule_pool_transpose, TRANSPOSE_ATTRS, 2, 0},
    [OP_LAYER_NORM] = {rule_last_axis_norm, 0, 1, 0},
    [OP_RMS_NORM] = {rule_last_axis_norm, 0, 1, 0},
    [OP_GROUP_NORM] = {rule_group_norm, 1, 1, 0},
    [OP_CHANNEL_MOMENTS] = {rule_channel_moments, 0, 0, 0},
    [OP_CHANNEL_AFFINE] = {rule_channel_affine, 0, 0, 0},
    [OP_ATTENTION] = {rule_attention, 1, 1, 0},
    [OP_SOFTMAX_GRAD] = {rule_softmax_grad, 1, 0, 0},
    [OP_NORM_GRAD] = {rule_norm_grad, 2, 1, 0},
    [OP_ATTENTION_GRAD] = {rule_attention_grad, 2, 1, 0},
    [OP_ARGSORT] = {rule_argsort, 2, 0, 0},
    [OP_NMS] = {rule_nms, 0, 1, 0},
    [OP_SEGMENT_IDS] = {rule_segment_ids, 1, 0, 0},
    [OP_SEGMENT_REDUCE] = {rule_segment_reduce, 1, 0, 0},
    [OP_SEGMENT_SCAN] = {rule_segment_scan, 2, 0, 0},
    [OP_SEGMENT_ARGSORT] = {rule_segment_argsort, 1, 0, 0},
    [OP_SEGMENT_MATMUL] = {rule_segment_matmul, 3, 0, 0},
    [OP_SEGMENT_ATTENTION] = {rule_segment_attention, 2, 1, 0},
    [OP_SEGMENT_ATTENTION_GRAD] = {rule_segment_attention_grad, 3, 1, 0},
    [OP_GUARD] = {rule_guard, 1, 0, 0},
    [OP_BIND] = {rule_bind, 1, 0, 0},
    [OP_HOST] = {rule_made_elsewhere, 1, 0, 0},
    [OP_IF] = {rule_if, ANY_COUNT, 0, 2},
    [OP_WHILE] = {rule_while, ANY_COUNT, 0, 1},
    [OP_RESULT] = {rule_result, 1, 0, 0},
    [OP_FUSED] = {rule_fused, 0, 0, 1},
    [OP_BYPRODUCT] = {rule_byproduct, 1, 0, 0},
};

shape_rule shape_rule_for(opcode op) {
    return by_operator[op].apply ? by_operator[op] : by_family[op_table[op].family];
}

static void append_operands(const rule *r, text *out) {
    enum { SHOWN_MAX = 6 };
    for (int i = 0; i < r->is->operand_count && i < SHOWN_MAX; i++) {
        text_append(out, "%s", i == 0 ? ", given " : ", ");
        type_describe(r->sizes, *operand_type(r, i), out);
    }
    if (r->is->operand_count > SHOWN_MAX)
        text_append(out, " and %d more", r->is->operand_count - SHOWN_MAX);
}

bool reject(rule *r, const char *format, ...) {
    text reason = {0};
    va_list arguments;
    va_start(arguments, format);
    for (const char *c = format; *c; c++) {
        if (*c != '%')
            text_append(&reason, "%c", *c);
        else if (*++c == 'd')
            text_append(&reason, "%d", va_arg(arguments, int));
        else if (*c == 's')
            text_append(&reason, "%s", va_arg(arguments, const char *));
        else if (*c == 'D')
            size_describe(r->sizes, va_arg(arguments, dim), &reason);
        else
            type_describe(r->sizes, *va_arg(arguments, const type *), &reason);
    }
    va_end(arguments);

    /* After a failure in the arithmetic of sizes, whatever the rule concluded means nothing. */
    status code = sizes_take_error(r->sizes);
    if (code != RUSH_OK) {
        text_free(&reason);
        text_append(&reason, "%s", status_message());
    }
    append_operands(r, &reason);
    if (text_status(&reason) != RUSH_OK)
        graph_fail(r->graph, RUSH_NO_MEMORY, "%s", status_message());
    graph_fail(r->graph, code == RUSH_OK ? RUSH_INVALID : code, "%s: %s", op_table[r->is->op].name,
               text_chars(&reason));
    text_free(&reason);
    return false;
}

bool same_type(rule *r, const type *a, const type *b) {
    bool equal = a->dtype == b->dtype && a->rank == b->rank;
    for (int axis = 0; equal && axis < a->rank; axis++)
        equal = same(r, a->shape[axis], b->shape[axis]);
    return equal;
}

bool broadcasts_to(rule *r, const type *from, int rank, const dim *shape) {
    bool fits = from->rank <= rank;
    for (int axis = 0; fits && axis < from->rank; axis++) {
        dim size = size_simplify(r->sizes, from->shape[axis]);
        fits = size == 1 || same(r, size, shape[rank - from->rank + axis]);
    }
    return fits;
}

bool need_dtype(rule *r, int first, int last) {
    r->dtype = operand_type(r, first)->dtype;
    for (int i = first + 1; i <= last; i++) {
        if (operand_type(r, i)->dtype != r->dtype)
            return reject(r, "the dtypes differ");
    }
    if (!(op_table[r->is->op].dtypes & 1U << r->dtype))
        return reject(r, "it is not defined for %s", dtype_name(r->dtype));
    return true;
}

bool need_exact_dtype(rule *r, int index, dtype t, const char *role) {
    return operand_type(r, index)->dtype == t || reject(r, "%s must be %s", role, dtype_name(t));
}

bool need_rank(rule *r, int index, int least, int most) {
    int rank = operand_type(r, index)->rank;
    if (rank >= least && rank <= most)
        return true;
    return reject(r, "operand %d must have rank %d%s", index, least,
                  most > least ? " or more" : "");
}

bool need_scalar(rule *r, int index, dtype t, const char *role) {
    if (operand_type(r, index)->dtype == t && operand_type(r, index)->rank == 0)
        return true;
    return reject(r, "%s must be a scalar of %s", role, dtype_name(t));
}

bool need_number(rule *r, int attr, int64_t least, int64_t most, const char *role) {
    dim d = r->attrs[attr];
    if (!dim_is_number(d))
        return reject(r, "%s must be a number, not %D", role, d);
    if (d < least || d > most)
        return reject(r, "%s is %D, outside the range %D to %D", role, d, least, most);
    return true;
}

bool need_at_least(rule *r, dim d, int64_t least, const char *role) {
    return at_most(r, least, d) || reject(r, "%s is %D, and must be at least %D", role, d, least);
}

bool need_axis(rule *r, int attr) {
    return need_rank(r, 0, 1, RANK_MAX) &&
           need_number(r, attr, 0, operand_type(r, 0)->rank - 1, "the axis");
}

bool shape_from_attrs(rule *r, int first) {
    if (r->is->attr_count - first > RANK_MAX)
        return reject(r, "the result would have more than %d axes", RANK_MAX);
    r->rank = r->is->attr_count - first;
    for (int axis = 0; axis < r->rank; axis++) {
        r->shape[axis] = r->attrs[first + axis];
        if (!need_at_least(r, r->shape[axis], 0, "a size"))
            return false;
    }
    return true;
}

bool broadcast_with(rule *r, int index, int skipped) {
    int rank = operand_type(r, index)->rank - skipped;
    int added = rank - r->rank;
    if (added > 0) {
        for (int axis = rank - 1; axis >= 0; axis--)
            r->shape[axis] = axis >= added ? r->shape[axis - added] : 1;
        r->rank = rank;
    }
    for (int axis = 0; axis < rank; axis++) {
        dim *merged = &r->shape[r->rank - rank + axis];
        dim size = operand_size(r, index, axis);
        if (*merged == 1)
            *merged = size;
        else if (size != 1 && !same(r, *merged, size))
            return reject(r, "sizes %D and %D do not broadcast", *merged, size);
    }
    return true;
}

void take_shape(rule *r, const type *t) {
    r->rank = t->rank;
    for (int axis = 0; axis < t->rank; axis++)
        r->shape[axis] = size_simplify(r->sizes, t->shape[axis]);
}
