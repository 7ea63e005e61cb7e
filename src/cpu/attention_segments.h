/* Attention within segments, seen by the kernels as a batch of one for each segment. */
#ifndef RUSH_CPU_ATTENTION_SEGMENTS_H
#define RUSH_CPU_ATTENTION_SEGMENTS_H

#include "cpu/attention.h"
#include "cpu/segments.h"

typedef struct attention_segments {
    attention_operands in; /* of all rows, as if they were one segment */
    segments queries, keys;
    int64_t pairs;
    view pair_starts;
} attention_segments;

/* The step's operands from number `first` on. It appends the phases that check the offsets. */
attention_segments plan_attention_segments(planning *p, int first);

/* Where a segment's rows start, and how many it has. */
typedef struct attention_span {
    int64_t first_query, queries, first_key, keys, first_pair;
} attention_span;

attention_span span_of_segment(const attention_segments *all, const worker *w, int64_t segment);

attention_operands operands_of_span(const attention_segments *all, attention_span span);

/* [rows, heads, features] as [1, heads, rows, features]. */
view heads_outside(const view *v);

/* Some positions of [B, heads, positions, features]. */
view some_positions(const view *v, int64_t first, int64_t count);

#endif
