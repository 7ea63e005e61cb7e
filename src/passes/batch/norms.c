/* The batching rules for softmax and the norms. With static axes and shared parameters each keeps
 * its kernel. Otherwise it is spelt out, and its sums become segment operators. */
#include "passes/batch/layers.h"
#include "passes/batch/rules.h"

static uint32_t last_axis(value x) {
    return x->type.rank == 0 ? 0 : 1U << (x->type.rank - 1);
}

/* If it can, applies an operator that works along the last axis to packed data as it lies. Only the
 * first `packed` operands may be batched. */
static bool batch_along_last_axis(batcher *b, value n, const batched *in, batched *out,
                                  int packed) {
    enum { OPERANDS_MAX = 3 };
    bool fits = !(batch_ragged_axes(b, n->type) & last_axis(n));
    for (int i = packed; i < n->is.operand_count; i++)
        fits = fits && !in[i].is_batched;
    if (!fits)
        return false;
    value operands[OPERANDS_MAX];
    for (int i = 0; i < n->is.operand_count; i++)
        operands[i] = i < packed ? batch_packed(b, in[i]) : in[i].data;
    *out = batch_of(n->type, emit_again(b->to, n, operands));
    return true;
}

/* Each run of rows along a ragged last axis is a segment. */
typedef struct runs {
    value offsets, ids;
} runs;

static runs runs_of(batcher *b, type t) {
    const dim outer = batch_row_size(b, (type){t.dtype, t.rank - 1, t.shape});
    value offsets = batch_segments(b, outer, t.shape[t.rank - 1]);
    return (runs){offsets, emit_segment_ids(b->to, offsets, batch_total(b, batch_row_size(b, t)))};
}

static value reduce_runs(graph *g, runs r, value x, scatter_mode mode) {
    return emit_segment_reduce(g, x, r.offsets, mode);
}

bool batch_softmax(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    if (batch_along_last_axis(b, n, in, out, 1))
        return true;
    const runs r = runs_of(b, n->type);
    value x = emit_widen(g, batch_packed(b, in[0]));
    value largest = emit_unary(g, OP_DETACH, reduce_runs(g, r, x, SCATTER_MAX));
    value shifted = emit_sub(g, x, emit_take(g, largest, r.ids, 0));
    value weights = emit_unary(g, OP_EXP, shifted);
    value sums = emit_take(g, reduce_runs(g, r, weights, SCATTER_ADD), r.ids, 0);
    value y = n->is.op == OP_SOFTMAX ? emit_div(g, weights, sums)
                                     : emit_sub(g, shifted, emit_unary(g, OP_LOG, sums));
    *out = batch_of(n->type, emit_cast(g, y, n->type.dtype));
    return true;
}

bool batch_softmax_grad(batcher *b, value n, const batched *in, batched *out) {
    return batch_along_last_axis(b, n, in, out, 2) ||
           batch_spelling(b, n, in, out, spell_softmax_grad);
}

/* x less its mean. The second mean takes out what the first lost to rounding. */
static value emit_centered(graph *g, value x, uint32_t axes) {
    value rough = emit_sub(g, x, emit_unary(g, OP_DETACH, emit_mean_over(g, x, axes)));
    return emit_sub(g, rough, emit_mean_over(g, rough, axes));
}

static value emit_normalized(graph *g, value x, uint32_t axes, double epsilon) {
    value variance = emit_mean_over(g, emit_square(g, x), axes);
    return emit_div(g, x, emit_unary(g, OP_SQRT, emit_offset(g, variance, epsilon)));
}

static value spell_row_norm(graph *g, const operation *what) {
    const value *x = what->operands;
    const bool centered = what->op == OP_LAYER_NORM;
    const uint32_t axes = last_axis(x[0]);
    value y = emit_widen(g, x[0]);
    y = emit_normalized(g, centered ? emit_centered(g, y, axes) : y, axes, what->reals[0]);
    y = emit_mul(g, y, emit_widen(g, x[1]));
    return emit_cast(g, centered ? emit_add(g, y, emit_widen(g, x[2])) : y, x[0]->type.dtype);
}

bool batch_row_norm(batcher *b, value n, const batched *in, batched *out) {
    return batch_along_last_axis(b, n, in, out, 1) || batch_spelling(b, n, in, out, spell_row_norm);
}

