/* Shape rules of attention and its gradient. */
#include "ir/shape/rule.h"

bool need_head_groups(rule *r, dim heads, dim groups) {
    if (heads != groups && !(at_most(r, 1, groups) && divides(r, groups, heads)))
        return reject(r, "%D key heads do not divide %D query heads", groups, heads);
    return true;
}

static bool need_match(rule *r, int first, int second, int axis, const char *what) {
    return same(r, operand_size(r, first, axis), operand_size(r, second, axis)) ||
           reject(r, "operands %d and %d differ in their %s", first, second, what);
}

static bool need_over_scores(rule *r, int index, dim keys, const char *role) {
    const type *given = operand_type(r, index);
    dim scores[] = {r->shape[AXIS_BATCH], r->shape[AXIS_HEADS], r->shape[AXIS_POSITIONS], keys};
    return broadcasts_to(r, given, ATTENTION_RANK, scores) ||
           reject(r, "%s does not broadcast to %T", role,
                  &(type){given->dtype, ATTENTION_RANK, scores});
}

static bool need_masks(rule *r, int query) {
    const int mask = query + ATTENTION_MASK;
    const int kept = query + ATTENTION_KEPT;
    const dim keys = operand_size(r, query + ATTENTION_KEY, AXIS_POSITIONS);
    if (r->is->operand_count == mask)
        return true;
    if (operand_type(r, mask)->dtype != RUSH_BOOL && operand_type(r, mask)->dtype != r->dtype)
        return reject(r, "the mask must be bool or %s", dtype_name(r->dtype));
    if (!need_over_scores(r, mask, keys, "the mask"))
        return false;
    return r->is->operand_count == kept || (need_exact_dtype(r, kept, RUSH_BOOL, "what is kept") &&
                                            need_over_scores(r, kept, keys, "what is kept"));
}

/* Attention's operands start at `query`. Leaves the type of its result. */
static bool need_attention(rule *r, int query) {
    const int key = query + ATTENTION_KEY;
    const int values = query + ATTENTION_VALUE;
    for (int i = query; i <= values; i++) {
        if (!need_rank(r, i, ATTENTION_RANK, ATTENTION_RANK))
            return false;
    }
    if (!need_dtype(r, query, values) ||
        !need_number(r, ATTENTION_CAUSAL, 0, 1, "the causal flag") ||
        !need_match(r, query, key, AXIS_BATCH, "batch") ||
        !need_match(r, key, values, AXIS_BATCH, "batch") ||
        !need_match(r, query, key, AXIS_FEATURES, "features") ||
        !need_match(r, key, values, AXIS_HEADS, "heads") ||
        !need_match(r, key, values, AXIS_POSITIONS, "positions"))
        return false;
    dim heads = operand_size(r, query, AXIS_HEADS);
    dim groups = operand_size(r, key, AXIS_HEADS);
    if (!need_head_groups(r, heads, groups))
        return false;
    take_shape(r, operand_type(r, query));
    r->shape[AXIS_FEATURES] = operand_size(r, values, AXIS_FEATURES);
    return need_masks(r, query);
}

bool rule_attention(rule *r) {
    return need_attention(r, 0);
}

/* Of all an operand's axes but the last. */
static dim row_count(rule *r, int index) {
    dim heads = times(r, operand_size(r, index, AXIS_BATCH), operand_size(r, index, AXIS_HEADS));
    return times(r, heads, operand_size(r, index, AXIS_POSITIONS));
}

bool rule_attention_grad(rule *r) {
    if (!need_attention(r, 1) || !need_number(r, ATTENTION_GRAD_SCORES, 0, 1, "the scores flag"))
        return false;
    const type result = {r->dtype, ATTENTION_RANK, r->shape};
    if (!same_type(r, operand_type(r, 0), &result))
        return reject(r, "the gradient must be %T", &result);
    dim count = 0;
    for (int i = 1 + ATTENTION_QUERY; i <= 1 + ATTENTION_VALUE; i++)
        count = plus(r, count, times(r, row_count(r, i), operand_size(r, i, AXIS_FEATURES)));
    if (r->attrs[ATTENTION_GRAD_SCORES]) {
        dim keys = operand_size(r, 1 + ATTENTION_KEY, AXIS_POSITIONS);
        count = plus(r, count, times(r, row_count(r, 0), keys));
    }
    r->rank = 1;
    r->shape[0] = count;
    return true;
}
