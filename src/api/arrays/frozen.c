/* A function as a graph that stands by itself, and the programs of a compiled function. */
#include "api/arrays/function.h"
#include "api/arrays/recording.h"
#include "ir/rewrite.h"

#include <inttypes.h>
#include <string.h>

static int64_t limit_of(const rush_dynamic_axis *a) {
    return a->max == 0 ? INT64_MAX : a->max;
}

static bool share_name(const rush_dynamic_axis *a, const rush_dynamic_axis *b) {
    return a->name && b->name && strcmp(a->name, b->name) == 0;
}

status check_dynamic_axes(const rush_dynamic_axis *axes, size_t count, size_t first,
                          size_t input_count) {
    TRY(check_list(axes, count, "dynamic axes"));
    for (size_t i = 0; i < count; i++) {
        const rush_dynamic_axis *a = &axes[i];
        const char *problem = NULL;
        if (a->input < first || a->input >= input_count)
            problem = a->input < first ? "is of a weight" : "is of no input";
        if (a->min < 0 || a->min > limit_of(a))
            problem = "has a range that is empty or negative";
        for (const rush_dynamic_axis *b = axes; b < a; b++) {
            if (b->input == a->input && b->axis == a->axis)
                problem = "is given twice";
            if (share_name(a, b) && (a->min != b->min || limit_of(a) != limit_of(b)))
                problem = "has the name of another, and not its range";
        }
        if (problem)
            return fail(RUSH_INVALID, "dynamic axis %zu %s", i, problem);
    }
    return RUSH_OK;
}

/* That the inputs have these axes, within their ranges, and that those of one name agree. */
static status check_dynamic_sizes(const rush_dynamic_axis *axes, size_t count,
                                  lazy *const *inputs) {
    for (size_t i = 0; i < count; i++) {
        const rush_dynamic_axis *a = &axes[i];
        const layout *l = &lazy_tensor(inputs[a->input])->layout;
        if (a->axis < 0 || a->axis >= l->rank)
            return fail(RUSH_INVALID, "input %zu has rank %d, and so no dynamic axis %d", a->input,
                        l->rank, (int)a->axis);
        const char *problem = NULL;
        if (l->shape[a->axis] < a->min || l->shape[a->axis] > limit_of(a))
            problem = "is outside its range";
        for (const rush_dynamic_axis *b = axes; b < a; b++)
            if (share_name(a, b) &&
                lazy_tensor(inputs[b->input])->layout.shape[b->axis] != l->shape[a->axis])
                problem = "differs from another axis of that name";
        if (problem)
            return fail(RUSH_INVALID, "input %zu has size %" PRId64 " on axis %d, which %s",
                        a->input, l->shape[a->axis], (int)a->axis, problem);
    }
    return RUSH_OK;
}

/* Fills `types` with those of the inputs, with a symbol on each dynamic axis. */
static void find_types(graph *g, const rush_trace_options *o, lazy *const *inputs, int count,
                       layout *types) {
    for (int i = 0; i < count; i++)
        types[i] = lazy_tensor(inputs[i])->layout;
    for (size_t i = 0; i < o->dynamic_count; i++) {
        const rush_dynamic_axis *a = &o->dynamic[i];
        const rush_dynamic_axis *first = o->dynamic;
        while (first < a && !share_name(first, a))
            first++;
        dim *size = &types[a->input].shape[a->axis];
        *size = first < a ? types[first->input].shape[first->axis]
                          : size_symbol(g->sizes, (symbol){a->name, a->min, limit_of(a), *size, 0});
    }
}

static status freeze(const function *f, trace *t, lazy *const *inputs, const rush_trace_options *o,
                     graph **result) {
    graph *g = t->graph;
    layout *types = graph_alloc(g, (size_t)f->input_count, sizeof *types);
    value *values = (value *)graph_alloc(g, (size_t)f->input_count, sizeof(value));
    TRY(graph_take_error(g));
    find_types(g, o, inputs, f->input_count, types);
    for (int i = 0; i < f->input_count; i++) {
        const char *name = o->input_name_count > 0 ? o->input_names[i] : NULL;
        values[i] =
            (size_t)i < o->weight_count
                ? graph_set_name(g, trace_constant(t, inputs[i]), name)
                : graph_input(g, (type){types[i].dtype, types[i].rank, types[i].shape}, name);
    }
    TRY(graph_take_error(g));
    value_list outputs = {0};
    TRY(function_trace(f, t, values, &outputs));
    return trace_extract(t, outputs.items, outputs.count, result);
}

status function_freeze(const function *f, rush_context *c, lazy *const *inputs,
                       const rush_trace_options *options, graph **result) {
    TRY(check_dynamic_sizes(options->dynamic, options->dynamic_count, inputs));
    TRY(context_evaluate(c, inputs, (int)options->weight_count));
    trace t;
    TRY(trace_open(&t, c, true));
    status code = freeze(f, &t, inputs, options, result);
    trace_close(&t);
    return code;
}

/* An input's type as a key, with no padding. */
typedef struct type_key {
    int64_t dtype, rank;
    int64_t shape[RANK_MAX]; /* -1 on a dynamic axis */
} type_key;

static void describe_inputs(const function *f, lazy *const *inputs, type_key *keys) {
    for (int i = 0; i < f->input_count; i++) {
        const layout *l = &lazy_tensor(inputs[i])->layout;
        keys[i].dtype = l->dtype;
        keys[i].rank = l->rank;
        memcpy(keys[i].shape, l->shape, (size_t)l->rank * sizeof *l->shape);
    }
    for (size_t i = 0; i < f->dynamic.axis_count; i++)
        keys[f->dynamic.axes[i].input].shape[f->dynamic.axes[i].axis] = -1;
}

static status find_program(function *f, rush_context *c, lazy *const *inputs, type_key *keys,
                           program **result) {
    size_t bytes = (size_t)f->input_count * sizeof *keys;
    describe_inputs(f, inputs, keys);
    *result = shelf_find(f->programs, keys, bytes);
    if (*result)
        return RUSH_OK;
    const rush_trace_options options = {.dynamic = f->dynamic.axes,
                                        .dynamic_count = f->dynamic.axis_count};
    graph *g = NULL;
    TRY(function_freeze(f, c, inputs, &options, &g));
    status code = shelf_add(f->programs, keys, bytes, g, c->backend, result);
    c->compiles += code == RUSH_OK;
    graph_destroy(g);
    return code;
}

status function_run(function *f, rush_context *c, lazy *const *inputs, rush_array *outputs,
                    size_t output_count) {
    TRY(check_dynamic_sizes(f->dynamic.axes, f->dynamic.axis_count, inputs));
    type_key *keys = memory_new((size_t)f->input_count, sizeof *keys);
    program *p = NULL;
    status code = keys ? find_program(f, c, inputs, keys, &p) : RUSH_NO_MEMORY;
    memory_free(keys);
    TRY(code);
    TRY(function_check_output_count(program_graph(p)->output_count, output_count));
    return run_now(c, p, inputs, outputs);
}
