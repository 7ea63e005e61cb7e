/* Copies a callee's nodes into its caller, translating each size on the way. */
#include "ir/inline.h"

#include "ir/builder.h"
#include "ir/size/table.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct translation {
    graph *graph;
    inlining *plan;
    const sizes *from;
    arena scratch;
    /* These are by the callee's symbol. */
    bool *known;
    dim *meanings;
} translation;

static void *scratch_list(translation *t, int count, size_t size) {
    return graph_scratch(t->graph, &t->scratch, (size_t)count, size);
}

static dim apply(const translation *t, size_op op, dim a, dim b) {
    return size_apply(t->graph->sizes, op, a, b);
}

/* A lone symbol is not simplified, since a node may bind it. */
static dim translate(const translation *t, dim d) {
    if (dim_is_number(d))
        return d;
    const expression *e = expression_at(t->from, d);
    if (e->op != SIZE_SYMBOL)
        return apply(t, e->op, translate(t, e->a), translate(t, e->b));
    if (!t->known[e->a])
        graph_fail(t->graph, RUSH_UNSUPPORTED, "the size %s does not follow from the inputs",
                   sizes_symbol_label(t->from, (int)e->a));
    return t->meanings[e->a];
}

static bool is_known(const translation *t, dim d) {
    return size_find_symbol_outside(t->from, d, t->known) < 0;
}

/* Learns the one unknown symbol of `d`, if undoing sums and products finds it. */
static void solve(translation *t, dim d, dim given) {
    while (!is_known(t, d)) {
        const expression *e = expression_at(t->from, d);
        if (e->op == SIZE_SYMBOL) {
            t->known[e->a] = true;
            t->meanings[e->a] = given;
            return;
        }
        bool is_first = is_known(t, e->b);
        dim other = is_first ? e->b : e->a;
        if (e->op == SIZE_ADD && is_known(t, other))
            given = apply(t, SIZE_SUB, given, translate(t, other));
        else if (e->op == SIZE_MUL && dim_is_number(other) && other != 0)
            given = apply(t, SIZE_DIV, given, other);
        else
            return;
        d = is_first ? e->a : e->b;
    }
}

/* Makes the condition a guard, unless the hints or the earlier guards make it false. */
static bool holds_for(const translation *t, dim condition, const char *origin) {
    sizes *s = t->graph->sizes;
    int64_t hint = 1;
    size_hint(s, size_simplify(s, condition), &hint);
    return hint && size_decide(s, condition, origin);
}

static bool holds(const translation *t, dim condition) {
    return holds_for(t, condition, graph_origin(t->graph));
}

static void reject_operand(const translation *t, int index) {
    value input = t->plan->callee->inputs[index];
    text message = {0};
    if (input->name)
        text_append(&message, "%s should be ", input->name);
    else
        text_append(&message, "input %d should be ", index);
    text_append(&message, "%s[", dtype_name(input->type.dtype));
    for (int axis = 0; axis < input->type.rank; axis++) {
        text_append(&message, "%s", axis > 0 ? ", " : "");
        size_print(t->from, input->type.shape[axis], &message);
    }
    text_append(&message, "], but is ");
    type_describe(t->graph->sizes, t->plan->operands[index]->type, &message);
    graph_fail(t->graph, RUSH_INVALID, "%s", text_chars(&message));
    text_free(&message);
}

static void check_range(const translation *t, int index, int input) {
    const symbol *s = sizes_symbol(t->from, index);
    dim size = t->meanings[index];
    if (holds(t, apply(t, SIZE_LE, s->min, size)) &&
        (s->max == INT64_MAX || holds(t, apply(t, SIZE_LE, size, s->max))))
        return;
    const char *name = t->plan->callee->inputs[input]->name;
    text message = {0};
    text_append(&message, "the size %s of %s is ", sizes_symbol_label(t->from, index),
                name ? name : "an input");
    size_describe(t->graph->sizes, size, &message);
    text_append(&message, ", outside its range of %" PRId64, s->min);
    if (s->max == INT64_MAX)
        text_append(&message, " and up");
    else
        text_append(&message, " to %" PRId64, s->max);
    graph_fail(t->graph, RUSH_INVALID, "%s", text_chars(&message));
    text_free(&message);
}

