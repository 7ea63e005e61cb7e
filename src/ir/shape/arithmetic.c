/* Shape rules of the operators that make, map, reduce, scan and sort elements. */
#include "ir/shape/rule.h"

bool rule_made_elsewhere(rule *r) {
    return reject(r, "it has a function of its own, and cannot be emitted");
}

bool rule_iota(rule *r) {
    r->dtype = RUSH_I64;
    r->rank = 1;
    r->shape[0] = r->attrs[0];
    return need_at_least(r, r->attrs[0], 0, "the length");
}

bool rule_elementwise(rule *r) {
    int last = r->is->operand_count - 1;
    if (!need_dtype(r, 0, last) || (last > 0 && !broadcast_with(r, last, 0)))
        return false;
    if (op_has(r->is->op, OP_COMPARES))
        r->dtype = RUSH_BOOL;
    return true;
}

bool rule_cast(rule *r) {
    if (!need_number(r, 0, 0, DTYPE_COUNT - 1, "the dtype"))
        return false;
    r->dtype = (dtype)r->attrs[0];
    return true;
}

bool rule_detach(rule *r) {
    return same_type(r, operand_type(r, 0), operand_type(r, r->is->operand_count - 1)) ||
           reject(r, "the types differ");
}

bool rule_where(rule *r) {
    return need_exact_dtype(r, 0, RUSH_BOOL, "the condition") && need_dtype(r, 1, 2) &&
           broadcast_with(r, 1, 0) && broadcast_with(r, 2, 0);
}

bool rule_reduce(rule *r) {
    for (int i = 0; i < r->is->attr_count; i++) {
        if (!need_axis(r, i))
            return false;
        if (i > 0 && r->attrs[i] <= r->attrs[i - 1])
            return reject(r, "the axes must ascend");
        r->shape[r->attrs[i]] = 1;
    }
    return need_dtype(r, 0, 0);
}

bool rule_arg_reduce(rule *r) {
    if (!rule_reduce(r))
        return false;
    r->dtype = RUSH_I64;
    return need_at_least(r, operand_size(r, 0, (int)r->attrs[0]), 1, "the size of the axis");
}

bool rule_scan(rule *r) {
    return need_dtype(r, 0, 0) && need_axis(r, 0);
}

bool rule_argsort(rule *r) {
    dim kept = r->attrs[0];
    if (!need_rank(r, 0, 1, RANK_MAX) || !need_number(r, 1, 0, 1, "the descending flag"))
        return false;
    if (!at_most(r, 0, kept) || !at_most(r, kept, operand_size(r, 0, -1)))
        return reject(r, "k is %D, out of range for the last axis", kept);
    r->dtype = RUSH_I64;
    r->shape[r->rank - 1] = kept;
    return true;
}

bool rule_nms(rule *r) {
    if (!need_dtype(r, 0, 0) || !need_rank(r, 0, 2, 2))
        return false;
    if (!same(r, r->shape[1], 4))
        return reject(r, "a box has 4 coordinates, not %D", r->shape[1]);
    r->dtype = RUSH_BOOL;
    r->rank = 1;
    const type groups = {RUSH_I64, 1, r->shape};
    return r->is->operand_count == 1 || same_type(r, operand_type(r, 1), &groups) ||
           reject(r, "the groups must be %T", &groups);
}

bool rule_random(rule *r) {
    if (r->is->attr_count < 2)
        return reject(r, "it needs a stream and a dtype");
    if (r->attrs[1] != RUSH_F32 && r->attrs[1] != RUSH_F64)
        return reject(r, "it draws only f32 and f64");
    r->dtype = (dtype)r->attrs[1];
    return need_scalar(r, 0, RUSH_I64, "the seed") && shape_from_attrs(r, 2);
}
