/* Copies passages of a graph into the regions of a new node, with what they read as operands. */
#include "ir/enclose.h"

#include "ir/builder.h"

typedef struct enclosure {
    graph *graph;
    const value *shared;
    int shared_count;
    arena scratch;
    value *operands; /* the given ones, then those that the passages read from outside */
    int operand_count;
    bool *captured; /* by node: it is among the latter */
    value *map;     /* by node: what it is in the region that is being made */
} enclosure;

static void *scratch_list(enclosure *e, int count, size_t size) {
    return graph_scratch(e->graph, &e->scratch, (size_t)count, size);
}

static bool is_among(value v, const value *values, int count) {
    for (int i = 0; i < count; i++)
        if (values[i] == v)
            return true;
    return false;
}

static bool is_inside(const passage *p, value v, const value *shared, int shared_count) {
    return v->id >= p->first && v->id < p->end && v->is.op != OP_INPUT &&
           !is_among(v, shared, shared_count);
}

static bool check_passage(graph *g, const passage *p) {
    if (p->first < 0 || p->first > p->end || p->end > g->node_count)
        graph_fail(g, RUSH_INVALID, "a passage does not lie within its graph");
    for (int i = 0; i < p->parameter_count; i++)
        if (graph_check_tensor(g, "a passage's parameter", p->parameters[i]) &&
            !is_inside(p, p->parameters[i], NULL, 0))
            graph_fail(g, RUSH_INVALID, "parameter %d is not computed in its passage", i);
    for (int i = 0; i < p->output_count; i++)
        graph_check_tensor(g, "a passage's output", p->outputs[i]);
    return !graph_failed(g);
}

static void need(enclosure *e, const passage *p, bool *needed, value v) {
    if (is_inside(p, v, e->shared, e->shared_count)) {
        needed[v->id - p->first] = true;
    } else if (!e->captured[v->id]) {
        e->captured[v->id] = true;
        e->operands[e->operand_count++] = v;
    }
}

/* Returns, from the passage's first node on, which ones its region computes. */
static const bool *find_needed(enclosure *e, const passage *p) {
    graph *g = e->graph;
    bool *needed = scratch_list(e, p->end - p->first, sizeof(bool));
    bool *given = scratch_list(e, p->end - p->first, sizeof(bool));
    if (!needed || !given)
        return NULL;
    for (int i = 0; i < p->parameter_count; i++)
        given[p->parameters[i]->id - p->first] = true;
    for (int i = 0; i < p->output_count; i++)
        need(e, p, needed, p->outputs[i]);
    for (int place = p->end - p->first - 1; place >= 0; place--) {
        value n = g->nodes[p->first + place];
        bool acts = node_has_effect(g, n) && is_inside(p, n, e->shared, e->shared_count);
        needed[place] = !given[place] && (needed[place] || acts);
        if (needed[place] && n->withdrawn)
            graph_fail(g, RUSH_INVALID, "a value of a branch or a loop is used outside it");
        for (int i = 0; needed[place] && i < n->is.operand_count; i++)
            need(e, p, needed, n->is.operands[i]);
    }
    return needed;
}

static graph *make_region(enclosure *e, const passage *p, const bool *needed, int first_captured) {
    graph *region = graph_region(e->graph);
    for (int i = 0; i < p->parameter_count; i++)
        e->map[p->parameters[i]->id] = graph_input(region, p->parameters[i]->type, NULL);
    for (int i = first_captured; i < e->operand_count; i++)
        e->map[e->operands[i]->id] = graph_input(region, e->operands[i]->type, NULL);
    for (int id = p->first; id < p->end && !graph_failed(region); id++)
        if (needed[id - p->first])
            e->map[id] = graph_copy_mapped(region, e->graph->nodes[id], e->map);
    for (int i = 0; i < p->output_count && !graph_failed(region); i++)
        graph_output(region, e->map[p->outputs[i]->id]);
    return region;
}

static value emit_around(enclosure *e, const operation *what, const passage *passages, int count) {
    graph *g = e->graph;
    e->operands = (value *)scratch_list(e, what->operand_count + g->node_count, sizeof(value));
    e->captured = scratch_list(e, g->node_count, sizeof(bool));
    e->map = (value *)scratch_list(e, g->node_count, sizeof(value));
    if (!e->operands || !e->captured || !e->map)
        return &graph_placeholder;
    for (int i = 0; i < what->operand_count; i++)
        e->operands[e->operand_count++] = what->operands[i];

    const bool *needed[REGIONS_MAX] = {0};
    for (int i = 0; i < count; i++) {
        needed[i] = check_passage(g, &passages[i]) ? find_needed(e, &passages[i]) : NULL;
        if (!needed[i])
            return &graph_placeholder;
    }
    operation whole = *what;
    whole.operands = e->operands;
    whole.operand_count = e->operand_count;
    for (int i = 0; i < count; i++)
        whole.regions[i] = make_region(e, &passages[i], needed[i], what->operand_count);
    return graph_emit(g, &whole);
}

value graph_enclose(graph *g, const operation *what, const passage *passages, const value *shared,
                    int shared_count) {
    if (what->op != OP_IF && what->op != OP_WHILE)
        return graph_fail(g, RUSH_INVALID, "only an if or a while can enclose a passage");
    int count = what->op == OP_IF ? 2 : 1;
    enclosure e = {.graph = g, .shared = shared, .shared_count = shared_count};
    value made = emit_around(&e, what, passages, count);
    arena_free(&e.scratch);
    for (int i = 0; i < count && !graph_failed(g); i++)
        graph_withdraw(g, &passages[i], shared, shared_count);
    return made;
}

void graph_withdraw(graph *g, const passage *p, const value *shared, int shared_count) {
    if (!check_passage(g, p))
        return;
    for (int i = 0; i < p->parameter_count; i++)
        g->nodes[p->parameters[i]->id]->withdrawn = true;
    for (int id = p->first; id < p->end; id++)
        if (node_has_effect(g, g->nodes[id]) && is_inside(p, g->nodes[id], shared, shared_count))
            g->nodes[id]->withdrawn = true;
}
