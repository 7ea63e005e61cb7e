/* What each kind of function adds to a trace: a body's nodes, gradients, a loop or a batch. */
#include "api/arrays/function.h"
#include "ir/enclose.h"
#include "ir/inline.h"
#include "passes/batch/batch.h"
#include "passes/grad/emit.h"
#include "passes/grad/grad.h"

#include <string.h>

static status new_list(graph *g, int count, value_list *result) {
    *result = (value_list){(value *)graph_alloc(g, (size_t)count, sizeof(value)), count};
    return graph_take_error(g);
}

static status copy_list(graph *g, const value *items, int count, value_list *result) {
    TRY(new_list(g, count, result));
    memcpy((void *)result->items, (const void *)items, (size_t)count * sizeof(value));
    return RUSH_OK;
}

status trace_inner(const function *f, trace *t, const value *inputs, value_list *outputs) {
    return function_trace(f->inner, t, inputs, outputs);
}

/* A body. */

static status call_body(const function *f, trace *t, const value *inputs, value_list *outputs) {
    rush_array *given = graph_alloc(t->graph, (size_t)f->input_count, sizeof *given);
    rush_array *made = graph_alloc(t->graph, (size_t)f->body.output_count, sizeof *made);
    TRY(new_list(t->graph, f->body.output_count, outputs));
    for (int i = 0; i < f->input_count; i++)
        TRY(trace_handle(t, inputs[i], &given[i]));
    f->body.call(t->context, f->body.data, given, made);
    TRY(context_status(t->context));
    for (int i = 0; i < outputs->count; i++)
        TRY(trace_read(t, made[i], "call", "the body's output", (size_t)i, &outputs->items[i]));
    return RUSH_OK;
}

status trace_body(const function *f, trace *t, const value *inputs, value_list *outputs) {
    rush_context *c = t->context;
    uint64_t outer_floor = c->floor;
    c->floor = rush_context_mark(c);
    status code = call_body(f, t, inputs, outputs);
    rush_context_release(c, c->floor, NULL, 0);
    c->floor = outer_floor;
    return code;
}

/* The values of `x` in a node of their own, apart from any other use of `x`. */
static value set_apart(graph *g, value x) {
    return emit_binary(g, OP_DETACH, x, x);
}

/* Gradients. */

static status check_float(value v, const char *role, int index) {
    if (!dtype_is_float(v->type.dtype))
        return fail(RUSH_INVALID, "grad: %s %d is %s, and must be float", role, index,
                    dtype_name(v->type.dtype));
    return RUSH_OK;
}

status trace_grad(const function *f, trace *t, const value *inputs, value_list *outputs) {
    graph *g = t->graph;
    int count = f->grad.count;
    value_list given;
    TRY(copy_list(g, inputs, f->input_count, &given));
    value *xs = given.items + f->grad.first;
    for (int i = 0; i < count; i++) {
        TRY(check_float(xs[i], "input", f->grad.first + i));
        xs[i] = set_apart(g, xs[i]);
    }
    TRY(graph_take_error(g));

    value_list ys;
    TRY(function_trace(f->inner, t, given.items, &ys));
    TRY(check_float(ys.items[0], "output", 0));
    value ones = emit_full(g, ys.items[0]->type, 1);
    TRY(new_list(g, count + ys.count, outputs));
    TRY(graph_gradients(g, ys.items, &ones, 1, xs, count, outputs->items));
    for (int i = 0; i < count; i++)
        if (!outputs->items[i])
            outputs->items[i] = emit_zeros(g, xs[i]->type);
    for (int i = 0; i < ys.count; i++)
        outputs->items[count + i] = ys.items[i];
    return RUSH_OK;
}

/* Loops. The step is traced in line, and its nodes are then moved into a region. */

/* Makes it a guard that the sizes are equal, unless they are known or seen to differ. */
static bool require_equal(graph *g, dim a, dim b) {
    return graph_decide(g, size_apply(g->sizes, SIZE_EQ, a, b));
}

static void reject_pair(graph *g, const char *problem, int index, value a, value b) {
    text both = {0};
    type_describe(g->sizes, a->type, &both);
    text_append(&both, " and ");
    type_describe(g->sizes, b->type, &both);
    graph_fail(g, RUSH_INVALID, "scan: input %d %s: %s", index, problem, text_chars(&both));
    text_free(&both);
}

