/* The public functions that make a function of arrays, transform it, call it and trace it. */
#include "api/arrays/function.h"

#include "api/arrays/recording.h"

#include <string.h>

enum { COUNT_MAX = 1 << 24, DEPTH_MAX = 256 };

void function_release(function *f) {
    while (f && --f->references == 0) {
        function *inner = f->inner;
        if (f->programs)
            shelf_free(f->programs);
        arena_free(&f->memory);
        memory_free(f);
        f = inner;
    }
}

status function_trace(const function *f, trace *t, const value *inputs, value_list *outputs) {
    rush_context *c = t->context;
    if (c->depth == DEPTH_MAX)
        return fail(RUSH_UNSUPPORTED, "functions nest more than %d deep", DEPTH_MAX);
    c->depth++;
    status code = f->tracer(f, t, inputs, outputs);
    c->depth--;
    return code == RUSH_OK ? graph_take_error(t->graph) : code;
}

/* Making. */

static function *function_new(function_tracer tracer, function *inner) {
    function *f = memory_new(1, sizeof *f);
    if (!f)
        return NULL;
    *f = (function){.references = 1, .tracer = tracer, .inner = inner};
    if (inner) {
        inner->references++;
        f->input_count = inner->input_count;
    }
    return f;
}

/* A function over `of`, for its maker to complete. NULL, with the error noted, after a failure. */
static function *transform_new(rush_function of, const char *user, function_tracer tracer) {
    function *inner = NULL;
    if (context_note(of.context, context_find_function(of, user, &inner)) != RUSH_OK)
        return NULL;
    function *f = function_new(tracer, inner);
    context_note(of.context, f ? RUSH_OK : RUSH_NO_MEMORY);
    return f;
}

/* Takes over `f`, which is NULL if making it has failed already. */
static rush_function give_function(rush_context *c, function *f, status code) {
    rush_function made = {c, 0};
    if (f && code == RUSH_OK)
        code = context_add(c, (entry){.function = f}, &made.id);
    else
        function_release(f);
    context_note(c, code);
    return made;
}

rush_function rush_function_create(rush_context *c, rush_body body, void *data, size_t input_count,
                                   size_t output_count) {
    status code = context_status(c);
    if (code == RUSH_OK && !body)
        code = fail(RUSH_INVALID, "function: the body is NULL");
    if (code == RUSH_OK && (input_count > COUNT_MAX || output_count - 1 >= COUNT_MAX))
        code = fail(RUSH_INVALID, "function: it needs an output, and at most %d inputs or outputs",
                    COUNT_MAX);
    if (code != RUSH_OK)
        return give_function(c, NULL, code);
    function *f = function_new(trace_body, NULL);
    if (!f)
        return give_function(c, NULL, RUSH_NO_MEMORY);
    f->input_count = (int)input_count;
    f->body.call = body;
    f->body.data = data;
    f->body.output_count = (int)output_count;
    return give_function(c, f, RUSH_OK);
}

static bool has_inputs(const function *f, size_t first, size_t count) {
    return count > 0 && first <= (size_t)f->input_count && count <= (size_t)f->input_count - first;
}

static status describe_grad(function *f, size_t first, size_t count) {
    if (!has_inputs(f, first, count))
        return fail(RUSH_INVALID, "grad: %zu inputs from %zu on are not some of the function's %d",
                    count, first, f->input_count);
    f->grad.first = (int)first;
    f->grad.count = (int)count;
    return RUSH_OK;
}

rush_function rush_function_grad(rush_function f, size_t first, size_t count) {
    function *made = transform_new(f, "grad", trace_grad);
    return give_function(f.context, made, made ? describe_grad(made, first, count) : RUSH_OK);
}

static status describe_scan(function *f, size_t carried_count, size_t sequence_count) {
    if (!has_inputs(f, carried_count, sequence_count))
        return fail(RUSH_INVALID,
                    "scan: it needs a sequence, and has %zu carried values and %zu sequences for "
                    "the step's %d inputs",
                    carried_count, sequence_count, f->input_count);
    f->scan.carried_count = (int)carried_count;
    f->scan.sequence_count = (int)sequence_count;
    return RUSH_OK;
}

rush_function rush_function_scan(rush_function f, size_t carried_count, size_t sequence_count) {
    function *made = transform_new(f, "scan", trace_scan);
    status code = made ? describe_scan(made, carried_count, sequence_count) : RUSH_OK;
    return give_function(f.context, made, code);
}

static status describe_batch(function *f, const int32_t *inputs, size_t count) {
    TRY(check_list(inputs, count, "inputs"));
    if (count != (size_t)f->input_count)
        return fail(RUSH_INVALID, "batch: the function has %d inputs, not %zu", f->input_count,
                    count);
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        if (inputs[i] < RUSH_SHARED || inputs[i] >= 1 << RANK_MAX)
            return fail(RUSH_INVALID, "batch: input %zu is neither RUSH_SHARED nor a set of axes",
                        i);
        if (inputs[i] != RUSH_SHARED)
            f->input_count += __builtin_popcount((unsigned)inputs[i]);
        any = any || inputs[i] != RUSH_SHARED;
    }
    if (!any || f->input_count > COUNT_MAX)
        return fail(RUSH_INVALID, "batch: %s", any ? "too many inputs" : "no input is batched");
    f->batched = arena_copy(&f->memory, inputs, count * sizeof *inputs);
    return f->batched ? RUSH_OK : RUSH_NO_MEMORY;
}

