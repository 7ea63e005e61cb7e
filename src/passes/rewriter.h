/* What every pass stands on: one walk over the live nodes of a graph, building a new one. */
#ifndef RUSH_PASSES_REWRITER_H
#define RUSH_PASSES_REWRITER_H

#include "ir/rewrite.h"
#include "ir/target.h"

typedef struct rewriter rewriter;

/* Walks with rewriter_next, and maps each node that it keeps. Errors are left in `to`. */
typedef void pass(rewriter *r);

/* Arrays are indexed by the ids of `from`. */
struct rewriter {
    const graph *from;
    graph *to;
    const target *target;

    bool *live; /* an input, an effect, or needed by one or by an output */
    int *uses;  /* by live nodes and by outputs */
    value *map;

    /* In a region: for each input, a constant that takes its place, or NULL. May itself be NULL. */
    const value *sunk;

    pass *run;
    value current;
    value *operands;
    arena scratch;
};

/* Replaces `*g` with what the pass makes of it. On failure `*g` is unchanged. */
status rewrite(graph **g, const target *t, pass *run);

/* The pass that changes nothing else. */
pass drop_dead_code;

/* The next live node; NULL at the end, or after an error. */
value rewriter_next(rewriter *r);

/* The new values of the node's operands, in an array that the next call overwrites. */
value *rewriter_operands(rewriter *r, value n);

/* Copies a node onto its new operands, running the pass in the regions of an if or a while. */
value rewriter_copy(rewriter *r, value n);

/* Runs the pass in a region, giving a new one. */
graph *rewriter_region(rewriter *r, const graph *region, const value *sunk);

/* Zeroed, until the pass ends. NULL, with the error remembered, if there is no memory. */
void *rewriter_alloc(rewriter *r, size_t count, size_t size);

/* Remembers a failure that has set the thread's message. */
void rewriter_fail(rewriter *r, status code);

/* Adds a node that has the origin of the current one. */
value rewriter_emit(rewriter *r, const operation *what);

#endif
