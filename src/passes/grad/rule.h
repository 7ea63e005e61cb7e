/* Gradient rules: each turns the gradient of one node's result into those of its operands. */
#ifndef RUSH_PASSES_GRAD_RULE_H
#define RUSH_PASSES_GRAD_RULE_H

#include "passes/grad/emit.h"

/* One node, y = op(x...), on the way back. Its rule runs only if a gradient has reached y and some
 * operand wants one. A gradient that is NULL is zero because nothing depends on the value. */
typedef struct pullback {
    const operation *is;
    const value *x;
    value y;
    value dy;           /* of y's type; NULL for a tuple */
    const bool *wanted; /* by operand; false for all that are not float */

    /* By operand, and NULL at first. The rule may leave a gradient in any float dtype, and in any
     * shape that the operand broadcasts to: it is summed and cast to the operand's type afterwards.
     * One that is not wanted is ignored. */
    value *dx;

    const value *result_gradients; /* of a tuple, by result */
} pullback;

/* A rule reads the forward values that eager's formula saves and no others, since what it reads is
 * kept for the backward run. It may not test a symbolic size in a way that can fail. */
typedef void gradient_fn(graph *g, const pullback *p);

typedef struct gradient_rule {
    gradient_fn *apply;
    bool wide;     /* x, y and dy arrive as f32 if they are f16 or bf16 */
    bool deferred; /* no function: the walk collects all such parts of an operand, and joins them */
} gradient_rule;

gradient_rule gradient_rule_for(opcode op);

/* The rule of an operator through which no gradient passes. */
gradient_fn grad_none;

/* Whether a gradient of `n` can pass to that operand. */
bool gradient_passes(value n, int operand);

/* graph_gradients on arguments that are known to be right. An error stays in the builder. */
void emit_gradients(graph *g, const value *outputs, const value *seeds, int output_count,
                    const value *inputs, int input_count, value *gradients);

/* elementwise.c */
gradient_fn grad_identity, grad_detach, grad_step, grad_neg, grad_relu, grad_abs, grad_sqrt,
    grad_exp, grad_expm1, grad_log, grad_log1p, grad_sin, grad_cos, grad_tanh, grad_erf,
    grad_sigmoid, grad_activation, grad_silu_slope, grad_gelu_slope, grad_gelu_tanh_slope, grad_add,
    grad_sub, grad_mul, grad_div, grad_rem, grad_mod, grad_pow, grad_atan2, grad_log_gamma,
    grad_copysign, grad_tanh_grad, grad_min, grad_max, grad_where;

/* reduce.c */
gradient_fn grad_sum, grad_prod, grad_extreme, grad_cumsum, grad_cumprod, grad_segment_reduce,
    grad_segment_scan;

/* matmul.c, softmax.c, norms.c and attention.c */
gradient_fn grad_matmul, grad_softmax, grad_log_softmax, grad_softmax_grad, grad_row_norm,
    grad_group_norm, grad_norm_grad, grad_attention, grad_attention_grad;

/* segment_products.c */
gradient_fn grad_segment_matmul, grad_segment_attention, grad_segment_attention_grad;

/* The gradient of x, given that of y = softmax(x) or log_softmax(x). Both are f32 or f64. */
value emit_softmax_gradient(graph *g, value dy, value y, bool of_log);

/* movement.c */
gradient_fn grad_reshape, grad_permute, grad_concat, grad_pad, grad_update, grad_take, grad_gather,
    grad_scatter;

/* regions.c and loop.c */
gradient_fn grad_fused, grad_if, grad_while;

/* images.c */
gradient_fn grad_conv, grad_conv_transpose, grad_conv_weight_grad, grad_max_pool,
    grad_max_pool_grad, grad_linear_pool, grad_pool_transpose, grad_channel_moments,
    grad_channel_affine;

/* The gradient of `x`, given that of take(x, indices; axis). */
value emit_take_gradient(graph *g, type x, value indices, int axis, value dy);

#endif
