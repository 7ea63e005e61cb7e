/* Batching rules for reshape, permute and expand. Most leave the rows where they are. */
#include "passes/batch/movement.h"
#include "passes/batch/rules.h"

/* A view of the static axes alone, under which a selection stays lazy. */
static batched with_same_rows(batched x, type t, value data) {
    return (batched){.type = t, .data = data, .is_batched = true, .starts = x.starts};
}

/* One side of a reshape, as it is cut into runs of axes that hold equally many elements. */
typedef struct side {
    type type;
    int next;
    dim elements;   /* of the axes before `next` */
    uint32_t run;   /* the axes since the last cut, but for those of size 1 */
    uint32_t mixed; /* those of the earlier runs that hold a ragged axis, on either side */
} side;

static void advance(graph *g, side *s) {
    dim size = size_simplify(g->sizes, s->type.shape[s->next]);
    s->elements = size_mul(g, s->elements, size);
    s->run |= (uint32_t)(size != 1) << s->next++;
}

static void cut(const batcher *b, side *from, side *to) {
    if ((from->run & batch_ragged_axes(b, from->type)) ||
        (to->run & batch_ragged_axes(b, to->type))) {
        from->mixed |= from->run;
        to->mixed |= to->run;
    }
    from->run = to->run = 0;
}

/* A run of static axes is reshaped where it is. Only the others need to be in the rows. */
static void find_mixed_axes(const batcher *b, side *from, side *to) {
    graph *g = b->to;
    while (from->next < from->type.rank) {
        advance(g, from);
        side ahead = *to;
        bool equal = size_equal(g->sizes, ahead.elements, from->elements);
        while (!equal && ahead.next < ahead.type.rank) {
            advance(g, &ahead);
            equal = size_equal(g->sizes, ahead.elements, from->elements);
        }
        if (equal && from->next < from->type.rank) {
            *to = ahead;
            cut(b, from, to);
        }
    }
    while (to->next < to->type.rank)
        advance(g, to);
    cut(b, from, to);
}

/* Takes equal static sizes off the ends of both lists, since those axes can stay as they are. */
static void drop_common_tail(const batcher *b, type from, axis_list *before, type to,
                             axis_list *after) {
    while (before->count > 0 && after->count > 0) {
        dim size = from.shape[before->axes[before->count - 1]];
        if (batch_is_ragged(b, size) ||
            !size_equal(b->to->sizes, size, to.shape[after->axes[after->count - 1]]))
            return;
        before->count--;
        after->count--;
    }
}

bool batch_reshape(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    batched x = in[0];
    type t = n->type;
    if (size_product(g, t.shape, t.rank) == 0 || size_product(g, x.type.shape, x.type.rank) == 0) {
        type packed = batch_packed_type(b, t);
        *out = batch_of(t, emit_reshape(g, batch_packed(b, x), packed.rank, packed.shape));
        return true;
    }
    side from = {.type = x.type, .elements = 1};
    side to = {.type = t, .elements = 1};
    find_mixed_axes(b, &from, &to);
    axis_list before = axes_of(from.mixed);
    axis_list after = axes_of(to.mixed);
    drop_common_tail(b, x.type, &before, t, &after);
    axis_list rest = axes_of(all_axes(t) & ~axes_set(after));

    bool keeps_rows = x.is_batched && axes_set(before) == batch_ragged_axes(b, x.type) &&
                      axes_set(after) == batch_ragged_axes(b, t);
    value data = keeps_rows ? x.data : lay(b, x, before);
    data = reshape_rows(b, data, size_along(g, data, 0), t, rest);
    if (!keeps_rows || !x.starts)
        batch_set_total(b, axes_size(g, t, after), size_along(g, data, 0));
    *out = keeps_rows ? with_same_rows(x, t, data) : unlay(b, t, data, after);
    return true;
}

bool batch_permute(batcher *b, value n, const batched *in, batched *out) {
    batched x = in[0];
    uint32_t ragged = batch_ragged_axes(b, x.type);
    axis_list rows = {0};
    axis_list rest = {0};
    bool keeps_rows = true;
    for (int i = 0; i < n->type.rank; i++) {
        int axis = (int)n->is.attrs[i];
        axis_list *list = has_axis(ragged, axis) ? &rows : &rest;
        if (list == &rows && rows.count > 0 && axis < rows.axes[rows.count - 1])
            keeps_rows = false;
        list->axes[list->count++] = axis;
    }
    value data =
        reorder_data(b, keeps_rows ? x.data : lay(b, x, rows), static_axes(b, x.type), rest);
    *out = keeps_rows ? with_same_rows(x, n->type, data) : batch_of(n->type, data);
    return true;
}

bool batch_expand(batcher *b, value n, const batched *in, batched *out) {
    *out = batch_of(n->type, expand_to_packed(b, batch_broadcast(b, in[0], n->type), n->type));
    return true;
}
