/* One call on arrays, from its operands' handles to those of its results. */
#ifndef RUSH_API_ARRAYS_RECORDING_H
#define RUSH_API_ARRAYS_RECORDING_H

#include "api/arrays/trace.h"

typedef struct recording {
    const char *name;
    rush_context *context;
    trace *trace; /* the running body's, or else `own` */
    graph *graph; /* that trace's */
    value *operands;
    trace own;
} recording;

/* Reads the operands. Without `c`, the context is theirs. False, with the error noted and nothing
 * left to end, if it fails or the context has failed before. */
bool recording_begin(recording *r, const char *name, rush_context *c, const rush_array *operands,
                     size_t count);

/* Ends a recording, and notes `code`, the builder's error or its own. */
status recording_end_all(recording *r, status code, const value *results, int count,
                         rush_array *handles);
rush_array recording_end(recording *r, value result);

/* The result of a call whose recording could not begin. */
static inline rush_array recording_failure(const recording *r) {
    return (rush_array){r->context, 0};
}

/* Evaluates the inputs, runs the program, and gives a handle for each of its outputs. */
status run_now(rush_context *c, program *p, lazy *const *inputs, rush_array *outputs);

#endif
