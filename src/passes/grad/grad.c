/* The walk back from the outputs, which sums the gradients that reach each value. */
#include "passes/grad/grad.h"

#include "passes/grad/rule.h"
#include "passes/grad/slices.h"

/* What the walk knows of one node. */
typedef struct adjoint {
    bool varies;  /* it is one of the inputs, or a gradient can pass from it to one */
    bool reached; /* by some gradient */
    value sum;
    slice_gradient *slices;  /* not yet in the sum */
    value *result_gradients; /* of a tuple */
} adjoint;

typedef struct walk {
    graph *graph;
    adjoint *adjoints; /* by node */
    arena scratch;
} walk;

static void *walk_alloc(walk *w, int count, size_t size) {
    return graph_scratch(w->graph, &w->scratch, (size_t)count, size);
}

static bool wants(const walk *w, value n, int operand) {
    return w->adjoints[n->is.operands[operand]->id].varies && gradient_passes(n, operand);
}

static bool some_operand_wants(const walk *w, value n) {
    for (int i = 0; i < n->is.operand_count; i++)
        if (wants(w, n, i))
            return true;
    return false;
}

static void add_gradient(walk *w, value x, value dx) {
    adjoint *a = &w->adjoints[x->id];
    a->sum = emit_accumulate(w->graph, a->sum, emit_sum_to(w->graph, dx, x->type));
    a->reached = true;
}

static void pass_to_tuple(walk *w, value result, value dy) {
    value tuple = result->is.operands[0];
    adjoint *a = &w->adjoints[tuple->id];
    value *sum = &a->result_gradients[result->is.attrs[0]];
    *sum = emit_accumulate(w->graph, *sum, dy);
    a->reached = true;
}

static void pass_to_sliced(walk *w, value slice, value dy) {
    adjoint *a = &w->adjoints[slice->is.operands[0]->id];
    slice_gradient *part = walk_alloc(w, 1, sizeof *part);
    if (!part)
        return;
    *part = slice_gradient_of(w->graph, slice, dy);
    part->next = a->slices;
    a->slices = part;
    a->reached = true;
}

static void widen(walk *w, pullback *p) {
    value *x = (value *)walk_alloc(w, p->is->operand_count, sizeof(value));
    if (!x)
        return;
    for (int i = 0; i < p->is->operand_count; i++)
        x[i] = emit_widen(w->graph, p->x[i]);
    p->x = x;
    p->y = emit_widen(w->graph, p->y);
    p->dy = emit_widen(w->graph, p->dy);
}

static void apply_rule(walk *w, value n, const adjoint *a) {
    graph *g = w->graph;
    gradient_rule rule = gradient_rule_for(n->is.op);
    if (!rule.apply)
        graph_fail(g, RUSH_UNSUPPORTED, "%s: it has no gradient rule", op_table[n->is.op].name);
    int count = n->is.operand_count;
    bool *wanted = walk_alloc(w, count, sizeof(bool));
    value *dx = (value *)walk_alloc(w, count, sizeof(value));
    if (!rule.apply || !wanted || !dx)
        return;
    for (int i = 0; i < count; i++)
        wanted[i] = wants(w, n, i);

    pullback p = {&n->is, n->is.operands, n, a->sum, wanted, dx, a->result_gradients};
    if (rule.wide)
        widen(w, &p);
    if (!graph_failed(g))
        rule.apply(g, &p);
    for (int i = 0; i < count && !graph_failed(g); i++)
        if (wanted[i] && dx[i])
            add_gradient(w, n->is.operands[i], dx[i]);
}

static void step_back(walk *w, value n) {
    graph *g = w->graph;
    adjoint *a = &w->adjoints[n->id];
    graph_set_origin(g, n->origin);
    if (a->slices)
        a->sum = emit_accumulate(g, a->sum, emit_slice_gradients(g, n->type, a->slices));
    if (graph_failed(g) || !some_operand_wants(w, n))
        return;
    if (n->is.op == OP_RESULT || n->is.op == OP_BYPRODUCT)
        pass_to_tuple(w, n, a->sum);
    else if (n->is.op == OP_SLICE)
        pass_to_sliced(w, n, a->sum);
    else
        apply_rule(w, n, a);
}

static void find_what_varies(walk *w, const value *inputs, int input_count) {
    const graph *g = w->graph;
    for (int i = 0; i < input_count; i++)
        w->adjoints[inputs[i]->id].varies = dtype_is_float(inputs[i]->type.dtype);
    for (int id = 0; id < g->node_count && !graph_failed(g); id++) {
        value n = g->nodes[id];
        adjoint *a = &w->adjoints[id];
        a->varies = a->varies || some_operand_wants(w, n);
        if (op_has(n->is.op, OP_TUPLE))
            a->result_gradients = (value *)walk_alloc(w, n->result_count, sizeof(value));
        if (n->is.op == OP_FUSED)
            a->result_gradients =
                (value *)walk_alloc(w, n->is.regions[0]->output_count, sizeof(value));
    }
}

void emit_gradients(graph *g, const value *outputs, const value *seeds, int output_count,
                    const value *inputs, int input_count, value *gradients) {
    const char *callers_origin = graph_origin(g);
    int forward_count = g->node_count;
    walk w = {.graph = g};
    w.adjoints = walk_alloc(&w, forward_count, sizeof *w.adjoints);
    if (!w.adjoints)
        return;
    if (!graph_failed(g))
        find_what_varies(&w, inputs, input_count);
    for (int i = 0; i < output_count && !graph_failed(g); i++)
        if (w.adjoints[outputs[i]->id].varies)
            add_gradient(&w, outputs[i], seeds[i]);
    for (int id = forward_count - 1; id >= 0 && !graph_failed(g); id--)
        if (w.adjoints[id].reached)
            step_back(&w, g->nodes[id]);
    graph_set_origin(g, callers_origin);
    for (int i = 0; i < input_count && !graph_failed(g); i++)
        gradients[i] = w.adjoints[inputs[i]->id].sum;
    arena_free(&w.scratch);
}

static void check_tensors(graph *g, const char *role, const value *values, int count) {
    for (int i = 0; i < count; i++)
        if (!graph_owns(g, values[i]) || !value_is_tensor(values[i]))
            graph_fail(g, RUSH_INVALID, "gradients: %s %d is no tensor of the graph", role, i);
}

static void check_seed(graph *g, int index, type seed, type output) {
    bool same = seed.dtype == output.dtype && seed.rank == output.rank;
    for (int axis = 0; same && axis < seed.rank; axis++)
        same = graph_decide(g, size_apply(g->sizes, SIZE_EQ, seed.shape[axis], output.shape[axis]));
    if (same)
        return;
    text types = {0};
    type_describe(g->sizes, seed, &types);
    text_append(&types, ", and its output is ");
    type_describe(g->sizes, output, &types);
    graph_fail(g, RUSH_INVALID, "gradients: seed %d is %s", index, text_chars(&types));
    text_free(&types);
}

status graph_gradients(graph *g, const value *outputs, const value *seeds, int output_count,
                       const value *inputs, int input_count, value *gradients) {
    check_tensors(g, "output", outputs, output_count);
    check_tensors(g, "seed", seeds, output_count);
    check_tensors(g, "input", inputs, input_count);
    for (int i = 0; i < output_count && !graph_failed(g); i++)
        check_seed(g, i, seeds[i]->type, outputs[i]->type);
    TRY(graph_take_error(g));
    emit_gradients(g, outputs, seeds, output_count, inputs, input_count, gradients);
    return graph_take_error(g);
}
