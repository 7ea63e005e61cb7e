/* Binds symbols and checks sizes: those of the inputs, and those found during the run. */
#include "runtime/execution.h"

#include <stdio.h>

/* A guard that overflows or divides by zero does not hold. One that lacks a symbol still may. */
static bool guard_breaks(const sizes *table, dim guard, const int64_t *symbols) {
    int64_t holds = 0;
    if (size_evaluate(table, guard, symbols, &holds))
        return !holds;
    return size_is_bound(table, guard, symbols);
}

int program_failed_guard(const program *p, const int64_t *symbols) {
    const sizes *table = p->graph->sizes;
    int count = sizes_guard_count(table);
    for (int i = 0; i < count; i++)
        if (guard_breaks(table, sizes_guard(table, i), symbols))
            return i;
    return -1;
}

static status fail_guard(const sizes *table, dim guard) {
    text spelling = {0};
    size_print(table, guard, &spelling);
    fail(RUSH_GUARD_FAILED, "these sizes break the condition %s", text_chars(&spelling));
    text_free(&spelling);
    return RUSH_GUARD_FAILED;
}

static status check_range(const sizes *table, int index, int64_t size) {
    const symbol *s = sizes_symbol(table, index);
    if (size >= s->min && size <= s->max)
        return RUSH_OK;
    char numbered[16];
    (void)snprintf(numbered, sizeof numbered, "s%d", index);
    return fail(RUSH_GUARD_FAILED, "the size %s is %lld, outside its range of %lld to %lld",
                s->name ? s->name : numbered, (long long)size, (long long)s->min,
                (long long)s->max);
}

static status fail_input(const program *p, int input, const layout *given) {
    const type *wanted = &p->graph->inputs[input]->type;
    const char *name = p->graph->inputs[input]->name;
    text message = {0};
    text_append(&message, "input %d", input);
    if (name)
        text_append(&message, " (%s)", name);
    text_append(&message, " should be %s[", dtype_name(wanted->dtype));
    for (int axis = 0; axis < wanted->rank; axis++) {
        text_append(&message, "%s", axis ? ", " : "");
        size_print(p->graph->sizes, wanted->shape[axis], &message);
    }
    text_append(&message, "]");
    if ((unsigned)given->dtype < DTYPE_COUNT && (unsigned)given->rank <= RANK_MAX) {
        text_append(&message, ", but is %s[", dtype_name(given->dtype));
        for (int axis = 0; axis < given->rank; axis++)
            text_append(&message, axis ? ", %lld" : "%lld", (long long)given->shape[axis]);
        text_append(&message, "]");
    }
    fail(RUSH_INVALID, "%s", text_chars(&message));
    text_free(&message);
    return RUSH_INVALID;
}

/* Checks all of an input that needs no symbols, and binds those that stand alone in its shape. */
static bool bind_input(const sizes *table, const type *wanted, const layout *given,
                       int64_t *symbols) {
    if (given->dtype != wanted->dtype || given->rank != wanted->rank)
        return false;
    for (int axis = 0; axis < wanted->rank; axis++) {
        dim d = wanted->shape[axis];
        if (given->shape[axis] < 0 || (dim_is_number(d) && d != given->shape[axis]))
            return false;
        int index = dim_is_number(d) ? -1 : size_symbol_index(table, d);
        if (index >= 0 && symbols[index] == UNBOUND)
            symbols[index] = given->shape[axis];
    }
    return true;
}

static status check_symbolic_input(const program *p, const call *c, int input) {
    const type *wanted = &p->graph->inputs[input]->type;
    const layout *given = &c->inputs[input].layout;
    for (int axis = 0; axis < wanted->rank; axis++) {
        int64_t size = 0;
        if (dim_is_number(wanted->shape[axis]))
            continue;
        TRY(evaluate_size(p->graph->sizes, wanted->shape[axis], c->symbols, &size));
        if (size != given->shape[axis])
            return fail_input(p, input, given);
    }
    return RUSH_OK;
}

status symbols_enter(const program *p, call *c) {
    const graph *g = p->graph;
    for (int i = 0; i < g->input_count; i++)
        if (!bind_input(g->sizes, &g->inputs[i]->type, &c->inputs[i].layout, c->symbols))
            return fail_input(p, i, &c->inputs[i].layout);
    int count = sizes_symbol_count(g->sizes);
    if (count == 0)
        return RUSH_OK;
    for (int i = 0; i < count; i++)
        if (c->symbols[i] != UNBOUND)
            TRY(check_range(g->sizes, i, c->symbols[i]));
    int broken = program_failed_guard(p, c->symbols);
    if (broken >= 0)
        return fail_guard(g->sizes, sizes_guard(g->sizes, broken));
    for (int i = 0; i < g->input_count; i++)
        TRY(check_symbolic_input(p, c, i));
    return RUSH_OK;
}

status fail_at(const graph *g, value n, status code, const char *what) {
    text description = {0};
    node_describe(g, n, &description);
    fail(code, "%s: %s", text_chars(&description), what);
    text_free(&description);
    return code;
}

static status check_bound(const execution *e, int index, int64_t size) {
    TRY(check_range(e->sizes, index, size));
    const program *p = e->program;
    for (int i = 0; i < p->late_guard_count; i++)
        if (guard_breaks(e->sizes, p->late_guards[i], e->call->symbols))
            return fail_guard(e->sizes, p->late_guards[i]);
    return RUSH_OK;
}

status symbols_bind(execution *e, value binder, dim d, int64_t size) {
    int index = dim_is_number(d) ? -1 : size_symbol_index(e->sizes, d);
    if (index < 0 || !sizes_symbol(e->sizes, index)->at_run_time ||
        e->call->symbols[index] != UNBOUND)
        return RUSH_OK;
    e->call->symbols[index] = size;
    e->bound[e->bound_count++] = index;
    status outcome = check_bound(e, index, size);
    if (outcome != RUSH_OK)
        return fail_at(e->program->graph, binder, outcome, status_message());
    return RUSH_OK;
}

status symbols_expect(execution *e, value checker, dim d, int64_t size) {
    int64_t expected = 0;
    TRY(evaluate_size(e->sizes, d, e->call->symbols, &expected));
    if (size == expected)
        return RUSH_OK;
    fail(RUSH_GUARD_FAILED, "gave a size of %lld where the graph has %lld", (long long)size,
         (long long)expected);
    return fail_at(e->program->graph, checker, RUSH_GUARD_FAILED, status_message());
}
