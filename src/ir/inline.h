/* Copying a whole graph into another that has its own table of sizes. */
#ifndef RUSH_IR_INLINE_H
#define RUSH_IR_INLINE_H

#include "ir/graph.h"

typedef struct inlining {
    const graph *callee;
    const value *operands; /* one for each of its inputs */
    /* By the callee's symbol: a hint for the copy of each that is bound at run time, or NO_HINT.
     * NULL gives none. */
    const int64_t *hints;
    const char *prefix; /* goes before the name of each weight; may be NULL */
    int64_t first_host; /* is added to the id of each host node */
    int64_t next_guard; /* guards are numbered from this on, and it is left one past the last */
    /* If the callee's sizes began as a clone of the caller's: how many symbols they had then. Each
     * stands for itself, whether or not an input shows it. */
    int inherited_symbols;
} inlining;

/* Appends the callee's nodes to `g`, and puts one value in `results` for each of its outputs.
 *
 * Its symbols stand for the operands' sizes, and its ranges and conditions become guards of `g`.
 * Operands that are known to break them are an error. Run-time symbols get new ones. After a
 * failure `g` may hold some of the nodes. */
status graph_inline(graph *g, inlining *plan, value *results);

#endif
