/* The verifier: checks a graph's structure, then builds it again and compares the types. */
#include "ir/builder.h"
#include "ir/shape/rule.h"

static status malformed(value n, const char *problem) {
    return fail(RUSH_INVALID, "%s: node %d %s%s%s", op_table[n->is.op].name, n->id, problem,
                n->origin ? ", in " : "", n->origin ? n->origin : "");
}

static status check_structure(const graph *g);

static status check_links(const graph *g, value n) {
    for (int i = 0; i < n->is.operand_count; i++) {
        if (!graph_owns(g, n->is.operands[i]) || n->is.operands[i]->id >= n->id)
            return malformed(n, "reads a value that does not come before it");
    }
    if ((n->is.op == OP_CONSTANT) != (n->constant != NULL))
        return malformed(n, "must hold bytes exactly if it is a constant");
    if (n->is.op == OP_HOST && n->is.attr_count != 1)
        return malformed(n, "has no id");
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++) {
        const graph *region = n->is.regions[i];
        if (region->builder->parent != g || region->sizes != g->sizes)
            return malformed(n, "holds a region of another graph");
        TRY(check_structure(region));
    }
    return RUSH_OK;
}

/* All that must hold before the graph can safely be walked. */
static status check_structure(const graph *g) {
    int inputs = 0;
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        if (n->id != id || (unsigned)n->is.op >= OP_COUNT)
            return fail(RUSH_INVALID, "node %d has a wrong id or operator", id);
        if (n->is.op == OP_INPUT && (inputs == g->input_count || g->inputs[inputs++] != n))
            return malformed(n, "is out of place in the list of inputs");
        TRY(check_links(g, n));
    }
    if (inputs != g->input_count)
        return fail(RUSH_INVALID, "input %d is no input node of the graph", inputs);
    for (int i = 0; i < g->output_count; i++) {
        if (!graph_owns(g, g->outputs[i]))
            return fail(RUSH_INVALID, "output %d is no value of the graph", i);
    }
    return RUSH_OK;
}

/* Later guards change the form of sizes, so the algebra cannot always repeat a proof that it made
 * when the node was built. Only what is false is therefore refused, as the builder does. */
static status compare_nodes(const graph *g, graph *rebuilt) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        value expected = rebuilt->nodes[id];
        rule r = {.graph = rebuilt, .sizes = rebuilt->sizes};
        bool agree =
            same_type(&r, &n->type, &expected->type) && n->result_count == expected->result_count;
        for (int i = 0; agree && i < n->result_count; i++)
            agree = same_type(&r, &n->results[i], &expected->results[i]);
        TRY(graph_take_error(rebuilt));
        if (!agree)
            return malformed(n, "does not have the type that its rule gives");
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
            TRY(compare_nodes(n->is.regions[i], expected->is.regions[i]));
    }
    return RUSH_OK;
}

static status rebuild_and_compare(const graph *g, graph *rebuilt) {
    graph_copy_all(rebuilt, g);
    TRY(graph_take_error(rebuilt));
    return compare_nodes(g, rebuilt);
}

status graph_verify(const graph *g) {
    TRY(check_structure(g));
    sizes *s = sizes_clone(g->sizes);
    graph *rebuilt = s ? graph_create(s) : NULL;
    sizes_release(s);
    status code = rebuilt ? rebuild_and_compare(g, rebuilt) : RUSH_NO_MEMORY;
    graph_destroy(rebuilt);
    TRY(code);
    return graph_check_bindings(g);
}
