/* Matmul, convolution and attention in f64, and matmul of integers, in plain C. */
#ifndef RUSH_CPU_WIDE_H
#define RUSH_CPU_WIDE_H

#include "cpu/conv.h"

static inline bool computes_in_f32(dtype t) {
    return dtype_is_float(t) && t != RUSH_F64;
}

/* `t` is f64 or i64, and the product's strides count such elements. Its right operand is dense and
 * row-major, and it has no finishing. */
void plan_wide_product(planning *p, const product *what, dtype t);

void plan_wide_conv(planning *p, const conv_shape *shape, bool transposed);
void plan_wide_weight_grad(planning *p, const conv_shape *shape);
void plan_wide_attention(planning *p);

#endif
