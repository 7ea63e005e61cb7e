/* Copies a graph, with host nodes in the place of chosen spans. */
#include "passes/partition/delegate.h"

#include "ir/builder.h"
#include "passes/partition/mentions.h"

typedef struct delegator {
    const graph *from;
    graph *to;
    delegations what;
    mentions read;  /* the symbols of the nodes that are needed so far */
    value *map;     /* by node */
    bool *needed;   /* by node */
    bool *replaced; /* by node: it is a result of the call in whose span it lies */
    bool *bypassed; /* by node */
    bool *is_made;  /* by call */
} delegator;

static bool are_tensors_before(const graph *g, value_list list, int end) {
    for (int i = 0; i < list.count; i++) {
        value v = list.values[i];
        if (!graph_owns(g, v) || !value_is_tensor(v) || v->id >= end)
            return false;
    }
    return true;
}

static status check_calls(const delegator *d) {
    int end = 0;
    for (int i = 0; i < d->what.call_count; i++) {
        const delegation *call = &d->what.calls[i];
        span s = call->span;
        if (s.first < end || s.end < s.first || s.end > d->from->node_count ||
            !are_tensors_before(d->from, call->operands, s.first) ||
            !are_tensors_before(d->from, call->results, s.end))
            return fail(RUSH_INVALID, "delegate: call %d is out of order or out of range", i);
        end = s.end;
    }
    return RUSH_OK;
}

static void need_all(delegator *d, value_list list) {
    for (int i = 0; i < list.count; i++)
        d->needed[list.values[i]->id] = true;
}

static bool shows_size(value_list tensors, dim size) {
    for (int i = 0; i < tensors.count; i++)
        for (int axis = 0; axis < tensors.values[i]->type.rank; axis++)
            if (tensors.values[i]->type.shape[axis] == size)
                return true;
    return false;
}

/* Whether a node of a call's span binds a size that is read later, and that the host cannot. */
static bool binds_for_others(const delegator *d, const delegation *call, value n) {
    dim size = node_bound_size(d->from->sizes, n);
    int index = size_symbol_index(d->from->sizes, size);
    return index >= 0 && d->read.has[index] && !shows_size(call->results, size);
}

/* Walks back through the nodes, which are those of `call` unless that is NULL, and tells whether
 * any has an effect. */
static bool mark_span(delegator *d, span s, const delegation *call) {
    bool has_effect = false;
    for (int id = s.end - 1; id >= s.first; id--) {
        value n = d->from->nodes[id];
        if (node_has_effect(d->from, n)) {
            has_effect = true;
            d->needed[id] |= !call || binds_for_others(d, call, n);
        }
        if (d->needed[id] && !d->replaced[id]) {
            need_all(d, (value_list){n->is.operands, n->is.operand_count});
            mention_node(&d->read, n);
        }
    }
    return has_effect;
}

static bool mark_call(delegator *d, const delegation *call) {
    value_list results = call->results;
    for (int i = 0; i < results.count; i++)
        d->replaced[results.values[i]->id] |= results.values[i]->id >= call->span.first;
    bool is_made = mark_span(d, call->span, call);
    for (int i = 0; i < results.count; i++) {
        is_made |= d->needed[results.values[i]->id];
        d->needed[results.values[i]->id] = false;
    }
    if (is_made)
        need_all(d, call->operands);
    return is_made;
}

static void mark_needed(delegator *d) {
    need_all(d, d->what.outputs);
    int end = d->from->node_count;
    for (int i = d->what.call_count - 1; i >= 0; i--) {
        mark_span(d, (span){d->what.calls[i].span.end, end}, NULL);
        d->is_made[i] = mark_call(d, &d->what.calls[i]);
        end = d->what.calls[i].span.first;
    }
    mark_span(d, (span){0, end}, NULL);
}

static void emit_call(delegator *d, const delegation *call) {
    value *operands = (value *)graph_alloc(d->to, (size_t)call->operands.count, sizeof(value));
    type *types = graph_alloc(d->to, (size_t)call->results.count, sizeof(type));
    graph_set_origin(d->to, call->origin);
    if (graph_failed(d->to))
        return;
    for (int i = 0; i < call->operands.count; i++)
        operands[i] = d->map[call->operands.values[i]->id];
    for (int i = 0; i < call->results.count; i++)
        types[i] = call->results.values[i]->type;
    value host = graph_host(d->to, call->id, call->name, operands, call->operands.count, types,
                            call->results.count);
    for (dim i = 0; i < call->results.count; i++) {
        operation read = {
            .op = OP_RESULT, .operands = &host, .operand_count = 1, .attrs = &i, .attr_count = 1};
        d->map[call->results.values[i]->id] = graph_emit(d->to, &read);
    }
    graph_set_origin(d->to, NULL);
}

