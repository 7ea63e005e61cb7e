/* Shape rules of matmul, convolution, pooling and the norms. */
#include "ir/shape/rule.h"

#include <math.h>
#include <string.h>

/* Images are [N, C, H, W]; `side` is 0 for the height and 1 for the width. */
enum { CHANNELS = 1, HEIGHT = 2, IMAGE_RANK = 4 };

static bool need_factors(rule *r) {
    const bool narrow = (r->is->op == OP_MATMUL || r->is->op == OP_CONV) &&
                        is_narrow_pair(operand_type(r, 0)->dtype, operand_type(r, 1)->dtype);
    return need_dtype(r, 0, narrow ? 0 : 1);
}

static bool need_narrowing(rule *r) {
    if (r->is->attr_count == 0)
        return true;
    if (r->is->attr_count > 1)
        return reject(r, "it takes at most one attribute");
    return need_exact_dtype(r, 1, RUSH_F32, "what it narrows") &&
           need_number(r, 0, 0, DTYPE_COUNT - 1, "the dtype") &&
           (is_narrow_pair(RUSH_F32, (dtype)r->attrs[0]) ||
            reject(r, "it narrows only to f16, bf16 or i8"));
}

bool rule_matmul(rule *r) {
    if (!need_factors(r) || !need_narrowing(r) || !need_rank(r, 0, 2, RANK_MAX) ||
        !need_rank(r, 1, 2, RANK_MAX))
        return false;
    if (!same(r, operand_size(r, 0, -1), operand_size(r, 1, -2)))
        return reject(r, "inner sizes differ");
    r->rank -= 2;
    if (!broadcast_with(r, 1, 2))
        return false;
    r->shape[r->rank++] = operand_size(r, 0, -2);
    r->shape[r->rank++] = operand_size(r, 1, -1);
    return true;
}

/* A pair of attributes that kernels multiply by sizes, so numbers among them are kept small. */
static bool need_pair(rule *r, int first, int64_t least, const char *role) {
    for (int attr = first; attr < first + 2; attr++) {
        bool fits = dim_is_number(r->attrs[attr]) ? need_number(r, attr, least, INT32_MAX, role)
                                                  : need_at_least(r, r->attrs[attr], least, role);
        if (!fits)
            return false;
    }
    return true;
}

/* The batch and the channels may be empty, but not the picture. */
static bool need_image(rule *r, int index) {
    return need_rank(r, index, IMAGE_RANK, IMAGE_RANK) &&
           need_at_least(r, operand_size(r, index, HEIGHT), 1, "a height") &&
           need_at_least(r, operand_size(r, index, HEIGHT + 1), 1, "a width");
}

static bool need_two_images(rule *r) {
    return need_factors(r) && need_image(r, 0) && need_image(r, 1) &&
           need_number(r, CONV_GROUPS, 1, INT32_MAX, "the count of groups") &&
           need_pair(r, CONV_STRIDE, 1, "a stride") &&
           need_pair(r, CONV_DILATION, 1, "a dilation") &&
           need_pair(r, CONV_BEFORE, 0, "a padding");
}

static bool need_convolution(rule *r) {
    if (!need_two_images(r))
        return false;
    /* Kernels see the padding after only in the result's size, so a symbolic one needs no guard. */
    for (int attr = CONV_AFTER; attr < CONV_AFTER + 2; attr++) {
        if (dim_is_number(r->attrs[attr]) &&
            !need_number(r, attr, -INT32_MAX, INT32_MAX, "a padding"))
            return false;
    }
    dim groups = r->attrs[CONV_GROUPS];
    return divides(r, groups, operand_size(r, 1, 0)) ||
           reject(r, "%D groups do not divide the weight's first axis", groups);
}

/* How many positions the dilated kernel covers. */
static dim kernel_extent(rule *r, int side) {
    dim gaps = minus(r, operand_size(r, 1, HEIGHT + side), 1);
    return plus(r, times(r, gaps, r->attrs[CONV_DILATION + side]), 1);
}

static dim total_padding(rule *r, int side) {
    return plus(r, r->attrs[CONV_BEFORE + side], r->attrs[CONV_AFTER + side]);
}

static bool need_channels(rule *r, dim expected) {
    return same(r, r->shape[CHANNELS], expected) ||
           reject(r, "the weight expects %D channels, not %D", expected, r->shape[CHANNELS]);
}

bool rule_conv(rule *r) {
    if (!need_convolution(r) ||
        !need_channels(r, times(r, operand_size(r, 1, 1), r->attrs[CONV_GROUPS])))
        return false;
    r->shape[CHANNELS] = operand_size(r, 1, 0);
    for (int side = 0; side < 2; side++) {
        dim padded = plus(r, r->shape[HEIGHT + side], total_padding(r, side));
        dim extent = kernel_extent(r, side);
        if (!at_most(r, extent, padded))
            return reject(r, "a kernel of extent %D exceeds the padded size %D", extent, padded);
        dim steps =
            size_apply(r->sizes, SIZE_DIV, minus(r, padded, extent), r->attrs[CONV_STRIDE + side]);
        r->shape[HEIGHT + side] = plus(r, steps, 1);
    }
    return true;
}

