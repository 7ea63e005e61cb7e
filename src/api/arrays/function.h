/* Functions of arrays: a caller's body, or a transform of another function. */
#ifndef RUSH_API_ARRAYS_FUNCTION_H
#define RUSH_API_ARRAYS_FUNCTION_H

#include "api/arrays/trace.h"

typedef struct value_list {
    value *items; /* they last as long as the trace that they belong to */
    int count;
} value_list;

/* Adds the function's nodes to `t`, which is the innermost trace. */
typedef status (*function_tracer)(const function *f, trace *t, const value *inputs,
                                  value_list *outputs);

struct function {
    int references;
    function_tracer tracer;
    function *inner; /* of a transform */
    int input_count;
    arena memory;
    union {
        struct {
            rush_body call;
            void *data;
            int output_count;
        } body;
        struct {
            int first, count;
        } grad;
        struct {
            int carried_count, sequence_count;
        } scan;
        const int32_t *batched; /* for each input of the inner function */
        struct {
            const rush_dynamic_axis *axes;
            size_t axis_count;
        } dynamic;
    };
    shelf *programs; /* only of a compiled function */
};

/* Accepts NULL. */
void function_release(function *f);

/* Calls its tracer. The builder's error is the result, too. */
status function_trace(const function *f, trace *t, const value *inputs, value_list *outputs);

status function_check_output_count(int has, size_t given);

/* The tracers, in transforms.c. */
status trace_body(const function *f, trace *t, const value *inputs, value_list *outputs);
status trace_grad(const function *f, trace *t, const value *inputs, value_list *outputs);
status trace_batch(const function *f, trace *t, const value *inputs, value_list *outputs);
status trace_scan(const function *f, trace *t, const value *inputs, value_list *outputs);
status trace_inner(const function *f, trace *t, const value *inputs, value_list *outputs);

/* Whole graphs of functions, in frozen.c. No trace may be open. */

/* That each names an input from `first` up to `input_count`, and has a range. */
status check_dynamic_axes(const rush_dynamic_axis *axes, size_t count, size_t first,
                          size_t input_count);

status function_freeze(const function *f, rush_context *c, lazy *const *inputs,
                       const rush_trace_options *options, graph **result);

/* Runs a compiled function's program for these inputs, which is made if there is none. */
status function_run(function *f, rush_context *c, lazy *const *inputs, rush_array *outputs,
                    size_t output_count);

#endif