static void copy_nodes(delegator *d, int *places) {
    int next = 0;
    for (int id = 0; id <= d->from->node_count && !graph_failed(d->to); id++) {
        places[id] = d->to->node_count;
        for (; next < d->what.call_count && d->what.calls[next].span.first == id; next++)
            if (d->is_made[next])
                emit_call(d, &d->what.calls[next]);
        if (id == d->from->node_count || !d->needed[id] || d->map[id])
            continue;
        value n = d->from->nodes[id];
        if (n->is.op == OP_INPUT || n->withdrawn)
            graph_fail(d->to, RUSH_INVALID, "delegate: node %d is needed, and has no value", id);
        d->map[id] =
            d->bypassed[id] ? d->map[n->is.operands[0]->id] : graph_copy_mapped(d->to, n, d->map);
    }
}

static status delegate(delegator *d, int *places) {
    value_list inputs = d->what.inputs;
    value_list outputs = d->what.outputs;
    TRY(check_calls(d));
    if (!are_tensors_before(d->from, inputs, d->from->node_count) ||
        !are_tensors_before(d->from, outputs, d->from->node_count))
        return fail(RUSH_INVALID, "delegate: an input or an output is no tensor of the graph");
    for (int i = 0; i < d->what.bypassed.count; i++) {
        value v = d->what.bypassed.values[i];
        if (!graph_owns(d->from, v) || v->is.op != OP_DETACH)
            return fail(RUSH_INVALID, "delegate: only a detach node can be bypassed");
        d->bypassed[v->id] = true;
    }
    mark_needed(d);
    for (int i = 0; i < inputs.count; i++) {
        value v = inputs.values[i];
        d->map[v->id] = graph_input(d->to, v->type, v->name);
        if (v->order)
            graph_set_order(d->to, d->map[v->id], v->order);
    }
    copy_nodes(d, places);
    for (int i = 0; i < outputs.count && !graph_failed(d->to); i++)
        graph_output(d->to, d->map[outputs.values[i]->id]);
    TRY(graph_take_error(d->to));
    return graph_check_bindings(d->to);
}

status graph_delegate(const graph *g, const delegations *what, int *places, graph **result) {
    size_t count = (size_t)g->node_count;
    arena scratch = {0};
    sizes *table = sizes_clone(g->sizes);
    delegator d = {.from = g, .what = *what};
    d.to = table ? graph_create(table) : NULL;
    sizes_release(table);
    d.map = (value *)arena_new(&scratch, count, sizeof(value));
    d.needed = arena_new(&scratch, count, sizeof(bool));
    d.replaced = arena_new(&scratch, count, sizeof(bool));
    d.bypassed = arena_new(&scratch, count, sizeof(bool));
    d.is_made = arena_new(&scratch, (size_t)what->call_count, sizeof(bool));

    status code = RUSH_NO_MEMORY;
    if (d.to && d.map && d.needed && d.replaced && d.bypassed && d.is_made &&
        mentions_start(&d.read, d.to->sizes, &scratch) == RUSH_OK)
        code = delegate(&d, places);
    arena_free(&scratch);
    if (code == RUSH_OK)
        *result = d.to;
    else
        graph_destroy(d.to);
    return code;
}

static int number_hosts_from(graph *g, int64_t *old_ids, int next) {
    for (int id = 0; id < g->node_count; id++) {
        const operation *is = &g->nodes[id]->is;
        for (int i = 0; i < REGIONS_MAX && is->regions[i]; i++)
            next = number_hosts_from(is->regions[i], old_ids, next);
        if (is->op == OP_HOST && old_ids) {
            old_ids[next] = is->attrs[0];
            *(dim *)is->attrs = next;
        }
        next += is->op == OP_HOST;
    }
    return next;
}

int graph_number_hosts(graph *g, int64_t *old_ids) {
    return number_hosts_from(g, old_ids, 0);
}
