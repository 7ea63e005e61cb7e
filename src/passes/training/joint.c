/* Builds a joint: divides the graph, has each part choose what to save, and lists the outputs. */
#include "passes/grad/paths.h"
#include "passes/rewriter.h"
#include "passes/training/part.h"

status assembly_add_output(assembly *a, value v, int *slot) {
    if (!memory_reserve((void *)&a->outputs, &a->output_capacity, a->output_count + 1,
                        sizeof(value)))
        return RUSH_NO_MEMORY;
    *slot = a->whole->input_count + (int)a->output_count;
    a->outputs[a->output_count++] = v;
    return RUSH_OK;
}

/* Lists the caller's outputs, and in `results` those that need a gradient. Each of those gets a
 * node of its own, since it will be a tensor of its own. */
static status list_results(assembly *a, const bool *needs_grad, value *results, int *count) {
    graph *g = a->whole;
    bool *taken = arena_new(&a->scratch, (size_t)g->node_count, sizeof(bool));
    if (!taken)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < g->output_count; i++) {
        value v = g->outputs[i];
        bool flagged =
            needs_grad ? needs_grad[i] && dtype_is_float(v->type.dtype) : a->varies[v->id];
        if (flagged && (v->is.op == OP_INPUT || taken[v->id]))
            v = graph_emit(g, &(operation){.op = OP_COPY, .operand_count = 1, .operands = &v});
        else
            taken[v->id] |= flagged;
        int slot = 0;
        TRY(graph_take_error(g));
        TRY(assembly_add_output(a, v, &slot));
        if (flagged) {
            results[(*count)++] = v;
            a->nodes[v->id] = (standing){slot, CUSTODY_CALLER, false, NO_TENSOR, NULL};
        }
    }
    return RUSH_OK;
}

static status find_parts(assembly *a, const input_role *roles, const bool *needs_grad) {
    graph *g = a->whole;
    size_t room = (size_t)g->node_count + (size_t)g->output_count;
    value *results = arena_new(&a->scratch, (size_t)g->output_count, sizeof(value));
    a->varies = arena_new(&a->scratch, room, sizeof(bool));
    a->nodes = arena_new(&a->scratch, room, sizeof(standing));
    if (!results || !a->varies || !a->nodes)
        return RUSH_NO_MEMORY;
    for (size_t id = 0; id < room; id++)
        a->nodes[id].slot = a->nodes[id].plain_slot = NO_TENSOR;
    for (int i = 0; i < g->input_count; i++) {
        value x = g->inputs[i];
        a->varies[x->id] = roles[i].needs_grad && dtype_is_float(x->type.dtype);
        a->nodes[x->id].slot = i;
        a->nodes[x->id].custody = roles[i].overwritten ? CUSTODY_NONE : CUSTODY_CALLER;
    }
    mark_gradient_sources(g, false, a->varies);

    int count = 0;
    TRY(list_results(a, needs_grad, results, &count));
    for (int i = 0; i < count; i++)
        a->varies[results[i]->id] = true;
    mark_gradient_sources(g, false, a->varies);
    return divide(g, a->varies, results, count, &a->scratch, &a->division);
}

/* Gives a tensor to each value that passes between parts, and chains each part's outputs. */
static status place_values(assembly *a) {
    const graph *g = a->whole;
    for (size_t i = 0; i < a->output_count; i++) {
        standing *s = &a->nodes[a->outputs[i]->id];
        if (s->slot == NO_TENSOR && !a->varies[a->outputs[i]->id])
            *s = (standing){g->input_count + (int)i, CUSTODY_CALLER, false, NO_TENSOR, NULL};
    }
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        standing *s = &a->nodes[id];
        s->constant = n->is.op != OP_INPUT && !op_has(n->is.op, OP_TUPLE) && !a->varies[id];
        for (int i = 0; i < n->is.operand_count; i++)
            s->constant &= a->nodes[n->is.operands[i]->id].constant;
        if (!a->division.crosses[id])
            continue;
        s->next_output = a->first_outputs[a->division.part[id]];
        a->first_outputs[a->division.part[id]] = n;
        if (s->slot == NO_TENSOR) {
            s->custody = CUSTODY_PRIVATE;
            TRY(assembly_add_output(a, n, &s->slot));
        }
    }
    return RUSH_OK;
}

