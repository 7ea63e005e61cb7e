/* Which gradient rule each operator has. */
#include "passes/grad/rule.h"

static const gradient_rule rules[OP_COUNT] = {
    [OP_INPUT] = {.apply = grad_none},
    [OP_CONSTANT] = {.apply = grad_none},
    [OP_IOTA] = {.apply = grad_none},

    [OP_CAST] = {.apply = grad_identity},
    [OP_COPY] = {.apply = grad_identity},
    [OP_DETACH] = {.apply = grad_detach},
    [OP_NEG] = {.apply = grad_neg},
    [OP_RELU] = {.apply = grad_relu},
    [OP_ABS] = {.apply = grad_abs},
    [OP_NOT] = {.apply = grad_none},
    [OP_FLOOR] = {.apply = grad_step},
    [OP_CEIL] = {.apply = grad_step},
    [OP_TRUNC] = {.apply = grad_step},
    [OP_ROUND] = {.apply = grad_step},
    [OP_SQRT] = {.apply = grad_sqrt, .wide = true},
    [OP_EXP] = {.apply = grad_exp},
    [OP_EXPM1] = {.apply = grad_expm1, .wide = true},
    [OP_LOG] = {.apply = grad_log},
    [OP_LOG1P] = {.apply = grad_log1p, .wide = true},
    [OP_SIN] = {.apply = grad_sin, .wide = true},
    [OP_COS] = {.apply = grad_cos, .wide = true},
    [OP_TANH] = {.apply = grad_tanh, .wide = true},
    [OP_ERF] = {.apply = grad_erf, .wide = true},
    [OP_SIGMOID] = {.apply = grad_sigmoid, .wide = true},
    [OP_SILU] = {.apply = grad_activation, .wide = true},
    [OP_GELU] = {.apply = grad_activation, .wide = true},
    [OP_GELU_TANH] = {.apply = grad_activation, .wide = true},
    [OP_SILU_SLOPE] = {.apply = grad_silu_slope, .wide = true},
    [OP_GELU_SLOPE] = {.apply = grad_gelu_slope, .wide = true},
    [OP_GELU_TANH_SLOPE] = {.apply = grad_gelu_tanh_slope, .wide = true},
    [OP_ADD] = {.apply = grad_add},
    [OP_SUB] = {.apply = grad_sub},
    [OP_MUL] = {.apply = grad_mul},
    [OP_DIV] = {.apply = grad_div, .wide = true},
    [OP_FLOOR_DIV] = {.apply = grad_step},
    [OP_REM] = {.apply = grad_rem},
    [OP_MOD] = {.apply = grad_mod},
    [OP_POW] = {.apply = grad_pow, .wide = true},
    [OP_ATAN2] = {.apply = grad_atan2, .wide = true},
    [OP_LOG_GAMMA] = {.apply = grad_log_gamma, .wide = true},
    [OP_COPYSIGN] = {.apply = grad_copysign},
    [OP_TANH_GRAD] = {.apply = grad_tanh_grad, .wide = true},
    [OP_MIN] = {.apply = grad_min},
    [OP_MAX] = {.apply = grad_max},
    [OP_AND] = {.apply = grad_none},
    [OP_OR] = {.apply = grad_none},
    [OP_XOR] = {.apply = grad_none},
    [OP_SHIFT_LEFT] = {.apply = grad_none},
    [OP_SHIFT_RIGHT] = {.apply = grad_none},
    [OP_EQ] = {.apply = grad_none},
    [OP_NE] = {.apply = grad_none},
    [OP_LT] = {.apply = grad_none},
    [OP_LE] = {.apply = grad_none},
    [OP_WHERE] = {.apply = grad_where},

    [OP_SUM] = {.apply = grad_sum},
    [OP_PROD] = {.apply = grad_prod, .wide = true},
    [OP_AMAX] = {.apply = grad_extreme, .wide = true},
    [OP_AMIN] = {.apply = grad_extreme, .wide = true},
    [OP_ARGMAX] = {.apply = grad_none},
    [OP_ARGMIN] = {.apply = grad_none},
    [OP_CUMSUM] = {.apply = grad_cumsum},
    [OP_CUMPROD] = {.apply = grad_cumprod, .wide = true},

    [OP_RESHAPE] = {.apply = grad_reshape},
    [OP_PERMUTE] = {.apply = grad_permute},
    [OP_EXPAND] = {.apply = grad_identity},
    [OP_SLICE] = {.deferred = true},

    [OP_CONCAT] = {.apply = grad_concat},
    [OP_PAD] = {.apply = grad_pad},
    [OP_UPDATE] = {.apply = grad_update},
    [OP_WRAP_INDEX] = {.apply = grad_none},
    [OP_CHECK_INDEX] = {.apply = grad_none},
    [OP_TAKE] = {.apply = grad_take},
    [OP_GATHER] = {.apply = grad_gather},
    [OP_SCATTER] = {.apply = grad_scatter},
    [OP_NONZERO] = {.apply = grad_none},

    [OP_MATMUL] = {.apply = grad_matmul},

    [OP_CONV] = {.apply = grad_conv},
    [OP_CONV_TRANSPOSE] = {.apply = grad_conv_transpose},
    [OP_CONV_WEIGHT_GRAD] = {.apply = grad_conv_weight_grad},

    [OP_MAX_POOL] = {.apply = grad_max_pool},
    [OP_ARGMAX_POOL] = {.apply = grad_none},
    [OP_AVG_POOL] = {.apply = grad_linear_pool},
    [OP_ADAPTIVE_POOL] = {.apply = grad_linear_pool},
    [OP_RESIZE] = {.apply = grad_linear_pool},
    [OP_MAX_POOL_GRAD] = {.apply = grad_max_pool_grad},
    [OP_POOL_TRANSPOSE] = {.apply = grad_pool_transpose},

    [OP_CHANNEL_MOMENTS] = {.apply = grad_channel_moments, .wide = true},
    [OP_CHANNEL_AFFINE] = {.apply = grad_channel_affine, .wide = true},

    [OP_SOFTMAX] = {.apply = grad_softmax, .wide = true},
    [OP_LOG_SOFTMAX] = {.apply = grad_log_softmax, .wide = true},
    [OP_LAYER_NORM] = {.apply = grad_row_norm, .wide = true},
    [OP_RMS_NORM] = {.apply = grad_row_norm, .wide = true},
    [OP_GROUP_NORM] = {.apply = grad_group_norm, .wide = true},
    [OP_ATTENTION] = {.apply = grad_attention, .wide = true},
    [OP_SOFTMAX_GRAD] = {.apply = grad_softmax_grad},
    [OP_NORM_GRAD] = {.apply = grad_norm_grad},
    [OP_ATTENTION_GRAD] = {.apply = grad_attention_grad},

    [OP_ARGSORT] = {.apply = grad_none},
    [OP_NMS] = {.apply = grad_none},

    [OP_SEGMENT_IDS] = {.apply = grad_none},
    [OP_SEGMENT_REDUCE] = {.apply = grad_segment_reduce, .wide = true},
    [OP_SEGMENT_SCAN] = {.apply = grad_segment_scan, .wide = true},
    [OP_SEGMENT_ARGSORT] = {.apply = grad_none},
    [OP_SEGMENT_MATMUL] = {.apply = grad_segment_matmul},
    [OP_SEGMENT_ATTENTION] = {.apply = grad_segment_attention},
    [OP_SEGMENT_ATTENTION_GRAD] = {.apply = grad_segment_attention_grad},

    [OP_UNIFORM] = {.apply = grad_none},
    [OP_NORMAL] = {.apply = grad_none},

    [OP_GUARD] = {.apply = grad_none},
    [OP_BIND] = {.apply = grad_none},
    [OP_HOST] = {.apply = grad_none},
    [OP_IF] = {.apply = grad_if},
    [OP_WHILE] = {.apply = grad_while},
    [OP_RESULT] = {.deferred = true},
    [OP_FUSED] = {.apply = grad_fused},
    [OP_BYPRODUCT] = {.deferred = true},
};

gradient_rule gradient_rule_for(opcode op) {
    return rules[op];
}

void grad_none(graph *g, const pullback *p) {
    (void)g;
    (void)p;
}

bool gradient_passes(value n, int operand) {
    value x = n->is.operands[operand];
    if (rules[n->is.op].apply == grad_none || (n->is.op == OP_DETACH && operand == 0))
        return false;
    return (!value_is_tensor(n) || dtype_is_float(n->type.dtype)) &&
           (!value_is_tensor(x) || dtype_is_float(x->type.dtype));
}
