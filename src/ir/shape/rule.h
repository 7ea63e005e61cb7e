/* Shape rules: each checks one operator's operands and attributes, and works out its type. */
#ifndef RUSH_IR_SHAPE_RULE_H
#define RUSH_IR_SHAPE_RULE_H

#include "ir/graph.h"

/* One node being made. When its rule starts, the counts of operands, attributes and regions fit
 * the tables, the operands are the graph's, and the result has the first operand's type. */
typedef struct rule {
    graph *graph;
    sizes *sizes;
    const operation *is;
    dim *attrs; /* simplified; a rule may put them in a normal form */

    dtype dtype;
    int rank;
    dim shape[RANK_MAX];

    type *results; /* of a tuple, in the graph's memory */
    int result_count;
} rule;

enum { ANY_COUNT = -1 };

typedef struct shape_rule {
    /* False, with the error remembered, if the node is wrong. */
    bool (*apply)(rule *r);
    int attr_count; /* or ANY_COUNT */
    int real_count, region_count;
} shape_rule;

shape_rule shape_rule_for(opcode op);

/* Remembers "operator: reason, given types, in origin", and returns false. The format knows only
 * %d, %s, %D for a dim and %T for a pointer to a type. */
bool reject(rule *r, const char *format, ...);

static inline const type *operand_type(const rule *r, int index) {
    return &r->is->operands[index]->type;
}

/* A negative axis counts from the end. */
static inline dim operand_size(const rule *r, int index, int axis) {
    const type *t = operand_type(r, index);
    return size_simplify(r->sizes, t->shape[axis < 0 ? t->rank + axis : axis]);
}

static inline dim plus(rule *r, dim a, dim b) {
    return size_apply(r->sizes, SIZE_ADD, a, b);
}

static inline dim minus(rule *r, dim a, dim b) {
    return size_apply(r->sizes, SIZE_SUB, a, b);
}

static inline dim times(rule *r, dim a, dim b) {
    return size_apply(r->sizes, SIZE_MUL, a, b);
}

/* Tests of sizes, each of which may leave a guard. */
static inline bool at_most(rule *r, dim a, dim b) {
    return graph_decide(r->graph, size_apply(r->sizes, SIZE_LE, a, b));
}

static inline bool same(rule *r, dim a, dim b) {
    return a == b || graph_decide(r->graph, size_apply(r->sizes, SIZE_EQ, a, b));
}

static inline bool divides(rule *r, dim divisor, dim d) {
    return same(r, size_apply(r->sizes, SIZE_MOD, d, divisor), 0);
}

bool same_type(rule *r, const type *a, const type *b);

/* Whether `from` broadcasts to a shape. */
bool broadcasts_to(rule *r, const type *from, int rank, const dim *shape);

/* Each of these rejects the node if its check fails. */

/* The operands from `first` to `last` share a dtype that the operator allows: the result's. */
bool need_dtype(rule *r, int first, int last);
bool need_exact_dtype(rule *r, int index, dtype t, const char *role);
bool need_rank(rule *r, int index, int least, int most);
bool need_scalar(rule *r, int index, dtype t, const char *role);
bool need_number(rule *r, int attr, int64_t least, int64_t most, const char *role);
bool need_head_groups(rule *r, dim heads, dim groups);
bool need_at_least(rule *r, dim d, int64_t least, const char *role);

/* An attribute that names an axis of the first operand. */
bool need_axis(rule *r, int attr);

/* Takes the result's shape from the attributes, from `first` on. */
bool shape_from_attrs(rule *r, int first);

/* Broadcasts the result's shape with all but the last `skipped` axes of an operand. */
bool broadcast_with(rule *r, int index, int skipped);

void take_shape(rule *r, const type *t);

bool rule_made_elsewhere(rule *r);
bool rule_iota(rule *r);
bool rule_elementwise(rule *r);
bool rule_cast(rule *r);
bool rule_detach(rule *r);
bool rule_where(rule *r);
bool rule_reduce(rule *r);
bool rule_arg_reduce(rule *r);
bool rule_scan(rule *r);
bool rule_argsort(rule *r);
bool rule_nms(rule *r);
bool rule_random(rule *r);

bool rule_reshape(rule *r);
bool rule_permute(rule *r);
bool rule_expand(rule *r);
bool rule_slice(rule *r);
bool rule_concat(rule *r);
bool rule_pad(rule *r);
bool rule_update(rule *r);
bool rule_wrap_index(rule *r);
bool rule_check_index(rule *r);
bool rule_take(rule *r);
bool rule_gather(rule *r);
bool rule_scatter(rule *r);
bool rule_nonzero(rule *r);

bool rule_matmul(rule *r);
bool rule_conv(rule *r);
bool rule_conv_transpose(rule *r);
bool rule_conv_weight_grad(rule *r);
bool rule_max_pool(rule *r);
bool rule_avg_pool(rule *r);
bool rule_adaptive_pool(rule *r);
bool rule_resize(rule *r);
bool rule_max_pool_grad(rule *r);
bool rule_pool_transpose(rule *r);
bool rule_last_axis_norm(rule *r);
bool rule_group_norm(rule *r);
bool rule_softmax_grad(rule *r);
bool rule_norm_grad(rule *r);

bool rule_channel_moments(rule *r);
bool rule_channel_affine(rule *r);
bool rule_attention(rule *r);
bool rule_attention_grad(rule *r);

bool rule_segment_ids(rule *r);
bool rule_segment_reduce(rule *r);
bool rule_segment_scan(rule *r);
bool rule_segment_argsort(rule *r);
bool rule_segment_matmul(rule *r);
bool rule_segment_attention(rule *r);
bool rule_segment_attention_grad(rule *r);

bool rule_guard(rule *r);
bool rule_bind(rule *r);
bool rule_if(rule *r);
bool rule_while(rule *r);
bool rule_result(rule *r);
bool rule_fused(rule *r);
bool rule_byproduct(rule *r);

#endif
