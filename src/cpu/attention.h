/* What attention and its gradient share: their operands, and the way from scores to weights. */
#ifndef RUSH_CPU_ATTENTION_H
#define RUSH_CPU_ATTENTION_H

#include "cpu/dense_kernels.h"

/* The most keys that the tiles take at once, so that their panels stay in cache. */
enum { BLOCK_KEYS = 256 };

/* f32 or bool, with adjacent elements along the last axis. The last two are [B, H, L, S]. */
typedef struct attention_operands {
    view q, k, v, mask, kept;
    bool masked, drops, causal;
    float scale;
} attention_operands;

/* The step's operands from number `first` on. */
attention_operands plan_attention_operands(planning *p, int first);

/* `v` itself if it is f32 with adjacent elements along the last axis, or else a copy that is. */
view plan_rows(planning *p, const view *v);

static inline void *head_data(const worker *w, const view *v, int64_t image, int64_t index) {
    int64_t at = image * v->layout.strides[0] + index * v->layout.strides[1];
    return (char *)view_data(w, v) + at * (int64_t)dtype_size(v->layout.dtype);
}

/* Applies `count` elements of a head's mask, from `at` on, if there is a mask. Returns the positive
 * factor that is still to be applied to the scores. */
static inline float mask_scores(const attention_operands *in, const dense_kernels *k,
                                const void *mask, int64_t at, float *scores, int64_t count) {
    if (in->masked && in->mask.layout.dtype == RUSH_BOOL)
        k->keep_mask(scores, count, in->scale, (const uint8_t *)mask + at);
    else if (in->masked)
        k->add_mask(scores, count, in->scale, (const float *)mask + at);
    else if (in->scale > 0)
        return in->scale;
    else
        k->scale(scores, scores, count, in->scale);
    return 1;
}

#endif
