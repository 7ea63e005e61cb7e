/* Chooses the order in which each result lies in memory, so that kernels and views need no copies.
 *
 * It follows strides through the graph as the planner will, at the sizes that were recorded, and
 * takes inputs to lie in their orders. A wrong guess costs speed and nothing else. */
#include "passes/estimate.h"
#include "passes/passes.h"
#include "passes/views.h"

#include <stdlib.h>

typedef struct order {
    uint8_t axes[RANK_MAX];
} order;

typedef struct chooser {
    rewriter *rewriter;
    int64_t *symbols;
    layout *layouts;             /* by id; a size of 0 marks one that is empty or unknown */
    value *reader;               /* by id: the last node that reads it */
    const delivery **deliveries; /* by id: of an output that is not simply row-major */
} chooser;

static bool evaluate_all(const chooser *c, const dim *dims, int count, int64_t *values) {
    for (int i = 0; i < count; i++) {
        values[i] = dims[i];
        if (!dim_is_number(dims[i]) &&
            !size_evaluate(c->rewriter->from->sizes, dims[i], c->symbols, &values[i]))
            return false;
    }
    return true;
}

static layout dense_layout(const chooser *c, value n, const uint8_t *axes) {
    layout sized = {.dtype = n->type.dtype, .rank = n->type.rank};
    size_t bytes = 0;
    if (!evaluate_all(c, n->type.shape, n->type.rank, sized.shape) ||
        layout_bytes(&sized, &bytes) != RUSH_OK)
        return (layout){.dtype = n->type.dtype, .rank = n->type.rank};
    return layout_dense(sized.dtype, sized.rank, sized.shape, axes);
}

/* Turns `l` into the layout of view `n`. False if that takes a copy. */
static bool follow_view(const chooser *c, value n, layout *l) {
    layout copied = dense_layout(c, n, NULL);
    int64_t attrs[RANK_MAX];
    int64_t offset = 0;
    bool known = layout_count(&copied) > 0 && layout_count(l) > 0 &&
                 evaluate_all(c, n->is.attrs, n->is.attr_count, attrs) &&
                 (n->is.op != OP_RESHAPE || layout_count(&copied) == layout_count(l));
    if (n->is.op == OP_SLICE)
        attrs[SLICE_START] = 0; /* it has no bearing on strides */
    if (known && view_apply(&n->is, attrs, l, &offset))
        return true;
    *l = copied;
    return !known;
}

static order row_major(void) {
    order o;
    for (int axis = 0; axis < RANK_MAX; axis++)
        o.axes[axis] = (uint8_t)axis;
    return o;
}

static bool is_stored(const layout *l, int axis) {
    return l->shape[axis] > 1 && l->strides[axis] != 0;
}

/* The axes that `l` stores are sorted by stride, among the places that they hold; the others say
 * nothing, and keep theirs. `l` is aligned with the last axes of the result. */
static order order_like(const layout *l, int rank) {
    order o = row_major();
    int lead = rank - l->rank;
    for (int i = 0; i < l->rank; i++) {
        for (int k = i + 1; is_stored(l, i) && k < l->rank; k++) {
            uint8_t *outer = &o.axes[lead + i];
            uint8_t *inner = &o.axes[lead + k];
            if (is_stored(l, k) &&
                llabs(l->strides[*inner - lead]) > llabs(l->strides[*outer - lead])) {
                uint8_t axis = *outer;
                *outer = *inner;
                *inner = axis;
            }
        }
    }
    return o;
}

/* Of equals, one whose layout is known to be what a kernel chose beats an input or a constant. */
static order order_of_largest_operand(const chooser *c, value n) {
    order best = row_major();
    double best_weight = 0;
    for (int i = 0; i < n->is.operand_count; i++) {
        value x = n->is.operands[i];
        const layout *l = &c->layouts[x->id];
        double weight = op_table[x->is.op].family == FAMILY_LEAF ? 1 : 1.01;
        for (int axis = 0; axis < l->rank; axis++)
            weight *= is_stored(l, axis) ? (double)l->shape[axis] : 1;
        if (weight > best_weight && l->rank <= n->type.rank) {
            best = order_like(l, n->type.rank);
            best_weight = weight;
        }
    }
    return best;
}

static value sole_view_of(const chooser *c, value v) {
    value reader = c->reader[v->id];
    bool sole = reader && c->rewriter->uses[v->id] == 1;
    return sole && op_table[reader->is.op].family == FAMILY_VIEW ? reader : NULL;
}