static status check_sequences(graph *g, const value *inputs, int first, int count) {
    for (int i = first; i < first + count; i++) {
        if (inputs[i]->type.rank == 0)
            return fail(RUSH_INVALID, "scan: input %d is a sequence, and has no axis", i);
        if (!require_equal(g, inputs[first]->type.shape[0], inputs[i]->type.shape[0]))
            reject_pair(g, "must be as long as the first sequence", i, inputs[i], inputs[first]);
    }
    return graph_take_error(g);
}

static status check_carried(graph *g, const value *inputs, int count, value_list next) {
    if (next.count < count)
        return fail(RUSH_INVALID, "scan: %d values are carried, and the step gives only %d", count,
                    next.count);
    for (int i = 0; i < count; i++) {
        const type *before = &inputs[i]->type;
        const type *after = &next.items[i]->type;
        bool same = before->dtype == after->dtype && before->rank == after->rank;
        for (int axis = 0; same && axis < before->rank; axis++)
            same = require_equal(g, before->shape[axis], after->shape[axis]);
        if (!same)
            reject_pair(g, "is carried, and has two types", i, inputs[i], next.items[i]);
    }
    return graph_take_error(g);
}

/* A size that a step finds for itself has no value outside the loop, and may differ between steps.
 * Such symbols come after the first `old_count`. */
static status check_stacked(graph *g, int old_count, int first, value_list next) {
    int count = sizes_symbol_count(g->sizes);
    bool *is_steady = graph_alloc(g, (size_t)count, sizeof(bool));
    TRY(graph_take_error(g));
    for (int i = 0; i < count; i++)
        is_steady[i] = i < old_count || !sizes_symbol(g->sizes, i)->at_run_time;
    for (int i = first; i < next.count; i++)
        for (int axis = 0; axis < next.items[i]->type.rank; axis++)
            if (size_find_symbol_outside(g->sizes, size_along(g, next.items[i], axis), is_steady) >=
                0)
                return fail(RUSH_INVALID,
                            "scan: output %d cannot be stacked, since the size of its axis %d "
                            "depends on the step's values",
                            i, axis);
    return RUSH_OK;
}

/* Fills `body` with the nodes of one iteration, which take and give what a while's region does. */
static status trace_step(const function *f, trace *t, const value *inputs, passage *body) {
    graph *g = t->graph;
    int carried = f->scan.carried_count;
    value_list given;
    value_list parameters;
    TRY(copy_list(g, inputs, f->input_count, &given));
    TRY(new_list(g, 1 + carried, &parameters));
    body->first = g->node_count;
    value iteration = parameters.items[0] = set_apart(g, graph_integer(g, RUSH_I64, 0));
    for (int i = 0; i < carried; i++)
        given.items[i] = parameters.items[1 + i] = set_apart(g, inputs[i]);
    for (int i = carried; i < carried + f->scan.sequence_count; i++)
        given.items[i] = emit_take(g, inputs[i], iteration, 0);
    TRY(graph_take_error(g));

    value_list next;
    value_list results;
    int symbol_count = sizes_symbol_count(g->sizes);
    TRY(function_trace(f->inner, t, given.items, &next));
    TRY(check_carried(g, inputs, carried, next));
    TRY(check_stacked(g, symbol_count, carried, next));
    TRY(new_list(g, 1 + next.count, &results));
    results.items[0] = graph_integer(g, RUSH_BOOL, 1);
    for (int i = 0; i < next.count; i++)
        results.items[1 + i] = next.items[i];
    *body = (passage){body->first,      g->node_count, parameters.items,
                      parameters.count, results.items, results.count};
    return graph_take_error(g);
}

