/* Cutting out the part of a graph that lies between chosen inputs and outputs. */
#include "ir/builder.h"

typedef struct extraction {
    const graph *from;
    graph *to;
    value *map;   /* by node; set early for the chosen inputs */
    bool *needed; /* by node */
} extraction;

static void add_inputs(extraction *x, const value *inputs, int count) {
    for (int i = 0; i < count && !graph_failed(x->to); i++) {
        value v = inputs[i];
        if (!graph_owns(x->from, v) || !value_is_tensor(v) || x->map[v->id]) {
            graph_fail(x->to, RUSH_INVALID,
                       "extract: input %d is no tensor of the graph, or is repeated", i);
            return;
        }
        graph_set_origin(x->to, v->origin);
        x->map[v->id] = graph_input(x->to, v->type, v->name);
        if (v->is.op == OP_INPUT && v->order)
            graph_set_order(x->to, x->map[v->id], v->order);
    }
    graph_set_origin(x->to, NULL);
}

static void mark_needed(extraction *x, const value *outputs, int count, bool keep_effects) {
    for (int i = 0; i < count; i++) {
        if (graph_owns(x->from, outputs[i]))
            x->needed[outputs[i]->id] = true;
        else
            graph_fail(x->to, RUSH_INVALID, "extract: output %d is no value of the graph", i);
    }
    for (int i = x->from->node_count - 1; i >= 0; i--) {
        value n = x->from->nodes[i];
        x->needed[i] =
            !x->map[i] && (x->needed[i] || (keep_effects && node_has_effect(x->from, n)));
        if (x->needed[i] && n->is.op == OP_INPUT)
            graph_fail(x->to, RUSH_INVALID, "extract: %s is needed, and is not among the inputs",
                       n->name ? n->name : "an input of the graph");
        if (x->needed[i] && n->withdrawn)
            graph_fail(x->to, RUSH_INVALID, "a value of a branch or a loop is used outside it");
        for (int j = 0; x->needed[i] && j < n->is.operand_count; j++)
            x->needed[n->is.operands[j]->id] = true;
    }
}

static status copy_part(extraction *x, const value *outputs, int output_count) {
    for (int i = 0; i < x->from->node_count; i++) {
        if (x->needed[i])
            x->map[i] = graph_copy_mapped(x->to, x->from->nodes[i], x->map);
    }
    for (int i = 0; i < output_count && !graph_failed(x->to); i++)
        graph_output(x->to, x->map[outputs[i]->id]);
    TRY(graph_take_error(x->to));
    return graph_adopt_unbound_symbols(x->to);
}

status graph_extract(const graph *g, const value *inputs, int input_count, const value *outputs,
                     int output_count, bool keep_effects, graph **result) {
    sizes *s = sizes_clone(g->sizes);
    extraction x = {.from = g, .to = s ? graph_create(s) : NULL};
    sizes_release(s);
    x.map = (value *)memory_new((size_t)g->node_count, sizeof(value));
    x.needed = memory_new((size_t)g->node_count, sizeof(bool));

    status code = RUSH_NO_MEMORY;
    if (x.to && x.map && x.needed) {
        add_inputs(&x, inputs, input_count);
        mark_needed(&x, outputs, output_count, keep_effects);
        code = copy_part(&x, outputs, output_count);
    }
    memory_free((void *)x.map);
    memory_free(x.needed);
    if (code == RUSH_OK)
        *result = x.to;
    else
        graph_destroy(x.to);
    return code;
}