static void bind_from_input(translation *t, int input, bool lone_only) {
    const type *wanted = &t->plan->callee->inputs[input]->type;
    const type *given = &t->plan->operands[input]->type;
    for (int axis = 0; axis < wanted->rank; axis++) {
        dim d = wanted->shape[axis];
        int index = size_find_symbol_outside(t->from, d, t->known);
        if (index < 0 || (lone_only && size_symbol_index(t->from, d) < 0))
            continue;
        solve(t, d, size_simplify(t->graph->sizes, given->shape[axis]));
        if (t->known[index])
            check_range(t, index, input);
    }
}

static void bind_symbols(translation *t) {
    const graph *callee = t->plan->callee;
    for (int i = 0; i < t->plan->inherited_symbols; i++) {
        t->known[i] = true;
        t->meanings[i] = sizes_symbol_size(t->graph->sizes, i);
    }
    for (int i = 0; i < callee->input_count; i++) {
        value operand = t->plan->operands[i];
        if (graph_check_tensor(t->graph, "call", operand) &&
            (operand->type.dtype != callee->inputs[i]->type.dtype ||
             operand->type.rank != callee->inputs[i]->type.rank))
            reject_operand(t, i);
    }
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < callee->input_count && !graph_failed(t->graph); i++)
            bind_from_input(t, i, round == 0);
    for (int i = 0; i < callee->input_count && !graph_failed(t->graph); i++) {
        const type *wanted = &callee->inputs[i]->type;
        const dim *given = t->plan->operands[i]->type.shape;
        for (int axis = 0; axis < wanted->rank && !graph_failed(t->graph); axis++)
            if (!holds(t, apply(t, SIZE_EQ, translate(t, wanted->shape[axis]), given[axis])))
                reject_operand(t, i);
    }
}

static void mark_sizes(const sizes *s, const dim *list, int count, bool *used) {
    for (int i = 0; i < count; i++)
        size_mark_symbols(s, list[i], used);
}

/* Every node that binds a symbol names it in one of these two places. */
static void mark_bindable(const graph *g, bool *used) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        mark_sizes(g->sizes, n->is.attrs, n->is.attr_count, used);
        for (int i = 0; i < n->result_count; i++)
            mark_sizes(g->sizes, n->results[i].shape, n->results[i].rank, used);
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
            mark_bindable(n->is.regions[i], used);
    }
}

static void renew_run_time_symbols(translation *t) {
    int count = sizes_symbol_count(t->from);
    bool *used = scratch_list(t, count, sizeof(bool));
    if (!used)
        return;
    mark_bindable(t->plan->callee, used);
    for (int i = 0; i < count; i++) {
        symbol description = *sizes_symbol(t->from, i);
        if (t->known[i] || !used[i] || !description.at_run_time)
            continue;
        description.name = NULL;
        description.hint = t->plan->hints ? t->plan->hints[i] : NO_HINT;
        t->meanings[i] = size_symbol(t->graph->sizes, description);
        t->known[i] = true;
    }
}

/* A condition on a symbol that the callee never gives a value is not checked there either. */
static void keep_conditions(translation *t) {
    for (int i = 0; i < sizes_guard_count(t->from) && !graph_failed(t->graph); i++) {
        dim condition = sizes_guard(t->from, i);
        const char *origin = sizes_guard_origin(t->from, i);
        if (!is_known(t, condition) || holds_for(t, translate(t, condition), origin))
            continue;
        text spelling = {0};
        size_print(t->from, condition, &spelling);
        if (origin)
            text_append(&spelling, " of %s", origin);
        graph_fail(t->graph, RUSH_INVALID, "these sizes break the condition %s",
                   text_chars(&spelling));
        text_free(&spelling);
    }
}