static bool is_delivered_in_place(const chooser *c, value output, const layout *l) {
    const delivery *d = c->deliveries[output->id];
    return (d && d->any_order) || layout_is_dense(l, d ? d->order : NULL);
}

/* The copies that the chain of views after `n` makes, and the output at its end if there is one. */
static int count_copies(const chooser *c, value n, const order *o) {
    layout l = dense_layout(c, n, o->axes);
    int copies = 0;
    for (; sole_view_of(c, n); n = sole_view_of(c, n))
        copies += !follow_view(c, sole_view_of(c, n), &l);
    return copies + (!c->reader[n->id] && !is_delivered_in_place(c, n, &l));
}

/* What the value's reader, or whoever takes it as an output, is likeliest to need. */
static order order_wanted(const chooser *c, value n) {
    order o = row_major();
    const delivery *d = c->deliveries[n->id];
    for (int i = 0; d && !d->any_order && i < n->type.rank; i++)
        o.axes[i] = d->order[i];
    return o;
}

/* For a kernel that can write any order. */
static order avoid_copies(const chooser *c, value n, order natural) {
    int copies = count_copies(c, n, &natural);
    if (copies == 0)
        return natural;
    value view = sole_view_of(c, n);
    bool permuted = view && view->is.op == OP_PERMUTE;
    order other = order_wanted(c, permuted ? view : n);
    for (int i = 0; permuted && i < n->type.rank; i++)
        other.axes[i] = (uint8_t)view->is.attrs[other.axes[i]];
    return count_copies(c, n, &other) < copies ? other : natural;
}

static order choose_order(const chooser *c, value n) {
    order o = row_major();
    switch (c->rewriter->target->preferred_order(n)) {
    case PREFER_OPERAND: return avoid_copies(c, n, order_of_largest_operand(c, n));
    case PREFER_HEADS_INSIDE: return avoid_copies(c, n, (order){{0, 2, 1, 3}});
    case PREFER_CHANNELS_LAST:
        for (int i = 1; i < n->type.rank; i++)
            o.axes[i] = (uint8_t)(i + 1 < n->type.rank ? i + 1 : 1);
        return o;
    default: return o;
    }
}

static void lay_out(chooser *c, value n) {
    rewriter *r = c->rewriter;
    layout *l = &c->layouts[n->id];
    if (n->constant) {
        *l = n->constant->layout;
    } else if (op_table[n->is.op].family == FAMILY_VIEW) {
        *l = c->layouts[n->is.operands[0]->id];
        follow_view(c, n, l);
    } else if (n->order || n->type.rank < 2 || n->is.op == OP_INPUT || n->is.op == OP_RESULT) {
        *l = dense_layout(c, n, n->order);
    } else {
        order o = choose_order(c, n);
        *l = dense_layout(c, n, o.axes);
        graph_set_order(r->to, r->map[n->id], o.axes);
    }
}

void choose_layouts(rewriter *r) {
    const graph *g = r->from;
    int symbols = sizes_symbol_count(g->sizes);
    chooser c = {r, rewriter_alloc(r, (size_t)symbols, sizeof(int64_t)),
                 rewriter_alloc(r, (size_t)g->node_count, sizeof(layout)),
                 rewriter_alloc(r, (size_t)g->node_count, sizeof(value)),
                 rewriter_alloc(r, (size_t)g->node_count, sizeof(delivery *))};
    if (graph_failed(r->to))
        return;
    for (int i = 0; i < symbols; i++) {
        int64_t hint = sizes_symbol(g->sizes, i)->hint;
        c.symbols[i] = hint > 0 ? hint : TYPICAL_SIZE;
    }
    for (int i = g->output_count - 1; g->deliveries && i >= 0; i--)
        c.deliveries[g->outputs[i]->id] = &g->deliveries[i];
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        if (r->live[id] && n->is.op == OP_BYPRODUCT)
            r->uses[n->is.operands[0]->id]--; /* it does not read the elements */
        for (int i = 0; r->live[id] && n->is.op != OP_BYPRODUCT && i < n->is.operand_count; i++)
            c.reader[n->is.operands[i]->id] = n;
    }
    for (value n; (n = rewriter_next(r));) {
        r->map[n->id] = rewriter_copy(r, n);
        lay_out(&c, n);
    }
}
