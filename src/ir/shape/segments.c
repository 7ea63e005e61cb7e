/* Shape rules of the operators over segments of rows. */
#include "ir/shape/rule.h"

bool need_offsets(rule *r, int index) {
    return need_exact_dtype(r, index, RUSH_I64, "offsets") && need_rank(r, index, 1, 1) &&
           need_at_least(r, operand_size(r, index, 0), 1, "the count of offsets");
}

static bool need_rows(rule *r) {
    return need_dtype(r, 0, 0) && need_rank(r, 0, 1, RANK_MAX) && need_offsets(r, 1);
}

bool rule_segment_ids(rule *r) {
    return need_offsets(r, 0) && shape_from_attrs(r, 0);
}

bool rule_segment_reduce(rule *r) {
    if (!need_rows(r) || !need_number(r, SEGMENT_MODE, SCATTER_ADD, SCATTER_MAX, "the mode"))
        return false;
    if (r->dtype == RUSH_BOOL && r->attrs[SEGMENT_MODE] <= SCATTER_MUL)
        return reject(r, "sums and products are not defined for bool");
    r->shape[0] = minus(r, operand_size(r, 1, 0), 1);
    return true;
}

bool rule_segment_scan(rule *r) {
    return need_rows(r) && need_number(r, SEGMENT_MODE, SCATTER_ADD, SCATTER_MUL, "the mode") &&
           need_number(r, SEGMENT_REVERSE, 0, 1, "the reverse flag");
}

bool rule_segment_argsort(rule *r) {
    if (!need_rows(r) || !need_number(r, 0, 0, 1, "the descending flag"))
        return false;
    r->dtype = RUSH_I64;
    return true;
}
