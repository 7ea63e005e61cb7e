/* Which batching rule each operator has. */
#include "passes/batch/rules.h"

/* The walk gives inputs and results their values, constants are shared, and nothing is fused yet.
 */
static bool batch_never(batcher *b, value n, const batched *in, batched *out) {
    (void)in;
    (void)out;
    graph_fail(b->to, RUSH_INVALID, "batch: %s is not batched by a rule", op_table[n->is.op].name);
    return true;
}

static batch_rule *const by_family[FAMILY_COUNT] = {
    [FAMILY_ELEMENTWISE] = batch_elementwise,
};

static batch_rule *const by_operator[OP_COUNT] = {
    [OP_INPUT] = batch_never,
    [OP_CONSTANT] = batch_never,
    [OP_IOTA] = batch_iota,
    [OP_DETACH] = batch_detach,

    [OP_SUM] = batch_reduce,
    [OP_PROD] = batch_reduce,
    [OP_AMAX] = batch_reduce,
    [OP_AMIN] = batch_reduce,
    [OP_ARGMAX] = batch_arg_reduce,
    [OP_ARGMIN] = batch_arg_reduce,
    [OP_CUMSUM] = batch_scan,
    [OP_CUMPROD] = batch_scan,

    [OP_RESHAPE] = batch_reshape,
    [OP_PERMUTE] = batch_permute,
    [OP_EXPAND] = batch_expand,
    [OP_SLICE] = batch_slice,

    [OP_CONCAT] = batch_concat,
    [OP_PAD] = batch_pad,
    [OP_UPDATE] = batch_update,
    [OP_WRAP_INDEX] = batch_wrap_index,
    [OP_CHECK_INDEX] = batch_check_index,
    [OP_TAKE] = batch_take,
    [OP_GATHER] = batch_gather,
    [OP_SCATTER] = batch_scatter,
    [OP_NONZERO] = batch_nonzero,

    [OP_MATMUL] = batch_matmul,
    [OP_ATTENTION] = batch_attention,
    [OP_ATTENTION_GRAD] = batch_attention_grad,

    [OP_CONV] = batch_conv,
    [OP_CONV_TRANSPOSE] = batch_conv,
    [OP_CONV_WEIGHT_GRAD] = batch_conv_weight_grad,
    [OP_MAX_POOL] = batch_max_pool,
    [OP_ARGMAX_POOL] = batch_max_pool,
    [OP_MAX_POOL_GRAD] = batch_max_pool_grad,
    [OP_AVG_POOL] = batch_blend,
    [OP_ADAPTIVE_POOL] = batch_blend,
    [OP_RESIZE] = batch_blend,
    [OP_POOL_TRANSPOSE] = batch_blend,

    [OP_SOFTMAX] = batch_softmax,
    [OP_LOG_SOFTMAX] = batch_softmax,
    [OP_SOFTMAX_GRAD] = batch_softmax_grad,
    [OP_LAYER_NORM] = batch_row_norm,
    [OP_RMS_NORM] = batch_row_norm,
    [OP_NORM_GRAD] = batch_norm_grad,
    [OP_GROUP_NORM] = batch_group_norm,
    [OP_CHANNEL_MOMENTS] = batch_channel_moments,
    [OP_CHANNEL_AFFINE] = batch_channel_affine,

    [OP_ARGSORT] = batch_argsort,
    [OP_NMS] = batch_nms,

    [OP_SEGMENT_IDS] = batch_segment_ids,
    [OP_SEGMENT_REDUCE] = batch_within_segments,
    [OP_SEGMENT_SCAN] = batch_within_segments,
    [OP_SEGMENT_ARGSORT] = batch_within_segments,
    [OP_SEGMENT_MATMUL] = batch_segment_product,
    [OP_SEGMENT_ATTENTION] = batch_segment_product,
    [OP_SEGMENT_ATTENTION_GRAD] = batch_segment_product,

    [OP_UNIFORM] = batch_random,
    [OP_NORMAL] = batch_random,

    [OP_GUARD] = batch_guard,
    [OP_BIND] = batch_bind,
    [OP_HOST] = batch_host,
    [OP_IF] = batch_if,
    [OP_WHILE] = batch_while,
    [OP_RESULT] = batch_never,
    [OP_FUSED] = batch_never,
    [OP_BYPRODUCT] = batch_never,
};

batch_rule *batch_rule_for(opcode op) {
    return by_operator[op] ? by_operator[op] : by_family[op_table[op].family];
}