status trace_scan(const function *f, trace *t, const value *inputs, value_list *outputs) {
    graph *g = t->graph;
    int carried = f->scan.carried_count;
    passage body;
    value_list operands;
    TRY(check_sequences(g, inputs, carried, f->scan.sequence_count));
    TRY(trace_step(f, t, inputs, &body));
    TRY(new_list(g, body.output_count - 1, outputs));
    TRY(new_list(g, 1 + carried, &operands));
    operands.items[0] = graph_integer(g, RUSH_BOOL, 1);
    for (int i = 0; i < carried; i++)
        operands.items[1 + i] = inputs[i];
    dim length = size_along(g, inputs[carried], 0);
    const dim attrs[] = {carried, length, length};
    const operation loop = {OP_WHILE, operands.count, WHILE_VARYING, operands.items, attrs, {0},
                            {0}};
    TRY(graph_take_error(g));
    value tuple = graph_enclose(g, &loop, &body, NULL, 0);
    for (int i = 0; i < outputs->count; i++)
        outputs->items[i] = emit_result(g, tuple, i);
    return RUSH_OK;
}

/* Batches. One example is traced by itself, and its graph is batched and then copied in. */

/* An input with the type of one example, from the packed values of them all. */
static value add_example(graph *g, int index, value packed, uint32_t ragged) {
    int rank = packed->type.rank - 1 + __builtin_popcount(ragged);
    if (packed->type.rank == 0 || rank > RANK_MAX || ragged >> rank != 0)
        return graph_fail(g, RUSH_INVALID,
                          "batch: input %d has rank %d, which does not fit packed examples with "
                          "the ragged axes 0x%x",
                          index, packed->type.rank, ragged);
    dim shape[RANK_MAX];
    const dim *rest = packed->type.shape + 1;
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = ragged >> axis & 1
                          ? size_symbol(g->sizes, (symbol){.max = INT64_MAX, .hint = NO_HINT})
                          : *rest++;
    return graph_input(g, (type){packed->type.dtype, rank, shape}, NULL);
}

/* The graph of one example. Its inputs are the inner function's, and then what it has captured. */
static status trace_example(const function *f, trace *example, const value *inputs,
                            graph **result) {
    graph *g = example->graph;
    value_list given;
    value_list outputs;
    TRY(new_list(g, f->inner->input_count, &given));
    for (int i = 0, place = 0; i < given.count; i++, place++) {
        if (f->batched[i] == RUSH_SHARED) {
            given.items[i] = graph_input(g, inputs[place]->type, NULL);
        } else {
            given.items[i] = add_example(g, place, inputs[place], (uint32_t)f->batched[i]);
            place += __builtin_popcount((unsigned)f->batched[i]);
        }
    }
    TRY(graph_take_error(g));
    TRY(function_trace(f->inner, example, given.items, &outputs));
    return trace_extract(example, outputs.items, outputs.count, result);
}

static status batch_example(const function *f, trace *example, const value *inputs,
                            graph **result) {
    graph *one = NULL;
    TRY(trace_example(f, example, inputs, &one));
    batch_input *roles = graph_alloc(one, (size_t)one->input_count, sizeof *roles);
    for (int i = 0; roles && i < f->inner->input_count; i++)
        if (f->batched[i] != RUSH_SHARED)
            roles[i] = (batch_input){true, (uint32_t)f->batched[i]};
    batch_result made = {0};
    status code = roles ? graph_batch(one, roles, &made) : graph_take_error(one);
    graph_destroy(one);
    *result = made.graph;
    return code;
}

static status copy_in(const trace *example, inlining *plan, const value *inputs,
                      value_list *outputs) {
    trace *t = example->parent;
    int given_count = plan->callee->input_count - (int)example->capture_count;
    value_list operands;
    TRY(new_list(t->graph, plan->callee->input_count, &operands));
    TRY(new_list(t->graph, plan->callee->output_count, outputs));
    for (int i = 0; i < operands.count; i++)
        operands.items[i] = i < given_count ? inputs[i] : example->captures[i - given_count].value;
    plan->operands = operands.items;
    plan->next_guard = t->next_guard;
    TRY(graph_inline(t->graph, plan, outputs->items));
    t->next_guard = plan->next_guard;
    return RUSH_OK;
}

status trace_batch(const function *f, trace *t, const value *inputs, value_list *outputs) {
    inlining plan = {.inherited_symbols = sizes_symbol_count(t->graph->sizes)};
    trace example;
    graph *batched = NULL;
    TRY(trace_open(&example, t->context, t->is_frozen));
    status code = batch_example(f, &example, inputs, &batched);
    plan.callee = batched;
    if (batched)
        code = copy_in(&example, &plan, inputs, outputs);
    graph_destroy(batched);
    trace_close(&example);
    return code;
}
