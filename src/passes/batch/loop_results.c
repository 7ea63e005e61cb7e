/* Puts what a batched loop has stacked back in the order of the examples. */
#include "passes/batch/loop.h"

typedef struct reader {
    const looping *l;
    graph *graph;
    value loop;
    value order;    /* the examples as their last states lie, if some may leave */
    value visitors; /* the example of each visit */
} reader;

/* A stack of indices, as those of the whole batch. */
static value read_examples(const reader *r, int result) {
    value indices = emit_result(r->graph, r->loop, result);
    return r->l->idle ? emit_take(r->graph, r->l->parts.chosen, indices, 0) : indices;
}

/* For each example, the sum of an i64 for each of its visits. */
static value sum_over_visits(const reader *r, value amounts) {
    graph *g = r->graph;
    value zeros = emit_zeros(g, (type){RUSH_I64, 1, &r->l->b->count});
    value each = emit_expand(g, amounts, 1, (dim[]){size_along(g, r->visitors, 0)});
    return emit_scatter(g, zeros, r->visitors, each, 0, SCATTER_ADD);
}

/* Each example's count of trips; NULL if the new loop has settled the old one's. */
static value count_trips(const reader *r) {
    const looping *l = r->l;
    graph *g = r->graph;
    dim limit = l->node->is.attrs[WHILE_LIMIT];
    dim trips = l->node->is.attrs[WHILE_TRIPS];
    if (l->departure == ANY_LEAVE)
        return sum_over_visits(r, graph_integer(g, RUSH_I64, 1));
    if (l->departure == LAST_LEAVE)
        return trips == limit ? NULL : batch_sizes(l->b, limit);
    return trips == l->trips ? NULL : batch_sizes(l->b, l->trips);
}

static value after_idle(const reader *r, value of_idle, int result) {
    return emit_concat(r->graph, (value[]){of_idle, emit_result(r->graph, r->loop, result)}, 2, 0);
}

/* Each example's length of a result that varies. */
static value read_lengths(const reader *r, int result) {
    const looping *l = r->l;
    graph *g = r->graph;
    int place = l->places[result].lengths;
    if (result >= l->carried)
        return sum_over_visits(r, emit_result(g, r->loop, place));
    if (!l->idle)
        return emit_result(g, r->loop, place);
    value lengths = after_idle(r, batch_sizes(l->idle, l->in[1 + result].type.shape[0]), place);
    return emit_take(g, lengths, invert_order(g, r->order), 0);
}

static void settle_sizes(const reader *r) {
    batcher *b = r->l->b;
    const operation *is = &r->l->node->is;
    /* By attribute. */
    value *each = (value *)batch_alloc(b, (size_t)is->attr_count, sizeof(value));
    if (graph_failed(r->graph))
        return;
    each[WHILE_TRIPS] = count_trips(r);
    for (int at = WHILE_VARYING; at < is->attr_count; at += VARYING_ATTRS)
        each[at + VARYING_OUTSIDE] = read_lengths(r, (int)is->attrs[at + VARYING_RESULT]);
    for (int at = 0; at < is->attr_count; at++)
        if (each[at])
            offer_sizes(b, is->attrs[at], each[at]);
    for (int at = 0; at < is->attr_count; at++)
        if (each[at])
            expect_sizes(b, is->attrs[at], each[at]);
}

static batched read_carried(const reader *r, int result) {
    const looping *l = r->l;
    type t = l->node->results[result];
    uint32_t axes = loop_row_axes(l, result);
    int place = l->places[result].data;
    if (l->idle) {
        value of_idle = lay(l->idle, batch_select(l->idle, l->in[1 + result]), axes_of(axes));
        return restore_order(l->b, t, axes, after_idle(r, of_idle, place), r->order);
    }
    value last = emit_result(r->graph, r->loop, place);
    bool is_batched = l->varies[l->body->inputs[1 + result]->id];
    return is_batched ? unlay(l->b, t, last, axes_of(axes)) : batch_shared(last);
}

static batched read_stack(const reader *r, int result) {
    const looping *l = r->l;
    graph *g = r->graph;
    const result_places *at = &l->places[result];
    value data = emit_result(g, r->loop, at->data);
    if (at->stays_shared)
        return batch_shared(data);
    type t = l->node->results[result];
    uint32_t inside = loop_row_axes(l, result);
    axis_list axes = axes_of(loop_varying(&l->node->is, result) ? inside : inside << 1 | 1);
    batch_set_total(l->b, axes_size(g, t, axes), size_along(g, data, 0));
    /* The sort is stable, so each example's visits stay in the order of time. */
    value source =
        emit_node(g, OP_ARGSORT, &r->visitors, 1, (dim[]){size_along(g, r->visitors, 0), false}, 2);
    data = inside == 0 ? emit_take(g, data, source, 0)
                       : take_runs(g, data, emit_result(g, r->loop, at->rows), source,
                                   batch_total(l->b, axes_size(g, t, axes)));
    return unlay(l->b, t, data, axes);
}

void read_loop_results(const looping *l, value loop, batched *out) {
    graph *g = l->b->to;
    reader r = {.l = l, .graph = g, .loop = loop};
    if (l->idle)
        r.order = emit_concat(g, (value[]){l->parts.others, read_examples(&r, l->leavers)}, 2, 0);
    if (l->visitors >= 0)
        r.visitors = read_examples(&r, l->visitors);
    settle_sizes(&r);
    for (int i = 0; i < l->node->result_count && !graph_failed(g); i++)
        out[i] = i < l->carried ? read_carried(&r, i) : read_stack(&r, i);
}