rush_function rush_function_batch(rush_function f, const int32_t *inputs, size_t input_count) {
    function *made = transform_new(f, "batch", trace_batch);
    status code = made ? describe_batch(made, inputs, input_count) : RUSH_OK;
    return give_function(f.context, made, code);
}

static status describe_compile(function *f, const rush_dynamic_axis *given, size_t count) {
    TRY(check_dynamic_axes(given, count, 0, (size_t)f->input_count));
    rush_dynamic_axis *axes = arena_new(&f->memory, count, sizeof *axes);
    f->programs = arena_new(&f->memory, 1, sizeof *f->programs);
    if (!axes || !f->programs)
        return RUSH_NO_MEMORY;
    for (size_t i = 0; i < count; i++) {
        axes[i] = given[i];
        if (!given[i].name)
            continue;
        axes[i].name = arena_copy(&f->memory, given[i].name, strlen(given[i].name) + 1);
        if (!axes[i].name)
            return RUSH_NO_MEMORY;
    }
    f->dynamic.axes = axes;
    f->dynamic.axis_count = count;
    return RUSH_OK;
}

rush_function rush_function_compile(rush_function f, const rush_dynamic_axis *dynamic,
                                    size_t dynamic_count) {
    function *made = transform_new(f, "compile", trace_inner);
    status code = made ? describe_compile(made, dynamic, dynamic_count) : RUSH_OK;
    return give_function(f.context, made, code);
}

/* Calling. */

static status find_for_inputs(rush_function handle, const char *user, size_t input_count,
                              function **result) {
    TRY(context_find_function(handle, user, result));
    int wanted = (*result)->input_count;
    if (input_count != (size_t)wanted)
        return fail(RUSH_INVALID, "%s: the function takes %d input%s, not %zu", user, wanted,
                    wanted == 1 ? "" : "s", input_count);
    return RUSH_OK;
}

status function_check_output_count(int has, size_t given) {
    if (given != (size_t)has)
        return fail(RUSH_INVALID, "call: the function gives %d output%s, not %zu", has,
                    has == 1 ? "" : "s", given);
    return RUSH_OK;
}

static status call_function(rush_function handle, const rush_array *inputs, size_t input_count,
                            rush_array *outputs, size_t output_count) {
    rush_context *c = handle.context;
    function *f = NULL;
    TRY(find_for_inputs(handle, "call", input_count, &f));
    if (f->programs && !c->trace) {
        lazy **values = NULL;
        TRY(context_find_values(c, "call", inputs, input_count, &values));
        status code = function_run(f, c, values, outputs, output_count);
        memory_free((void *)values);
        return code;
    }
    recording r;
    if (!recording_begin(&r, "call", c, inputs, input_count))
        return context_status(c);
    value_list results = {0};
    status code = function_trace(f, r.trace, r.operands, &results);
    if (code == RUSH_OK)
        code = function_check_output_count(results.count, output_count);
    return recording_end_all(&r, code, results.items, results.count, outputs);
}

rush_status rush_call(rush_function f, const rush_array *inputs, size_t input_count,
                      rush_array *outputs, size_t output_count) {
    status code = check_list(outputs, output_count, "outputs");
    if (code != RUSH_OK)
        return context_note(f.context, code);
    code = context_note(f.context, call_function(f, inputs, input_count, outputs, output_count));
    for (size_t i = 0; code != RUSH_OK && i < output_count; i++)
        outputs[i] = (rush_array){f.context, 0};
    return code;
}

static status read_trace_options(const rush_trace_options *given, size_t input_count,
                                 rush_trace_options *o) {
    TRY(read_options(given, o, sizeof *o));
    TRY(check_list((const void *)o->input_names, o->input_name_count, "input names"));
    if (o->input_name_count != 0 && o->input_name_count != input_count)
        return fail(RUSH_INVALID, "trace: %zu names are given for %zu inputs", o->input_name_count,
                    input_count);
    if (o->weight_count > input_count)
        return fail(RUSH_INVALID, "trace: %zu weights are more than the %zu inputs",
                    o->weight_count, input_count);
    return check_dynamic_axes(o->dynamic, o->dynamic_count, o->weight_count, input_count);
}

static status trace_function(rush_function handle, const rush_array *inputs, size_t input_count,
                             const rush_trace_options *options, rush_graph **result) {
    rush_context *c = handle.context;
    function *f = NULL;
    rush_trace_options chosen;
    lazy **values = NULL;
    TRY(find_for_inputs(handle, "trace", input_count, &f));
    if (!result || c->trace)
        return fail(RUSH_INVALID, "trace: %s", result ? "a body cannot call it" : "result is NULL");
    TRY(read_trace_options(options, input_count, &chosen));
    TRY(context_find_values(c, "trace", inputs, input_count, &values));
    status code = function_freeze(f, c, values, &chosen, (graph **)result);
    memory_free((void *)values);
    return code;
}

rush_status rush_function_trace(rush_function f, const rush_array *inputs, size_t input_count,
                                const rush_trace_options *options, rush_graph **result) {
    return context_note(f.context, trace_function(f, inputs, input_count, options, result));
}
