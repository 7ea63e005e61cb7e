/* Turning inputs of a graph into named constants. */
#include "engine/engine.h"
#include "ir/rewrite.h"

/* `chosen` is by node. */
static status choose(const graph *g, const weight *weights, int count, const weight **chosen) {
    for (const weight *w = weights; count > 0; w++, count--) {
        if (w->input < 0 || w->input >= g->input_count || chosen[g->inputs[w->input]->id])
            return fail(RUSH_INVALID, "input %d is not the graph's, or is given two weights",
                        w->input);
        value input = g->inputs[w->input];
        if (!layout_has_type(&w->constant.layout, input->type))
            return fail(RUSH_INVALID, "the weight \"%s\" has another dtype or shape than input %d",
                        w->name ? w->name : "", w->input);
        chosen[input->id] = w;
    }
    return RUSH_OK;
}

static status copy_nodes(const graph *g, const weight *const *chosen, value *map, graph *to) {
    for (int id = 0; id < g->node_count; id++) {
        const weight *w = chosen[id];
        map[id] = w ? graph_set_name(to, graph_constant(to, &w->constant), w->name)
                    : graph_copy_mapped(to, g->nodes[id], map);
    }
    for (int i = 0; i < g->output_count; i++)
        graph_output(to, map[g->outputs[i]->id]);
    graph_set_deliveries(to, g->deliveries);
    return graph_take_error(to);
}

status graph_with_weights(const graph *g, const weight *weights, int weight_count, graph **result) {
    sizes *s = sizes_clone(g->sizes);
    graph *to = s ? graph_create(s) : NULL;
    sizes_release(s);
    const weight **chosen = memory_new((size_t)g->node_count, sizeof *chosen);
    value *map = (value *)memory_new((size_t)g->node_count, sizeof(value));
    status code = to && chosen && map ? choose(g, weights, weight_count, chosen) : RUSH_NO_MEMORY;
    if (code == RUSH_OK)
        code = copy_nodes(g, chosen, map, to);
    memory_free((void *)chosen);
    memory_free((void *)map);
    if (code == RUSH_OK)
        *result = to;
    else
        graph_destroy(to);
    return code;
}