/* The parameters' gradients are sums over one example's rows, which the kernel cannot keep apart.
 */
bool batch_norm_grad(batcher *b, value n, const batched *in, batched *out) {
    const bool is_plain =
        !n->is.attrs[NORM_GRAD_PARAMETERS] && n->is.operand_count == NORM_GRAD_CENTERS;
    return (is_plain && batch_along_first_axis(b, n, in, out, 2)) ||
           batch_spelling(b, n, in, out, spell_norm_grad);
}

/* A vector by channel, widened and shaped to broadcast against [N, C, ...]. */
static value emit_by_channel(graph *g, value vector, value like) {
    return align_rows(g, emit_widen(g, vector), like->type.rank - 1);
}

static value spell_group_norm(graph *g, const operation *what) {
    const value *x = what->operands;
    const type t = x[0]->type;
    const dim groups = what->attrs[0];
    dim shape[RANK_MAX + 1] = {t.shape[0], groups,
                               size_apply(g->sizes, SIZE_DIV, t.shape[IMAGE_CHANNELS], groups)};
    for (int axis = IMAGE_HEIGHT; axis < t.rank; axis++)
        shape[axis + 1] = t.shape[axis];
    const uint32_t axes = all_axes(t) >> 1 << 2;
    value y = emit_reshape(g, emit_widen(g, x[0]), t.rank + 1, shape);
    y = emit_normalized(g, emit_centered(g, y, axes), axes, what->reals[0]);
    y = emit_mul(g, emit_reshape(g, y, t.rank, t.shape), emit_by_channel(g, x[1], x[0]));
    return emit_cast(g, emit_add(g, y, emit_by_channel(g, x[2], x[0])), t.dtype);
}

bool batch_group_norm(batcher *b, value n, const batched *in, batched *out) {
    return batch_along_first_axis(b, n, in, out, 1) ||
           batch_spelling(b, n, in, out, spell_group_norm);
}

static value spell_channel_moments(graph *g, const operation *what) {
    const type t = what->operands[0]->type;
    const uint32_t axes = all_axes(t) & ~(1U << IMAGE_CHANNELS);
    value x = emit_widen(g, what->operands[0]);
    value y = what->operand_count > 1 ? emit_widen(g, what->operands[1]) : x;
    value x_centered = emit_centered(g, x, axes);
    value y_centered = y == x ? x_centered : emit_centered(g, y, axes);
    value rows[] = {emit_mean_over(g, x, axes),
                    emit_mean_over(g, emit_mul(g, x_centered, y_centered), axes),
                    emit_mean_over(g, y, axes)};
    const int count = what->operand_count > 1 ? 3 : 2;
    for (int i = 0; i < count; i++)
        rows[i] = emit_reshape(g, rows[i], 2, (dim[]){1, t.shape[IMAGE_CHANNELS]});
    return emit_cast(g, emit_concat(g, rows, count, 0), t.dtype);
}

/* Each example has its own statistics, as it would in a loop. */
bool batch_channel_moments(batcher *b, value n, const batched *in, batched *out) {
    return batch_spelling(b, n, in, out, spell_channel_moments);
}

static value spell_affine(graph *g, const operation *what) {
    enum { X, CENTER, SCALE, SHIFT };
    const value *x = what->operands;
    value centered = emit_sub(g, emit_widen(g, x[X]), emit_by_channel(g, x[CENTER], x[X]));
    value scaled = emit_mul(g, centered, emit_by_channel(g, x[SCALE], x[X]));
    return emit_cast(g, emit_add(g, scaled, emit_by_channel(g, x[SHIFT], x[X])), x[X]->type.dtype);
}

bool batch_channel_affine(batcher *b, value n, const batched *in, batched *out) {
    if (batch_along_first_axis(b, n, in, out, 1))
        return true;
    if (in[1].is_batched || in[2].is_batched || in[3].is_batched)
        return batch_spelling(b, n, in, out, spell_affine);
    const uint32_t others = all_axes(n->type) & ~(1U << IMAGE_CHANNELS);
    const axis_list pixels = axes_then(axes_of(batch_ragged_axes(b, n->type)), others);
    const value operands[] = {lay(b, in[0], pixels), in[1].data, in[2].data, in[3].data};
    *out = unlay(b, n->type, emit_again(b->to, n, operands), pixels);
    return true;
}
