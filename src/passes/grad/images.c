/* Gradient rules of convolution, pooling, resizing and batch norm. The three convolutions are the
 * three derivatives of one trilinear form, so each one's gradients are the other two. */
#include "ir/shape/rule.h"
#include "passes/grad/rule.h"

#include <string.h>

enum { CHANNELS = 1, HEIGHT = 2 };

/* The padding after a picture `fine` that makes windows of `w` end exactly at the last of `coarse`.
 * It is negative if they leave some of the picture unread. */
static dim padding_after(graph *g, const dim *attrs, value fine, value w, value coarse, int side) {
    dim steps = size_sub(g, size_along(g, coarse, HEIGHT + side), 1);
    dim gaps = size_sub(g, size_along(g, w, HEIGHT + side), 1);
    dim last = size_add(g, size_mul(g, steps, attrs[CONV_STRIDE + side]),
                        size_mul(g, gaps, attrs[CONV_DILATION + side]));
    dim before_and_picture =
        size_add(g, attrs[CONV_BEFORE + side], size_along(g, fine, HEIGHT + side));
    return size_sub(g, size_add(g, last, 1), before_and_picture);
}

static value emit_between(graph *g, opcode op, const dim *geometry, value fine, value w,
                          value coarse) {
    dim attrs[CONV_ATTRS];
    memcpy(attrs, geometry, sizeof attrs);
    for (int side = 0; side < 2; side++)
        attrs[CONV_AFTER + side] = padding_after(g, attrs, fine, w, coarse, side);
    return emit_node(g, op, (value[]){op == OP_CONV ? fine : coarse, w}, 2, attrs, CONV_ATTRS);
}

/* These three take the attributes of any convolution, and give the shape of `like`. */

static value emit_conv(graph *g, const dim *geometry, value fine, value w, value like) {
    return emit_between(g, OP_CONV, geometry, fine, w, like);
}

static value emit_conv_transpose(graph *g, const dim *geometry, value coarse, value w, value like) {
    return emit_between(g, OP_CONV_TRANSPOSE, geometry, like, w, coarse);
}

static value emit_weight_grad(graph *g, const dim *geometry, value fine, value coarse, value like) {
    dim attrs[CONV_ATTRS];
    memcpy(attrs, geometry, sizeof attrs);
    for (int side = 0; side < 2; side++)
        attrs[CONV_WINDOW + side] = size_along(g, like, HEIGHT + side);
    return emit_node(g, OP_CONV_WEIGHT_GRAD, (value[]){fine, coarse}, 2, attrs, CONV_ATTRS);
}

/* The weights' gradient comes first, after which x can be freed. */
void grad_conv(graph *g, const pullback *p) {
    if (p->wanted[1])
        p->dx[1] = emit_weight_grad(g, p->is->attrs, p->x[0], p->dy, p->x[1]);
    if (p->wanted[0]) {
        value w = emit_cast(g, p->x[1], p->x[0]->type.dtype);
        p->dx[0] = emit_conv_transpose(g, p->is->attrs, p->dy, w, p->x[0]);
    }
}

void grad_conv_transpose(graph *g, const pullback *p) {
    if (p->wanted[1])
        p->dx[1] = emit_weight_grad(g, p->is->attrs, p->dy, p->x[0], p->x[1]);
    if (p->wanted[0])
        p->dx[0] = emit_conv(g, p->is->attrs, p->dy, p->x[1], p->x[0]);
}

void grad_conv_weight_grad(graph *g, const pullback *p) {
    if (p->wanted[0])
        p->dx[0] = emit_conv_transpose(g, p->is->attrs, p->x[1], p->dy, p->x[0]);
    if (p->wanted[1])
        p->dx[1] = emit_conv(g, p->is->attrs, p->x[0], p->dy, p->x[1]);
}

void grad_max_pool(graph *g, const pullback *p) {
    p->dx[0] = emit_node(g, OP_MAX_POOL_GRAD, (value[]){p->x[0], p->dy}, 2, p->is->attrs,
                         p->is->attr_count);
}

static value emit_flat_picture(graph *g, value x) {
    const dim shape[] = {size_along(g, x, 0), size_along(g, x, CHANNELS),
                         size_mul(g, size_along(g, x, HEIGHT), size_along(g, x, HEIGHT + 1))};
    return emit_reshape(g, x, 3, shape);
}

/* The image only chooses positions, so its gradient is zeros. */
void grad_max_pool_grad(graph *g, const pullback *p) {
    if (p->wanted[0])
        p->dx[0] = emit_zeros(g, p->x[0]->type);
    if (!p->wanted[1])
        return;
    value positions = emit_node(g, OP_ARGMAX_POOL, p->x, 1, p->is->attrs, p->is->attr_count);
    value picked = emit_gather(g, emit_flat_picture(g, p->dy), emit_flat_picture(g, positions), -1);
    p->dx[1] = emit_reshape(g, picked, p->x[1]->type.rank, p->x[1]->type.shape);
}

