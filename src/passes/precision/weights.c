/* Narrows a weight. Constants are converted by running the nodes that a live weight gets, so the
 * two have the same bits. */
#include "passes/precision/weights.h"

#include "passes/grad/emit.h"
#include "passes/passes.h"

#include <float.h>
#include <math.h>

enum { DEPTH_MIN = 8, QUANTUM_MAX = 127 };
enum { ELEMENTS, SCALES, PARTS };

static bool is_deep(dim depth) {
    return !dim_is_number(depth) || depth >= DEPTH_MIN;
}

bool product_is_worth_narrowing(value product) {
    const type *w = &product->is.operands[1]->type;
    if (product->is.op == OP_MATMUL)
        return is_deep(w->shape[w->rank - 2]);
    double depth = 1;
    for (int axis = 1; axis < w->rank; axis++)
        depth *= dim_is_number(w->shape[axis]) ? (double)w->shape[axis] : DEPTH_MIN;
    return w->shape[1] != 1 && depth >= DEPTH_MIN;
}

bool table_is_worth_narrowing(value table) {
    return table->type.rank == 2 && is_deep(table->type.shape[1]);
}

narrow_weight emit_narrow_weight(graph *g, value weight, axis_set summed, dtype to) {
    if (to != RUSH_I8)
        return (narrow_weight){emit_cast(g, weight, to), NULL};
    dim axes[RANK_MAX];
    int count = 0;
    for (int axis = 0; axis < weight->type.rank; axis++)
        if (summed >> axis & 1U)
            axes[count++] = axis;
    /* Two reductions read the weight where it lies, where one of its magnitudes would store them.
     */
    value most = emit_widen(g, emit_reduce(g, OP_AMAX, weight, axes, count));
    value least = emit_widen(g, emit_reduce(g, OP_AMIN, weight, axes, count));
    value reach = emit_binary(g, OP_MAX, most, emit_neg(g, least));
    value scales = emit_div(g, reach, emit_number(g, reach, QUANTUM_MAX));
    scales = emit_binary(g, OP_MAX, scales, emit_number(g, scales, FLT_MIN)); /* for zeros */
    value steps = emit_unary(g, OP_ROUND, emit_div(g, emit_widen(g, weight), scales));
    return (narrow_weight){emit_cast(g, steps, RUSH_I8), scales};
}

/* Names a blob that is derived from another. It is compared as bytes, so it has no padding. */
typedef struct conversion {
    int64_t part, from, to, summed, offset, rank;
    int64_t shape[RANK_MAX], strides[RANK_MAX];
} conversion;

static conversion describe(const constant *c, axis_set summed, dtype to, int part) {
    conversion key = {part, c->layout.dtype, to, summed, (int64_t)c->offset, c->layout.rank, {0},
                      {0}};
    for (int axis = 0; axis < c->layout.rank; axis++) {
        key.shape[axis] = c->layout.shape[axis];
        key.strides[axis] = c->layout.strides[axis];
    }
    return key;
}

static status evaluate(const target *t, const constant *c, axis_set summed, dtype to,
                       constant *results) {
    graph *trial = graph_create(NULL);
    if (!trial)
        return RUSH_NO_MEMORY;
    narrow_weight w = emit_narrow_weight(trial, graph_constant(trial, c), summed, to);
    graph_output(trial, w.elements);
    if (w.scales)
        graph_output(trial, w.scales);
    status code = graph_take_error(trial);
    if (code == RUSH_OK)
        code = rewrite(&trial, t, fuse); /* or each step would store the whole weight in f32 */
    if (code == RUSH_OK)
        code = t->evaluate(t, trial, results);
    graph_destroy(trial);
    return code;
}

/* The row-major parts, which live as long as the weight's blob. */
static status find_or_convert(const target *t, const constant *c, axis_set summed, dtype to,
                              blob *parts[PARTS]) {
    const int count = to == RUSH_I8 ? PARTS : 1;
    conversion keys[PARTS];
    bool is_known = true;
    for (int i = 0; i < count; i++) {
        keys[i] = describe(c, summed, to, i);
        parts[i] = blob_find_derived(c->blob, &keys[i], sizeof keys[i]);
        is_known &= parts[i] != NULL;
    }
    if (is_known)
        return RUSH_OK;
    constant made[PARTS] = {0};
    TRY(evaluate(t, c, summed, to, made));
    status code = RUSH_OK;
    for (int i = 0; i < count; i++) {
        parts[i] = made[i].blob;
        if (code == RUSH_OK)
            code = blob_keep_derived(c->blob, &keys[i], sizeof keys[i], parts[i]);
        blob_release(parts[i]);
    }
    return code;
}

/* The work is done in the order of memory, which the results then have too. */
narrow_weight convert_constant(graph *g, const target *t, const constant *weight, axis_set summed,
                               dtype to) {
    const layout *l = &weight->layout;
    uint8_t order[RANK_MAX];
    layout_order(l, order);
    constant lying = *weight;
    axis_set lying_summed = 0;
    int64_t scales_shape[RANK_MAX];
    for (int axis = 0; axis < l->rank; axis++) {
        lying.layout.shape[axis] = l->shape[order[axis]];
        lying.layout.strides[axis] = l->strides[order[axis]];
        lying_summed |= (summed >> order[axis] & 1U) << axis;
        scales_shape[axis] = summed >> axis & 1U ? 1 : l->shape[axis];
    }
    blob *parts[PARTS] = {0};
    status code = find_or_convert(t, &lying, lying_summed, to, parts);
    if (code != RUSH_OK)
        return (narrow_weight){graph_fail(g, code, "%s", status_message()), NULL};
    const constant elements = {parts[ELEMENTS], 0, layout_dense(to, l->rank, l->shape, order)};
    const constant scales = {parts[SCALES], 0,
                             layout_dense(RUSH_F32, l->rank, scales_shape, order)};
    return (narrow_weight){graph_constant(g, &elements),
                           scales.blob ? graph_constant(g, &scales) : NULL};
}

static bool halves_are_finite(const uint16_t *bits, size_t count, dtype t) {
    const uint16_t exponent = t == RUSH_F16 ? 0x7c00 : 0x7f80;
    uint16_t is_special = 0;
    for (size_t i = 0; i < count; i++)
        is_special |= (bits[i] & exponent) == exponent;
    return !is_special;
}

static bool floats_are_finite(const float *x, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!isfinite(x[i]))
            return false;
    return true;
}

bool narrow_weight_is_finite(graph *g, narrow_weight w) {
    if (graph_failed(g))
        return false;
    const constant *c = (w.scales ? w.scales : w.elements)->constant;
    status code = blob_pin(c->blob);
    if (code != RUSH_OK) {
        graph_fail(g, code, "%s", status_message());
        return false;
    }
    const size_t count = (size_t)layout_count(&c->layout);
    const bool is_finite = w.scales ? floats_are_finite(blob_data(c->blob), count)
                                    : halves_are_finite(blob_data(c->blob), count, c->layout.dtype);
    blob_unpin(c->blob);
    return is_finite;
}
