/* Says which input, axis, symbol and source line are at fault when sizes do not fit a graph. */
#include "runtime/misfit.h"

#include <inttypes.h>

static status finish(status code, text *message) {
    fail(code, "%s", text_chars(message));
    text_free(message);
    return code;
}

static void append_input(const graph *g, int input, text *out) {
    if (g->inputs[input]->name)
        text_append(out, "input '%s'", g->inputs[input]->name);
    else
        text_append(out, "input %d", input);
}

static text describe_axis(const graph *g, const call *c, input_axis at) {
    text out = {0};
    append_input(g, at.input, &out);
    text_append(&out, " has size %" PRId64 " on axis %d", c->inputs[at.input].layout.shape[at.axis],
                at.axis);
    return out;
}

static dim declared_size(const graph *g, input_axis at) {
    return g->inputs[at.input]->type.shape[at.axis];
}

static void append_range(const sizes *table, int index, int64_t size, text *out) {
    const symbol *s = sizes_symbol(table, index);
    text_append(out, "%s is %" PRId64 ", outside its range of %" PRId64,
                sizes_symbol_label(table, index), size, s->min);
    if (s->max == INT64_MAX)
        text_append(out, " and up");
    else
        text_append(out, " to %" PRId64, s->max);
}

status misfit_type(const graph *g, const call *c, input_axis at) {
    const type *wanted = &g->inputs[at.input]->type;
    const layout *given = &c->inputs[at.input].layout;
    text message = {0};
    append_input(g, at.input, &message);
    text_append(&message, " should be %s[", dtype_name(wanted->dtype));
    for (int axis = 0; axis < wanted->rank; axis++) {
        text_append(&message, "%s", axis ? ", " : "");
        size_print(g->sizes, wanted->shape[axis], &message);
    }
    text_append(&message, "]");
    if ((unsigned)given->dtype < DTYPE_COUNT && (unsigned)given->rank <= RANK_MAX) {
        text_append(&message, ", but is %s[", dtype_name(given->dtype));
        for (int axis = 0; axis < given->rank; axis++)
            text_append(&message, "%s%" PRId64, axis ? ", " : "", given->shape[axis]);
        text_append(&message, "]");
    }
    if (at.axis == NO_AXIS)
        text_append(&message, ": the %s differs", given->dtype != wanted->dtype ? "dtype" : "rank");
    else
        text_append(&message, ": the size of axis %d is %s", at.axis,
                    given->shape[at.axis] < 0 ? "negative" : "fixed");
    return finish(RUSH_INVALID, &message);
}

status misfit_range(const graph *g, const call *c, input_axis at, int index, int64_t solution) {
    text message = describe_axis(g, c, at);
    if (size_symbol_index(g->sizes, declared_size(g, at)) < 0) {
        text_append(&message, ", which is ");
        size_print(g->sizes, declared_size(g, at), &message);
    }
    text_append(&message, ", so ");
    append_range(g->sizes, index, solution, &message);
    return finish(RUSH_GUARD_FAILED, &message);
}

status misfit_symbol(const graph *g, int index, int64_t size) {
    text message = {0};
    text_append(&message, "the size ");
    append_range(g->sizes, index, size, &message);
    return finish(RUSH_GUARD_FAILED, &message);
}

status misfit_no_solution(const graph *g, const call *c, input_axis at, int index) {
    text message = describe_axis(g, c, at);
    text_append(&message, ", which is not ");
    size_print(g->sizes, declared_size(g, at), &message);
    text_append(&message, " for any integer %s", sizes_symbol_label(g->sizes, index));
    return finish(RUSH_INVALID, &message);
}

/* The first place where a symbol stands alone, or else the first that reads it. `allowed` is true
 * for every other symbol. */
static input_axis find_source(const graph *g, int index, const bool *allowed) {
    input_axis reader = {0, NO_AXIS};
    for (input_axis at = {0}; at.input < g->input_count; at.input++) {
        for (at.axis = 0; at.axis < g->inputs[at.input]->type.rank; at.axis++) {
            dim d = declared_size(g, at);
            if (size_symbol_index(g->sizes, d) == index)
                return at;
            if (reader.axis == NO_AXIS && size_find_symbol_outside(g->sizes, d, allowed) >= 0)
                reader = at;
        }
    }
    return reader;
}

static bool may_bind(const sizes *table, value n, int index) {
    bool found = size_symbol_index(table, node_bound_size(table, n)) == index;
    for (int i = 0; i < n->is.attr_count; i++)
        found = found || size_symbol_index(table, result_bound_size(table, n, i)) == index;
    for (int i = 0; n->is.op == OP_HOST && i < n->result_count; i++)
        for (int axis = 0; axis < n->results[i].rank; axis++)
            found = found || size_symbol_index(table, n->results[i].shape[axis]) == index;
    return found;
}

static value find_binder(const graph *g, int index) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        if (may_bind(g->sizes, n, index))
            return n;
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++) {
            value inner = find_binder(n->is.regions[i], index);
            if (inner)
                return inner;
        }
    }
    return NULL;
}

static void append_source(const graph *g, int index, const bool *allowed, text *out) {
    if (sizes_symbol(g->sizes, index)->at_run_time) {
        value binder = find_binder(g, index);
        text_append(out, " from a tensor's values");
        if (binder && binder->origin)
            text_append(out, " in %s", binder->origin);
        return;
    }
    input_axis at = find_source(g, index, allowed);
    if (at.axis != NO_AXIS) {
        text_append(out, " from axis %d of ", at.axis);
        append_input(g, at.input, out);
    }
}

/* Each symbol of `d`, as in ": n is 3 from axis 0 of input 'x', m is ...". */
static void append_symbols(const graph *g, const call *c, dim d, text *out) {
    size_t count = (size_t)sizes_symbol_count(g->sizes);
    bool *used = memory_new(2, count * sizeof(bool));
    if (!used)
        return;
    bool *allowed = used + count;
    for (size_t i = 0; i < count; i++)
        allowed[i] = true;
    size_mark_symbols(g->sizes, d, used);
    const char *mark = ":";
    for (int i = 0; i < (int)count; i++) {
        if (!used[i] || c->symbols[i] == UNBOUND)
            continue;
        text_append(out, "%s %s is %" PRId64, mark, sizes_symbol_label(g->sizes, i), c->symbols[i]);
        allowed[i] = false;
        append_source(g, i, allowed, out);
        allowed[i] = true;
        mark = ",";
    }
    memory_free(used);
}

status misfit_disagreement(const graph *g, const call *c, input_axis at, int64_t expected) {
    text message = describe_axis(g, c, at);
    text_append(&message, ", where ");
    size_print(g->sizes, declared_size(g, at), &message);
    text_append(&message, " should be %" PRId64, expected);
    append_symbols(g, c, declared_size(g, at), &message);
    return finish(RUSH_INVALID, &message);
}

status misfit_guard(const graph *g, const call *c, int guard) {
    text message = {0};
    text_append(&message, "these sizes break the condition ");
    size_print(g->sizes, sizes_guard(g->sizes, guard), &message);
    if (sizes_guard_origin(g->sizes, guard))
        text_append(&message, " of %s", sizes_guard_origin(g->sizes, guard));
    append_symbols(g, c, sizes_guard(g->sizes, guard), &message);
    return finish(RUSH_GUARD_FAILED, &message);
}