/* Another operator with the reals of `p`, on its gradient. */
static value emit_pool(graph *g, const pullback *p, opcode op, const dim *attrs, int attr_count) {
    return graph_emit(g, &(operation){.op = op,
                                      .operand_count = 1,
                                      .operands = &p->dy,
                                      .attr_count = attr_count,
                                      .attrs = attrs,
                                      .reals = {p->is->reals[0], p->is->reals[1]}});
}

void grad_linear_pool(graph *g, const pullback *p) {
    dim attrs[TRANSPOSE_ATTRS] = {0};
    memcpy(attrs, p->is->attrs, (size_t)p->is->attr_count * sizeof(dim));
    while (linear_pool_opcode((linear_pool)attrs[TRANSPOSE_KIND]) != p->is->op)
        attrs[TRANSPOSE_KIND]++;
    for (int side = 0; side < 2; side++)
        attrs[TRANSPOSE_IMAGE + side] = size_along(g, p->x[0], HEIGHT + side);
    p->dx[0] = emit_pool(g, p, OP_POOL_TRANSPOSE, attrs, TRANSPOSE_ATTRS);
}

void grad_pool_transpose(graph *g, const pullback *p) {
    opcode pool = linear_pool_opcode((linear_pool)p->is->attrs[TRANSPOSE_KIND]);
    p->dx[0] = emit_pool(g, p, pool, p->is->attrs, shape_rule_for(pool).attr_count);
}

/* The rows of channel_moments. */
enum { MEAN, COVARIANCE, OTHER_MEAN };

static value emit_moment(graph *g, value moments, int row) {
    const dim channels = size_along(g, moments, -1);
    return emit_reshape(g, emit_slice(g, moments, 0, row, 1, 1), 1, &channels);
}

/* How many elements each channel has, or 1 if none. */
static value emit_channel_count(graph *g, value x) {
    dim count = size_along(g, x, 0);
    for (int axis = HEIGHT; axis < x->type.rank; axis++)
        count = size_mul(g, count, size_along(g, x, axis));
    return emit_size(g, x->type.dtype, size_apply(g->sizes, SIZE_LARGER, count, 1));
}

static value emit_channel_affine(graph *g, value x, value center, value scale, value shift) {
    return emit_node(g, OP_CHANNEL_AFFINE, (value[]){x, center, scale, shift}, 4, NULL, 0);
}

/* dx = (dcovariance * (y - mean y) + dmean) / n, and likewise dy. A variance has both terms. */
void grad_channel_moments(graph *g, const pullback *p) {
    const bool paired = p->is->operand_count > 1;
    value shares = emit_div(g, p->dy, emit_channel_count(g, p->x[0]));
    value slope = emit_scale(g, emit_moment(g, shares, COVARIANCE), paired ? 1 : 2);
    for (int i = 0; i < p->is->operand_count; i++) {
        const int other = paired ? 1 - i : 0;
        if (p->wanted[i])
            p->dx[i] =
                emit_channel_affine(g, p->x[other], emit_moment(g, p->y, other ? OTHER_MEAN : MEAN),
                                    slope, emit_moment(g, shares, i ? OTHER_MEAN : MEAN));
    }
}

/* y = (x - center) * scale + shift. One pass over dy and x gives both sum(dy) and
 * sum(dy * (x - center)). */
void grad_channel_affine(graph *g, const pullback *p) {
    enum { X, CENTER, SCALE, SHIFT };
    dim column[RANK_MAX] = {size_along(g, p->y, CHANNELS)};
    for (int axis = 1; axis < RANK_MAX; axis++)
        column[axis] = 1;
    if (p->wanted[X])
        p->dx[X] = emit_mul(g, p->dy, emit_reshape(g, p->x[SCALE], p->y->type.rank - 1, column));
    if (!p->wanted[CENTER] && !p->wanted[SCALE] && !p->wanted[SHIFT])
        return;

    value moments = emit_node(g, OP_CHANNEL_MOMENTS, (value[]){p->dy, p->x[X]},
                              p->wanted[SCALE] ? 2 : 1, NULL, 0);
    value count = emit_channel_count(g, p->y);
    value mean = emit_moment(g, moments, MEAN);
    p->dx[SHIFT] = emit_mul(g, mean, count);
    if (p->wanted[CENTER])
        p->dx[CENTER] = emit_neg(g, emit_mul(g, p->dx[SHIFT], p->x[SCALE]));
    if (p->wanted[SCALE]) {
        value offset = emit_sub(g, emit_moment(g, moments, OTHER_MEAN), p->x[CENTER]);
        value mean_product =
            emit_add(g, emit_moment(g, moments, COVARIANCE), emit_mul(g, mean, offset));
        p->dx[SCALE] = emit_mul(g, mean_product, count);
    }
}