bool rule_conv_transpose(rule *r) {
    if (!need_convolution(r) || !need_channels(r, operand_size(r, 1, 0)))
        return false;
    r->shape[CHANNELS] = times(r, operand_size(r, 1, 1), r->attrs[CONV_GROUPS]);
    for (int side = 0; side < 2; side++) {
        dim *size = &r->shape[HEIGHT + side];
        dim last_start = times(r, minus(r, *size, 1), r->attrs[CONV_STRIDE + side]);
        dim full = plus(r, last_start, kernel_extent(r, side));
        *size = minus(r, full, total_padding(r, side));
        if (!need_at_least(r, *size, 1, "an output size"))
            return false;
    }
    return true;
}

bool rule_conv_weight_grad(rule *r) {
    if (!need_two_images(r) || !need_pair(r, CONV_WINDOW, 1, "a window"))
        return false;
    if (!same(r, operand_size(r, 0, 0), operand_size(r, 1, 0)))
        return reject(r, "the batches differ");
    dim groups = r->attrs[CONV_GROUPS];
    for (int i = 0; i < 2; i++) {
        dim channels = operand_size(r, i, CHANNELS);
        if (!divides(r, groups, channels))
            return reject(r, "%D groups do not divide %D channels", groups, channels);
    }
    r->shape[0] = operand_size(r, 1, CHANNELS);
    r->shape[CHANNELS] = size_apply(r->sizes, SIZE_DIV, r->shape[CHANNELS], groups);
    r->shape[HEIGHT] = r->attrs[CONV_WINDOW];
    r->shape[HEIGHT + 1] = r->attrs[CONV_WINDOW + 1];
    return true;
}

/* The rules of pools find their image in the result's shape, so that pool_transpose, which has no
 * such operand, can put one there. */
static bool need_output_pair(rule *r, int64_t least) {
    if (!need_dtype(r, 0, 0) || !need_rank(r, 0, IMAGE_RANK, IMAGE_RANK) ||
        !need_at_least(r, r->shape[HEIGHT], 1, "a height") ||
        !need_at_least(r, r->shape[HEIGHT + 1], 1, "a width"))
        return false;
    r->shape[HEIGHT] = r->attrs[POOL_OUTPUT];
    r->shape[HEIGHT + 1] = r->attrs[POOL_OUTPUT + 1];
    return need_at_least(r, r->shape[HEIGHT], least, "the output's height") &&
           need_at_least(r, r->shape[HEIGHT + 1], least, "the output's width");
}

static bool need_windows(rule *r) {
    const dim picture[] = {r->shape[HEIGHT], r->shape[HEIGHT + 1]};
    if (!need_output_pair(r, 1) || !need_pair(r, POOL_WINDOW, 1, "a window") ||
        !need_pair(r, POOL_STRIDE, 1, "a stride") || !need_pair(r, POOL_PADDING, 0, "a padding"))
        return false;
    for (int side = 0; side < 2; side++) {
        dim padding = r->attrs[POOL_PADDING + side];
        dim window = r->attrs[POOL_WINDOW + side];
        if (!at_most(r, times(r, padding, 2), window))
            return reject(r, "the padding %D exceeds half the window %D", padding, window);
        dim count = r->attrs[POOL_OUTPUT + side];
        dim start = minus(r, times(r, minus(r, count, 1), r->attrs[POOL_STRIDE + side]), padding);
        if (!at_most(r, plus(r, start, 1), picture[side]))
            return reject(r, "the last of %D windows starts outside the image", count);
    }
    return true;
}

bool rule_max_pool(rule *r) {
    if (!need_windows(r) || !need_pair(r, POOL_DILATION, 1, "a dilation"))
        return false;
    if (r->is->op == OP_ARGMAX_POOL)
        r->dtype = RUSH_I64;
    return true;
}

bool rule_avg_pool(rule *r) {
    return need_windows(r) && need_number(r, POOL_COUNT_PADDING, 0, 1, "the count_padding flag") &&
           need_number(r, POOL_DIVISOR, DIM_LOWEST, INT64_MAX, "the divisor");
}

bool rule_adaptive_pool(rule *r) {
    return need_output_pair(r, 0);
}

bool rule_resize(rule *r) {
    for (int side = 0; side < 2; side++) {
        if (!isfinite(r->is->reals[side]) || r->is->reals[side] < 0)
            return reject(r, "a scale must be finite, and not negative");
    }
    return need_output_pair(r, 1) &&
           need_number(r, RESIZE_MODE, RESIZE_NEAREST, RESIZE_CUBIC, "the mode") &&
           need_number(r, RESIZE_ALIGN_CORNERS, 0, 1, "the align_corners flag");
}

