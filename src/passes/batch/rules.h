/* The batching rules, by the file that holds them. */
#ifndef RUSH_PASSES_BATCH_RULES_H
#define RUSH_PASSES_BATCH_RULES_H

#include "passes/batch/rule.h"

/* elementwise.c */
batch_rule batch_iota, batch_elementwise, batch_detach, batch_random, batch_guard, batch_bind;

/* views.c */
batch_rule batch_reshape, batch_permute, batch_expand;

/* indices.c */
batch_rule batch_slice, batch_wrap_index, batch_check_index, batch_take;
batch_rule batch_gather, batch_scatter;

/* segments.c */
batch_rule batch_segment_ids, batch_within_segments, batch_segment_product;

/* assemble.c */
batch_rule batch_concat, batch_pad, batch_update;

/* reduce.c */
batch_rule batch_reduce, batch_arg_reduce, batch_scan, batch_nonzero, batch_argsort, batch_nms;

/* matmul.c and attention.c */
batch_rule batch_matmul, batch_attention, batch_attention_grad;

/* norms.c */
batch_rule batch_softmax, batch_softmax_grad, batch_row_norm, batch_norm_grad, batch_group_norm;
batch_rule batch_channel_moments, batch_channel_affine;

/* windows.c and blends.c */
batch_rule batch_conv, batch_conv_weight_grad, batch_max_pool, batch_max_pool_grad, batch_blend;

/* branch.c, loop.c and each.c */
batch_rule batch_if, batch_while, batch_host;

#endif
