/* Parting examples, putting them back in order, and taking them into regions. */
#include "passes/batch/control.h"

static void make_ragged(batcher *b, const dim *list, int count) {
    for (int i = 0; i < count; i++) {
        int index = batch_unbound_symbol(b, list[i]);
        if (index >= 0)
            b->pass->shared[index] = false;
    }
}

void find_varying_nodes(batcher *b, const graph *region, bool *varies) {
    for (int id = 0; id < region->node_count; id++) {
        value n = region->nodes[id];
        for (int i = 0; i < n->is.operand_count; i++)
            varies[id] = varies[id] || varies[n->is.operands[i]->id];
        varies[id] = varies[id] || batch_node_varies(b, n);
        if (!varies[id] || !op_has(n->is.op, OP_SPLITS))
            continue;
        make_ragged(b, n->is.attrs, n->is.attr_count);
        for (int i = 0; i < n->result_count; i++)
            make_ragged(b, n->results[i].shape, n->results[i].rank);
    }
}

static bool are_known(const batcher *b, const dim *list, int count) {
    for (int i = 0; i < count; i++)
        if (size_find_symbol_outside(b->to->sizes, list[i], b->scope->known) >= 0)
            return false;
    return true;
}

bool reads_known_sizes(const batcher *b, value n) {
    return are_known(b, n->is.attrs, n->is.attr_count) && are_known(b, n->type.shape, n->type.rank);
}

void offer_sizes(batcher *b, dim size, value each) {
    int index = batch_unbound_symbol(b, size);
    if (index >= 0)
        batch_set_symbol(b, index, each);
}

void expect_sizes(batcher *b, dim size, value each) {
    graph *g = b->to;
    int index = size_symbol_index(g->sizes, size_simplify(g->sizes, size));
    if (graph_failed(g) || (index >= 0 && batch_symbol(b, index) == each))
        return;
    text what = {0};
    text_append(&what, "the size is ");
    size_print(g->sizes, size, &what);
    text_append(&what, " in every example");
    if (text_status(&what) != RUSH_OK)
        graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
    batch_add_check(b, emit_binary(g, OP_EQ, each, batch_sizes(b, size)), BATCH_CHECK_CONDITION,
                    text_chars(&what));
    text_free(&what);
}

parting part_examples(batcher *b, value mask) {
    graph *g = b->to;
    value count = emit_reshape(g, emit_along(g, OP_SUM, emit_cast(g, mask, RUSH_I64), 0), 0, NULL);
    value any = emit_binary(g, OP_LT, emit_number(g, count, 0), count);
    value opposite = emit_unary(g, OP_NOT, mask);
    const dim chosen = batch_bind_count(b, count);
    const dim others = size_sub(g, b->count, chosen);
    value first = emit_node(g, OP_NONZERO, &mask, 1, &chosen, 1);
    return (parting){first, emit_node(g, OP_NONZERO, &opposite, 1, &others, 1), any};
}

value invert_order(graph *g, value order) {
    value places = emit_iota(g, size_along(g, order, 0), 0, 1);
    return emit_scatter(g, order, order, places, 0, SCATTER_SET);
}

value take_runs(graph *g, value data, value lengths, value source, dim total) {
    value old_ends = emit_take(g, emit_along(g, OP_CUMSUM, lengths, 0), source, 0);
    value new_ends = emit_along(g, OP_CUMSUM, emit_take(g, lengths, source, 0), 0);
    value offsets = emit_pad(g, new_ends, 0, 1, 0, 0);
    value runs = emit_node(g, OP_SEGMENT_IDS, &offsets, 1, &total, 1);
    value shifts = emit_take(g, emit_sub(g, old_ends, new_ends), runs, 0);
    return emit_take(g, data, emit_add(g, shifts, emit_iota(g, total, 0, 1)), 0);
}

batched restore_order(batcher *b, type t, uint32_t axes, value data, value order) {
    graph *g = b->to;
    value source = invert_order(g, order);
    if (axes == 0)
        return batch_of(t, emit_take(g, data, source, 0));
    dim size = axes_size(g, t, axes_of(axes));
    batch_set_total(b, size, size_along(g, data, 0));
    value lengths = emit_take(g, batch_sizes(b, size), order, 0);
    return unlay(b, t, take_runs(g, data, lengths, source, batch_total(b, size)), axes_of(axes));
}

static int place_in_portal(const portal *p, value v) {
    int place = 0;
    while (place < p->count && p->values[place] != v)
        place++;
    return place;
}

static void add_to_portal(portal *p, value v) {
    if (v && place_in_portal(p, v) == p->count)
        p->values[p->count++] = v;
}

portal portal_open(batcher *b, value n, const batched *operands, int operand_count) {
    portal p = {.outside = b, .operands = operands, .operand_count = operand_count};
    p.symbol_count = batch_symbols_read(b, n, &p.symbols);
    p.values = (value *)batch_alloc(b, 2 * (size_t)operand_count + p.symbol_count, sizeof(value));
    if (graph_failed(b->to))
        return (portal){.outside = b};
    for (int i = 0; i < operand_count; i++) {
        add_to_portal(&p, operands[i].data);
        add_to_portal(&p, operands[i].starts);
    }
    for (int i = 0; i < p.symbol_count; i++)
        add_to_portal(&p, batch_symbol(b, p.symbols[i]));
    return p;
}

batcher *portal_enter(const portal *p, graph *region, const value *inputs, batched *inside) {
    batcher *b = batch_enter(p->outside, region, p->outside->count);
    if (graph_failed(region))
        return b;
    for (int i = 0; i < p->symbol_count; i++) {
        int index = p->symbols[i];
        batch_set_symbol(b, index, inputs[place_in_portal(p, batch_symbol(p->outside, index))]);
    }
    for (const row_space *space = p->outside->scope->spaces; space; space = space->next)
        if (space->has_total && are_known(b, &space->size, 1))
            batch_set_total(b, space->size, space->total);
    for (int i = 0; i < p->operand_count; i++) {
        batched x = p->operands[i];
        x.data = x.data ? inputs[place_in_portal(p, x.data)] : NULL;
        x.starts = x.starts ? inputs[place_in_portal(p, x.starts)] : NULL;
        inside[i] = x;
    }
    return b;
}
