/* Plans the operators that build a tensor out of others' copies: concat, pad and update. */
#include "cpu/planners.h"
#include "cpu/undo.h"

static view slice_of(view v, int axis, int64_t start, int64_t length, int64_t every) {
    v.offset += start * v.layout.strides[axis] * (int64_t)dtype_size(v.layout.dtype);
    v.layout.shape[axis] = length;
    if (length > 1)
        v.layout.strides[axis] *= every;
    return v;
}

void plan_concat(planning *p) {
    const step *s = p->step;
    int axis = (int)s->attrs[0];
    int64_t start = 0;
    for (int i = 0; i < s->node->is.operand_count; i++) {
        int64_t length = s->operands[i].layout.shape[axis];
        view part = slice_of(s->result, axis, start, length, 1);
        plan_copy(p, &part, &s->operands[i]);
        start += length;
    }
}

/* Fills the two borders of each axis in turn, and narrows to what lies between them. */
void plan_pad(planning *p) {
    const step *s = p->step;
    view inside = s->result;
    const int64_t *amounts = s->attrs;
    for (int axis = 0; axis < inside.layout.rank; axis++, amounts += 2) {
        int64_t length = s->operands[0].layout.shape[axis];
        view before = slice_of(inside, axis, 0, amounts[0], 1);
        view after = slice_of(inside, axis, amounts[0] + length, amounts[1], 1);
        plan_copy(p, &before, &s->operands[1]);
        plan_copy(p, &after, &s->operands[1]);
        inside = slice_of(inside, axis, amounts[0], length, 1);
    }
    plan_copy(p, &inside, &s->operands[0]);
}

/* The runs of a row-major tensor that an update overwrites. */
typedef struct overwritten {
    view whole;
    axis_split split;
    int64_t start, length, every;
} overwritten;

static void keep_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const overwritten *o = params;
    const int64_t bytes = o->split.inner * (int64_t)dtype_size(o->whole.layout.dtype);
    for (int64_t outer = 0; outer < o->split.outer; outer++) {
        char *first =
            (char *)view_data(w, &o->whole) + (outer * o->split.length + o->start) * bytes;
        for (int64_t i = 0; i < o->length; i++)
            undo_keep(w, first + i * o->every * bytes, bytes);
    }
}

static void plan_keeping(planning *p, int axis, int64_t length) {
    const step *s = p->step;
    const overwritten o = {s->result, split_at_axis(&s->result.layout, NULL, axis), s->attrs[1],
                           length, s->attrs[2]};
    plan_undo(p, o.split.outer * length, o.split.inner * (int64_t)dtype_size(o.whole.layout.dtype));
    plan_phase(p, keep_task, &o, sizeof o, length > 0, 0);
}

void plan_update(planning *p) {
    const step *s = p->step;
    int axis = (int)s->attrs[0];
    int64_t length = s->operands[1].layout.shape[axis];
    if (step_overwrites(s))
        plan_keeping(p, axis, length);
    else
        plan_copy(p, &s->result, &s->operands[0]);
    if (length > 0) {
        view part = slice_of(s->result, axis, s->attrs[1], length, s->attrs[2]);
        plan_copy(p, &part, &s->operands[1]);
    }
}
