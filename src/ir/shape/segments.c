/* Shape rules of the operators over segments of rows. */
#include "ir/shape/rule.h"

static bool need_offsets(rule *r, int index) {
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

bool rule_segment_matmul(rule *r) {
    if (!need_dtype(r, 0, 1) || !need_rank(r, 0, 4, 4) || !need_rank(r, 1, 4, 4) ||
        !need_number(r, PRODUCT_TRANSPOSE_A, 0, 1, "a transpose flag") ||
        !need_number(r, PRODUCT_TRANSPOSE_B, 0, 1, "a transpose flag") ||
        !need_exact_dtype(r, 2, RUSH_I64, "sizes") || !need_rank(r, 2, 1, 1))
        return false;
    if (!same_type(r, operand_type(r, 2), operand_type(r, 3)) ||
        !same_type(r, operand_type(r, 2), operand_type(r, 4)))
        return reject(r, "the three lists of sizes differ in type");
    const int a = (int)r->attrs[PRODUCT_TRANSPOSE_A];
    const int b = (int)r->attrs[PRODUCT_TRANSPOSE_B];
    if (!same(r, operand_size(r, 0, 1), operand_size(r, 1, 1)))
        return reject(r, "the heads differ");
    if (!same(r, operand_size(r, 0, 3 - a), operand_size(r, 1, 2 + b)))
        return reject(r, "inner sizes differ");
    r->shape[0] = r->attrs[PRODUCT_ROWS];
    r->shape[2] = operand_size(r, 0, 2 + a);
    r->shape[3] = operand_size(r, 1, 3 - b);
    return need_at_least(r, r->shape[0], 0, "the count of rows");
}

enum { ROWS, HEADS, FEATURES, HEAD_RANK };

static bool need_pairs(rule *r, int index, const char *role) {
    if (!need_rank(r, index, 2, 2))
        return false;
    const dim heads = operand_size(r, index, HEADS);
    return (same(r, operand_size(r, index, ROWS), r->attrs[SEGMENT_PAIRS]) &&
            (heads == 1 || same(r, heads, r->shape[HEADS]))) ||
           reject(r, "%s must have %D rows, and 1 or %D columns", role, r->attrs[SEGMENT_PAIRS],
                  r->shape[HEADS]);
}

static bool need_pair_masks(rule *r, int query) {
    const int mask = query + SEGMENT_MASK;
    const int kept = query + SEGMENT_KEPT;
    if (r->is->operand_count == mask)
        return true;
    if (operand_type(r, mask)->dtype != RUSH_BOOL && operand_type(r, mask)->dtype != r->dtype)
        return reject(r, "the mask must be bool or %s", dtype_name(r->dtype));
    return need_pairs(r, mask, "the mask") &&
           (r->is->operand_count == kept || (need_exact_dtype(r, kept, RUSH_BOOL, "what is kept") &&
                                             need_pairs(r, kept, "what is kept")));
}

/* The operands start at `query`. Leaves the type of the result. */
static bool need_segment_attention(rule *r, int query) {
    const int key = query + ATTENTION_KEY;
    const int values = query + ATTENTION_VALUE;
    const int offsets = query + SEGMENT_QUERY_OFFSETS;
    if (!need_dtype(r, 0, values) || !need_rank(r, query, HEAD_RANK, HEAD_RANK) ||
        !need_rank(r, key, HEAD_RANK, HEAD_RANK) || !need_rank(r, values, HEAD_RANK, HEAD_RANK) ||
        !need_offsets(r, offsets) || !need_number(r, ATTENTION_CAUSAL, 0, 1, "the causal flag") ||
        !need_at_least(r, r->attrs[SEGMENT_PAIRS], 0, "the count of pairs"))
        return false;
    if (!same_type(r, operand_type(r, offsets), operand_type(r, query + SEGMENT_KEY_OFFSETS)))
        return reject(r, "the two lists of offsets differ in type");
    const dim heads = operand_size(r, query, HEADS);
    const dim groups = operand_size(r, key, HEADS);
    if (!same(r, operand_size(r, query, FEATURES), operand_size(r, key, FEATURES)))
        return reject(r, "the queries and the keys differ in their features");
    if (!same(r, operand_size(r, key, ROWS), operand_size(r, values, ROWS)) ||
        !same(r, groups, operand_size(r, values, HEADS)))
        return reject(r, "the keys and the values differ in their rows or heads");
    if (!need_head_groups(r, heads, groups))
        return false;
    take_shape(r, operand_type(r, query));
    r->shape[FEATURES] = operand_size(r, values, FEATURES);
    return need_pair_masks(r, query);
}

bool rule_segment_attention(rule *r) {
    return need_segment_attention(r, 0);
}

bool rule_segment_attention_grad(rule *r) {
    if (!need_segment_attention(r, 1) ||
        !need_number(r, SEGMENT_GRAD_SCORES, 0, 1, "the scores flag"))
        return false;
    const type result = {r->dtype, HEAD_RANK, r->shape};
    if (!same_type(r, operand_type(r, 0), &result))
        return reject(r, "the gradient must be %T", &result);
    dim count =
        r->attrs[SEGMENT_GRAD_SCORES] ? times(r, r->shape[HEADS], r->attrs[SEGMENT_PAIRS]) : 0;
    for (int i = 1 + ATTENTION_QUERY; i <= 1 + ATTENTION_VALUE; i++) {
        const dim row = times(r, operand_size(r, i, HEADS), operand_size(r, i, FEATURES));
        count = plus(r, count, times(r, operand_size(r, i, ROWS), row));
    }
    r->rank = 1;
    r->shape[0] = count;
    return true;
}
