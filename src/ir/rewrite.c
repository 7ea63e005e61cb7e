/* Copying nodes and regions from one graph into another. */
#include "ir/builder.h"

#include <string.h>

static bool check_order(graph *g, value v, const uint8_t *order) {
    int rank = v->type.rank;
    bool seen[RANK_MAX] = {false};
    for (int i = 0; i < rank; i++) {
        if (order[i] >= rank || seen[order[i]]) {
            graph_fail(g, RUSH_INVALID, "%s: its order must list each of its %d axes once",
                       op_table[v->is.op].name, rank);
            return false;
        }
        seen[order[i]] = true;
    }
    return true;
}

void graph_set_order(graph *g, value v, const uint8_t *order) {
    if (graph_failed(g) || !graph_check_tensor(g, "order", v) ||
        (order && !check_order(g, v, order)))
        return;
    bool row_major = true;
    for (int i = 0; order && i < v->type.rank; i++)
        row_major = row_major && order[i] == i;
    const uint8_t *kept = row_major ? NULL : graph_keep(g, order, (size_t)v->type.rank, 1);
    if (!graph_failed(g))
        g->nodes[v->id]->order = kept;
}

value graph_set_name(graph *g, value v, const char *name) {
    bool is_guard = graph_owns(g, v) && v->is.op == OP_GUARD;
    if (graph_failed(g) || (!is_guard && !graph_check_tensor(g, "name", v)))
        return v;
    const char *kept = name ? graph_keep(g, name, strlen(name) + 1, 1) : NULL;
    if (!graph_failed(g))
        g->nodes[v->id]->name = kept;
    return v;
}

void graph_set_deliveries(graph *g, const delivery *deliveries) {
    if (!deliveries || graph_failed(g))
        return;
    for (int i = 0; i < g->output_count; i++)
        if (!deliveries[i].any_order && !check_order(g, g->outputs[i], deliveries[i].order))
            return;
    g->deliveries = graph_keep(g, deliveries, (size_t)g->output_count, sizeof *deliveries);
}

value graph_copy_mapped(graph *to, value n, const value *map) {
    enum { FEW = 8 };
    value few[FEW];
    int count = n->is.operand_count;
    value *operands = count <= FEW ? few : (value *)graph_alloc(to, (size_t)count, sizeof(value));
    if (!operands)
        return &graph_placeholder;
    for (int i = 0; i < count; i++)
        operands[i] = map[n->is.operands[i]->id];
    return graph_copy_node(to, n, operands, NULL);
}

void graph_copy_all(graph *to, const graph *from) {
    value *map = (value *)memory_new((size_t)from->node_count, sizeof(value));
    if (!map) {
        graph_fail(to, RUSH_NO_MEMORY, "%s", status_message());
        return;
    }
    for (int i = 0; i < from->node_count; i++)
        map[i] = graph_copy_mapped(to, from->nodes[i], map);
    for (int i = 0; i < from->output_count; i++)
        graph_output(to, map[from->outputs[i]->id]);
    memory_free((void *)map);
}

static value emit_like(graph *to, value n, const value *operands, graph *const *regions) {
    if (n->is.op == OP_INPUT)
        return graph_input(to, n->type, n->name);
    if (n->is.op == OP_CONSTANT)
        return graph_set_name(to, graph_constant(to, n->constant), n->name);
    if (n->is.op == OP_HOST)
        return graph_host(to, n->is.attrs[0], n->name, operands, n->is.operand_count, n->results,
                          n->result_count);
    operation what = n->is;
    what.operands = operands;
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++) {
        what.regions[i] = regions ? regions[i] : graph_region(to);
        if (!regions)
            graph_copy_all(what.regions[i], n->is.regions[i]);
    }
    value copy = graph_emit(to, &what);
    return n->is.op == OP_GUARD ? graph_set_name(to, copy, n->name) : copy;
}

value graph_copy_node(graph *to, value n, const value *operands, graph *const *regions) {
    if (graph_failed(to))
        return &graph_placeholder;
    graph_family *family = to->builder->family;
    const char *outer_origin = family->origin;
    graph_set_origin(to, n->origin);
    value copy = emit_like(to, n, operands, regions);
    if (n->order && copy->type.rank == n->type.rank)
        graph_set_order(to, copy, n->order);
    family->origin = outer_origin;
    return copy;
}