static const dim *translate_all(translation *t, const dim *list, int count) {
    dim *translated = scratch_list(t, count, sizeof(dim));
    for (int i = 0; translated && i < count; i++)
        translated[i] = translate(t, list[i]);
    return translated;
}

static type translate_type(translation *t, type from) {
    return (type){from.dtype, from.rank, translate_all(t, from.shape, from.rank)};
}

static const type *translate_results(translation *t, value n) {
    type *results = scratch_list(t, n->result_count, sizeof *results);
    for (int i = 0; results && i < n->result_count; i++)
        results[i] = translate_type(t, n->results[i]);
    return results;
}

static const char *prefixed(translation *t, const char *name) {
    size_t room = strlen(t->plan->prefix) + strlen(name) + 1;
    char *joined = graph_alloc(t->graph, room, 1);
    if (joined)
        (void)snprintf(joined, room, "%s%s", t->plan->prefix, name);
    return joined;
}

static value *copy_nodes(translation *t, graph *to, const graph *from, const value *inputs);

static graph *copy_region(translation *t, graph *to, const graph *from) {
    graph *region = graph_region(to);
    const value *map = copy_nodes(t, region, from, NULL);
    for (int i = 0; map && i < from->output_count; i++)
        graph_output(region, map[from->outputs[i]->id]);
    return region;
}

static value copy_node(translation *t, graph *to, value n, const value *map) {
    node like = *n;
    dim id = 0;
    like.is.attrs = translate_all(t, n->is.attrs, n->is.attr_count);
    if (n->is.op == OP_HOST || n->is.op == OP_GUARD) {
        id = n->is.op == OP_HOST ? t->plan->first_host + n->is.attrs[0] : t->plan->next_guard++;
        like.is.attrs = &id;
    }
    if (n->is.op == OP_HOST)
        like.results = translate_results(t, n);
    if (n->is.op == OP_CONSTANT && n->name && t->plan->prefix)
        like.name = prefixed(t, n->name);
    if (n->is.op == OP_INPUT)
        like.type = translate_type(t, n->type);

    graph *regions[REGIONS_MAX] = {0};
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        regions[i] = copy_region(t, to, n->is.regions[i]);
    value *operands = (value *)scratch_list(t, n->is.operand_count, sizeof(value));
    for (int i = 0; operands && i < n->is.operand_count; i++)
        operands[i] = map[n->is.operands[i]->id];
    return graph_copy_node(to, &like, operands, regions);
}

/* Without `inputs`, those are copied too. Returns the copies by node, or NULL after a failure. */
static value *copy_nodes(translation *t, graph *to, const graph *from, const value *inputs) {
    value *map = (value *)scratch_list(t, from->node_count, sizeof(value));
    for (int i = 0; map && inputs && i < from->input_count; i++)
        map[from->inputs[i]->id] = inputs[i];
    for (int id = 0; map && id < from->node_count && !graph_failed(to); id++)
        if (!map[id])
            map[id] = copy_node(t, to, from->nodes[id], map);
    return graph_failed(to) ? NULL : map;
}

status graph_inline(graph *g, inlining *plan, value *results) {
    const graph *callee = plan->callee;
    if (callee->sizes == g->sizes)
        return fail(RUSH_INVALID, "a graph cannot be copied into one that shares its sizes");
    translation t = {.graph = g, .plan = plan, .from = callee->sizes};
    t.known = scratch_list(&t, sizes_symbol_count(t.from), sizeof(bool));
    t.meanings = scratch_list(&t, sizes_symbol_count(t.from), sizeof(dim));
    const value *map = NULL;
    if (t.known && t.meanings) {
        bind_symbols(&t);
        renew_run_time_symbols(&t);
        keep_conditions(&t);
        map = copy_nodes(&t, g, callee, plan->operands);
    }
    for (int i = 0; map && i < callee->output_count; i++)
        results[i] = map[callee->outputs[i]->id];
    arena_free(&t.scratch);
    return graph_take_error(g);
}
