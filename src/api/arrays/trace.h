/* Traces: the graphs that calls on arrays add their nodes to.
 *
 * Outside a body, each call opens a trace of its own, which becomes a pending call of a fragment.
 * Whatever a trace reads from outside, it captures. Errors stay in its graph's builder. */
#ifndef RUSH_API_ARRAYS_TRACE_H
#define RUSH_API_ARRAYS_TRACE_H

#include "api/arrays/context.h"

/* What an input of a trace stands for: a lazy value in an outermost one, else its parent's value.
 */
typedef union capture {
    lazy *lazy;
    value value;
} capture;

struct trace {
    rush_context *context;
    uint64_t serial;
    graph *graph;
    trace *parent; /* whose sizes, as they were at its start, mean the same here */
    /* Its graph will serve many calls, so the outermost trace captures values as constants. */
    bool is_frozen;
    capture *captures; /* one for each of the last inputs */
    size_t capture_count, capture_capacity;
    int offset_count;
    int64_t next_guard;
};

/* Makes `t` the context's innermost trace, until trace_close. After a failure it is not open. */
status trace_open(trace *t, rush_context *c, bool is_frozen);
void trace_close(trace *t);

/* The array as a value of `t`. The message of a failure is as for context_find_array. */
status trace_read(trace *t, rush_array x, const char *user, const char *role, size_t index,
                  value *result);

/* A new handle for a value of `t`, which must be released before `t` closes. */
status trace_handle(trace *t, value v, rush_array *result);

/* A constant with the elements of `x`, which is evaluated. */
value trace_constant(trace *t, lazy *x);

/* graph_emit, except that where a slice or an update starts may change with no new program. */
value trace_emit(trace *t, const operation *what);

/* A new graph with every input of `t` and these outputs, and only the nodes that matter. */
status trace_extract(const trace *t, const value *outputs, int count, graph **result);

#endif
