/* The gradient of a tensor from those of its slices. */
#include "passes/grad/slices.h"

#include "passes/grad/rule.h"

#include <stdlib.h>
#include <string.h>

/* Up to this many overlapping slices are padded and added, which is faster than a scatter. */
enum { FEW_SLICES = 4 };

typedef struct part {
    slice_gradient is;
    int64_t likely_start;
} part;

slice_gradient slice_gradient_of(graph *g, value slice, value dy) {
    const dim *attrs = slice->is.attrs;
    slice_gradient s = {.dy = dy,
                        .axis = (int)attrs[SLICE_AXIS],
                        .start = attrs[SLICE_START],
                        .length = attrs[SLICE_LENGTH],
                        .step = attrs[SLICE_STEP]};
    if (s.step < 0) {
        s.dy = emit_flip(g, dy, s.axis);
        s.start = size_add(g, s.start, size_mul(g, size_sub(g, s.length, 1), s.step));
        s.step = -s.step;
    }
    return s;
}

static int compare_parts(const void *left, const void *right) {
    const part *a = left;
    const part *b = right;
    if (a->is.axis != b->is.axis)
        return a->is.axis - b->is.axis;
    if (a->likely_start != b->likely_start)
        return a->likely_start < b->likely_start ? -1 : 1;
    return a->is.dy->id - b->is.dy->id;
}

static bool never_exceeds(graph *g, dim a, dim b) {
    return size_apply(g->sizes, SIZE_LE, a, b) == 1;
}

/* Whether, at all sizes, the parts are unbroken and follow one another within the axis. */
static bool lie_apart(graph *g, dim size, const part *parts, int count) {
    dim end = 0;
    for (int i = 0; i < count; i++) {
        if (parts[i].is.step != 1 || !never_exceeds(g, end, parts[i].is.start))
            return false;
        end = size_add(g, parts[i].is.start, parts[i].is.length);
    }
    return never_exceeds(g, end, size);
}

static value emit_gap(graph *g, type whole, int axis, dim length) {
    dim shape[RANK_MAX];
    memcpy(shape, whole.shape, (size_t)whole.rank * sizeof(dim));
    shape[axis] = length;
    return emit_zeros(g, (type){whole.dtype, whole.rank, shape});
}

static value join(graph *g, type whole, const part *parts, int count, value *pieces) {
    int axis = parts[0].is.axis;
    int piece_count = 0;
    dim end = 0;
    for (int i = 0; i <= count; i++) {
        dim gap = size_sub(g, i < count ? parts[i].is.start : whole.shape[axis], end);
        if (gap != 0)
            pieces[piece_count++] = emit_gap(g, whole, axis, gap);
        if (i < count) {
            pieces[piece_count++] = parts[i].is.dy;
            end = size_add(g, parts[i].is.start, parts[i].is.length);
        }
    }
    return emit_concat(g, pieces, piece_count, axis);
}

static value pad_and_add(graph *g, type whole, const part *parts, int count) {
    value zeros = emit_zeros(g, whole);
    value sum = NULL;
    for (int i = 0; i < count; i++) {
        const slice_gradient *s = &parts[i].is;
        sum = emit_accumulate(g, sum, emit_update(g, zeros, s->dy, s->axis, s->start, s->step));
    }
    return sum;
}

/* The slices side by side are a take of their positions. */
static value scatter(graph *g, type whole, const part *parts, int count, value *pieces) {
    int axis = parts[0].is.axis;
    for (int i = 0; i < count; i++)
        pieces[i] = emit_iota(g, parts[i].is.length, parts[i].is.start, parts[i].is.step);
    value positions = emit_concat(g, pieces, count, 0);
    for (int i = 0; i < count; i++)
        pieces[i] = parts[i].is.dy;
    return emit_take_gradient(g, whole, positions, axis, emit_concat(g, pieces, count, axis));
}

static value combine_along_axis(graph *g, type whole, const part *parts, int count, value *pieces) {
    if (lie_apart(g, whole.shape[parts[0].is.axis], parts, count))
        return join(g, whole, parts, count, pieces);
    if (count <= FEW_SLICES)
        return pad_and_add(g, whole, parts, count);
    return scatter(g, whole, parts, count, pieces);
}

static value combine(graph *g, type whole, part *parts, int count, value *pieces) {
    qsort(parts, (size_t)count, sizeof *parts, compare_parts);
    value sum = NULL;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && parts[end].is.axis == parts[first].is.axis)
            end++;
        value along = combine_along_axis(g, whole, &parts[first], end - first, pieces);
        sum = emit_accumulate(g, sum, along);
    }
    return sum;
}

value emit_slice_gradients(graph *g, type whole, const slice_gradient *list) {
    int count = 0;
    for (const slice_gradient *s = list; s; s = s->next)
        count++;
    part *parts = memory_new((size_t)count, sizeof *parts);
    value *pieces = (value *)memory_new(2 * (size_t)count + 1, sizeof(value));
    value sum = NULL;
    if (parts && pieces) {
        part *next = parts;
        for (const slice_gradient *s = list; s; s = s->next, next++) {
            next->is = *s;
            if (!size_hint(g->sizes, s->start, &next->likely_start))
                next->likely_start = INT64_MAX;
        }
        sum = combine(g, whole, parts, count, pieces);
    } else {
        sum = graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
    }
    memory_free(parts);
    memory_free((void *)pieces);
    return sum;
}
