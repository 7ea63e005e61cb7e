/* The kernels that multiply: matmul, convolution and attention. */
#ifndef RUSH_CPU_DENSE_H
#define RUSH_CPU_DENSE_H

#include "cpu/phase.h"

/* Each takes a node of its family, or a fused node whose anchor is one. */
status prepare_matmul(const kernel_table *kernels, value n, arena *lasting, prepared *result);
status prepare_conv(const kernel_table *kernels, value n, arena *lasting, prepared *result);

/* As the back end's functions of these names. */
bool matmul_takes_packed_right(const kernel_table *kernels, value n);
size_t matmul_pack_right(const kernel_table *kernels, const tensor *matrix, void *packed);

/* As the back end's takes_feeder, and the planner of a step that has a feeder. */
bool conv_takes_feeder(value n, value feeder, bool is_fed);
void plan_fed_conv(planning *p);

void plan_matmul(planning *p);
void plan_conv(planning *p);
void plan_conv_weight_grad(planning *p);
void plan_attention(planning *p);
void plan_attention_grad(planning *p);

void plan_segment_matmul(planning *p);
void plan_segment_attention(planning *p);
void plan_segment_attention_grad(planning *p);

#endif
