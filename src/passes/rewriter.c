/* Runs a pass over a graph and its regions, and finds the dead code that no pass sees. */
#include "passes/rewriter.h"

static void find_live_nodes(rewriter *r) {
    const graph *g = r->from;
    for (int i = 0; i < g->output_count; i++)
        r->uses[g->outputs[i]->id]++;
    for (int id = g->node_count - 1; id >= 0; id--) {
        value n = g->nodes[id];
        r->live[id] = r->uses[id] > 0 || n->is.op == OP_INPUT || node_has_effect(g, n);
        for (int i = 0; r->live[id] && i < n->is.operand_count; i++)
            r->uses[n->is.operands[i]->id]++;
    }
}

static void rewriter_run(rewriter *r) {
    const graph *g = r->from;
    int operands = 0;
    for (int id = 0; id < g->node_count; id++)
        if (g->nodes[id]->is.operand_count > operands)
            operands = g->nodes[id]->is.operand_count;
    r->live = rewriter_alloc(r, (size_t)g->node_count, sizeof(bool));
    r->uses = rewriter_alloc(r, (size_t)g->node_count, sizeof(int));
    r->map = rewriter_alloc(r, (size_t)g->node_count, sizeof(value));
    r->operands = rewriter_alloc(r, (size_t)operands, sizeof(value));
    if (!graph_failed(r->to)) {
        find_live_nodes(r);
        r->run(r);
    }
    for (int i = 0; i < g->output_count && !graph_failed(r->to); i++)
        graph_output(r->to, r->map[g->outputs[i]->id]);
    graph_set_deliveries(r->to, g->deliveries);
    arena_free(&r->scratch);
}

status rewrite(graph **g, const target *t, pass *run) {
    rewriter r = {.from = *g, .to = graph_create((*g)->sizes), .target = t, .run = run};
    if (!r.to)
        return RUSH_NO_MEMORY;
    rewriter_run(&r);
    status outcome = graph_take_error(r.to);
    graph_destroy(outcome == RUSH_OK ? *g : r.to);
    if (outcome == RUSH_OK)
        *g = r.to;
    return outcome;
}

value rewriter_next(rewriter *r) {
    int id = r->current ? r->current->id + 1 : 0;
    while (id < r->from->node_count && !r->live[id])
        id++;
    if (id == r->from->node_count || graph_failed(r->to))
        return NULL;
    r->current = r->from->nodes[id];
    return r->current;
}

value *rewriter_operands(rewriter *r, value n) {
    for (int i = 0; i < n->is.operand_count; i++)
        r->operands[i] = r->map[n->is.operands[i]->id];
    return r->operands;
}

graph *rewriter_region(rewriter *r, const graph *region, const value *sunk) {
    graph *made = graph_region(r->to);
    rewriter inner = {.from = region, .to = made, .target = r->target, .sunk = sunk, .run = r->run};
    if (!graph_failed(r->to))
        rewriter_run(&inner);
    return made;
}

value rewriter_copy(rewriter *r, value n) {
    if (n->is.op != OP_IF && n->is.op != OP_WHILE)
        return graph_copy_node(r->to, n, rewriter_operands(r, n), NULL);
    graph *regions[REGIONS_MAX] = {0};
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        regions[i] = rewriter_region(r, n->is.regions[i], NULL);
    return graph_copy_node(r->to, n, rewriter_operands(r, n), regions);
}

void drop_dead_code(rewriter *r) {
    for (value n; (n = rewriter_next(r));)
        r->map[n->id] = rewriter_copy(r, n);
}

void rewriter_fail(rewriter *r, status code) {
    graph_set_origin(r->to, NULL);
    graph_fail(r->to, code, "%s", status_message());
}

void *rewriter_alloc(rewriter *r, size_t count, size_t size) {
    void *memory = arena_new(&r->scratch, count, size);
    if (!memory)
        rewriter_fail(r, RUSH_NO_MEMORY);
    return memory;
}

value rewriter_emit(rewriter *r, const operation *what) {
    graph_set_origin(r->to, r->current->origin);
    return graph_emit(r->to, what);
}