/* After a pool's rule: the operand is what that pool gives. */
static bool need_pooled(rule *r, int index) {
    type pooled = {r->dtype, IMAGE_RANK, r->shape};
    return same_type(r, operand_type(r, index), &pooled) || reject(r, "the pool gives %T", &pooled);
}

bool rule_max_pool_grad(rule *r) {
    if (!rule_max_pool(r) || !need_pooled(r, 1))
        return false;
    take_shape(r, operand_type(r, 0));
    return true;
}

bool rule_pool_transpose(rule *r) {
    if (!need_number(r, TRANSPOSE_KIND, LINEAR_AVG_POOL, LINEAR_RESIZE, "the kind of pool"))
        return false;
    const shape_rule pool =
        shape_rule_for(linear_pool_opcode((linear_pool)r->attrs[TRANSPOSE_KIND]));
    const dim *picture = &r->attrs[TRANSPOSE_IMAGE];
    memcpy(&r->shape[HEIGHT], picture, 2 * sizeof(dim));
    if (!pool.apply(r) || !need_pooled(r, 0))
        return false;
    memcpy(&r->shape[HEIGHT], picture, 2 * sizeof(dim));
    return true;
}

/* Every operand after the first is a vector of this length. */
static bool need_parameters(rule *r, dim length) {
    type expected = {r->dtype, 1, &length};
    for (int i = 1; i < r->is->operand_count; i++) {
        if (!same_type(r, operand_type(r, i), &expected))
            return reject(r, "the %s must be %T", i == 1 ? "weight" : "bias", &expected);
    }
    return true;
}

bool rule_last_axis_norm(rule *r) {
    return need_dtype(r, 0, 0) && need_rank(r, 0, 1, RANK_MAX) &&
           need_parameters(r, r->shape[r->rank - 1]);
}

bool rule_group_norm(rule *r) {
    if (!need_dtype(r, 0, 0) || !need_rank(r, 0, 2, RANK_MAX) ||
        !need_parameters(r, r->shape[CHANNELS]) ||
        !need_number(r, 0, 1, INT64_MAX, "the count of groups"))
        return false;
    return divides(r, r->attrs[0], r->shape[CHANNELS]) ||
           reject(r, "%D groups do not divide %D channels", r->attrs[0], r->shape[CHANNELS]);
}

bool rule_channel_moments(rule *r) {
    const int last = r->is->operand_count - 1;
    if (!need_dtype(r, 0, last) || !need_rank(r, 0, 2, RANK_MAX))
        return false;
    if (!same_type(r, operand_type(r, 0), operand_type(r, last)))
        return reject(r, "the shapes differ");
    r->rank = 2;
    r->shape[0] = 2 + last;
    return true;
}

bool rule_channel_affine(rule *r) {
    if (!need_dtype(r, 0, 0) || !need_rank(r, 0, 2, RANK_MAX))
        return false;
    type vector = {r->dtype, 1, &r->shape[CHANNELS]};
    for (int i = 1; i < r->is->operand_count; i++) {
        if (!same_type(r, operand_type(r, i), &vector))
            return reject(r, "the center, the scale and the shift must be %T", &vector);
    }
    return true;
}

/* The first operand is the gradient of something that has the second's type. */
static bool need_gradient_of_operand(rule *r) {
    return same_type(r, operand_type(r, 0), operand_type(r, 1)) ||
           reject(r, "the gradient must be %T", operand_type(r, 1));
}

bool rule_softmax_grad(rule *r) {
    return need_dtype(r, 0, 1) && need_rank(r, 0, 1, RANK_MAX) && need_gradient_of_operand(r) &&
           need_number(r, 0, 0, 1, "the log flag");
}

bool rule_norm_grad(rule *r) {
    if (!need_dtype(r, 0, 2) || !need_rank(r, 1, 2, 2) || !need_gradient_of_operand(r) ||
        !need_number(r, NORM_GRAD_CENTERED, 0, 1, "the centered flag") ||
        !need_number(r, NORM_GRAD_PARAMETERS, 0, 1, "the parameters flag"))
        return false;
    const type column = {r->dtype, 2, (dim[]){r->shape[0], 1}};
    if (r->is->operand_count == NORM_GRAD_SCALES)
        return reject(r, "centers come with scales");
    for (int i = NORM_GRAD_CENTERS; i < r->is->operand_count; i++) {
        if (!same_type(r, operand_type(r, i), &column))
            return reject(r, "the centers and the scales must be %T", &column);
    }
    const type weight = {r->dtype, 1, &r->shape[1]};
    r->shape[0] = plus(r, r->shape[0], 2 * r->attrs[NORM_GRAD_PARAMETERS]);
    return same_type(r, operand_type(r, 2), &weight) || reject(r, "the weight must be %T", &weight);
}