static bool binds_symbols(const graph *g) {
    for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
        if (sizes_symbol(g->sizes, i)->at_run_time)
            return true;
    return false;
}

/* A node that a part has appended moves up to its last operand, so that the operand need not stay
 * in memory. One that may fail stays behind the guards, and all stay behind a symbol's binder. */
static status copy_in_order(assembly *a, int written, graph *to, value *map) {
    const graph *g = a->whole;
    int *after = arena_new(&a->scratch, (size_t)g->node_count, sizeof(int));
    value *followers = arena_new(&a->scratch, (size_t)g->node_count, sizeof(value));
    if (!after || !followers)
        return RUSH_NO_MEMORY;
    bool movable = !binds_symbols(g);
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        after[id] = id < written ? id : movable && !node_may_fail(n) ? 0 : written - 1;
        for (int i = 0; i < n->is.operand_count; i++)
            if (after[n->is.operands[i]->id] > after[id])
                after[id] = after[n->is.operands[i]->id];
    }
    for (int id = g->node_count - 1; id >= written; id--) {
        followers[id] = followers[after[id]];
        followers[after[id]] = g->nodes[id];
    }
    for (int id = 0; id < written; id++)
        for (value n = g->nodes[id]; n; n = followers[n->id])
            map[n->id] = graph_copy_mapped(to, n, map);
    return RUSH_OK;
}

static status make_forward(assembly *a, const graph *given, int written) {
    graph *to = a->joint->forward = graph_create(a->whole->sizes);
    value *map = arena_new(&a->scratch, (size_t)a->whole->node_count, sizeof(value));
    delivery *deliveries = arena_new(&a->scratch, a->output_count, sizeof(delivery));
    if (!to || !map || !deliveries)
        return RUSH_NO_MEMORY;
    TRY(copy_in_order(a, written, to, map));
    for (int i = 0; i < (int)a->output_count; i++) {
        graph_output(to, map[a->outputs[i]->id]);
        deliveries[i].any_order = i >= given->output_count;
        for (int axis = 0; axis < RANK_MAX; axis++)
            deliveries[i].order[axis] = (uint8_t)axis;
        if (given->deliveries && i < given->output_count)
            deliveries[i] = given->deliveries[i];
    }
    graph_set_deliveries(to, deliveries);
    return graph_take_error(to);
}

static status assemble(assembly *a, const graph *g, const input_role *roles,
                       const bool *needs_grad) {
    TRY(graph_extract(g, g->inputs, g->input_count, g->outputs, g->output_count, true, &a->whole));
    int written = a->whole->node_count;
    TRY(find_parts(a, roles, needs_grad));

    joint *j = a->joint;
    size_t parts = (size_t)a->division.part_count;
    j->parts = arena_new(&j->memory, parts, sizeof(part));
    a->first_outputs = arena_new(&a->scratch, parts, sizeof(value));
    a->map = arena_new(&a->scratch, (size_t)a->whole->node_count, sizeof(value));
    if (!j->parts || !a->first_outputs || !a->map ||
        !ancestry_prepare(&a->ancestry, a->whole, &a->scratch))
        return RUSH_NO_MEMORY;
    j->part_count = a->division.part_count;
    TRY(place_values(a));
    for (int i = 0; i < j->part_count; i++)
        TRY(part_build(a, i));
    return make_forward(a, g, written);
}

status joint_create(const graph *g, const input_role *roles, const bool *needs_grad,
                    joint **result) {
    assembly a = {.joint = memory_new(1, sizeof(joint))};
    if (!a.joint)
        return RUSH_NO_MEMORY;
    status outcome = assemble(&a, g, roles, needs_grad);
    graph_destroy(a.whole);
    memory_free((void *)a.outputs);
    arena_free(&a.scratch);
    if (outcome == RUSH_OK)
        *result = a.joint;
    else
        joint_destroy(a.joint);
    return outcome;
}

void joint_destroy(joint *j) {
    if (!j)
        return;
    for (int i = 0; i < j->part_count; i++)
        graph_destroy(j->parts[i].graph);
    graph_destroy(j->forward);
    arena_free(&j->memory);
    memory_free(j);
}

const graph *joint_forward(const joint *j) {
    return j->forward;
}

int joint_part_count(const joint *j) {
    return j->part_count;
}

const joint_part *joint_part_at(const joint *j, int index) {
    return &j->parts[index].shown;
}
