/* What the rules for `if`, `while` and the loop over examples share. */
#ifndef RUSH_PASSES_BATCH_CONTROL_H
#define RUSH_PASSES_BATCH_CONTROL_H

#include "passes/batch/movement.h"
#include "passes/batch/private.h"

/* Extends `varies`, a flag for each node of an old region that is set for its batched inputs, to
 * every node that may be batched. The symbols that such nodes bind become ragged. */
void find_varying_nodes(batcher *b, const graph *region, bool *varies);

/* Whether a node of an old region, with no region of its own, reads no symbol that is bound there.
 */
bool reads_known_sizes(const batcher *b, value n);

/* A size that an old node binds or checks takes two steps, since one may be an expression of a
 * symbol that another binds. `each` is its i64[B] values. */
void offer_sizes(batcher *b, dim size, value each);
void expect_sizes(batcher *b, dim size, value each);

/* The examples for which a bool[B] holds, and the others. It binds their count. */
typedef struct parting {
    value chosen, others; /* indices */
    value any;            /* a bool scalar: some example is chosen */
} parting;

parting part_examples(batcher *b, value mask);

/* Where each index stands in a permutation. */
value invert_order(graph *g, value order);

/* `data` is runs of rows, end to end, with the i64 `lengths`. Gives the runs at the indices
 * `source`, which make `total` rows. */
value take_runs(graph *g, value data, value lengths, value source, dim total);

/* A value of type `t`, from data that is laid over `axes` and holds the examples in `order`. */
batched restore_order(batcher *b, type t, uint32_t axes, value data, value order);

/* All that a new region must be passed in order to batch the regions of an old node. */
typedef struct portal {
    batcher *outside;
    const batched *operands;
    const int *symbols;
    int operand_count, symbol_count;
    value *values; /* to pass, in this order */
    int count;
} portal;

/* An operand with no data is left out. */
portal portal_open(batcher *b, value n, const batched *operands, int operand_count);

/* A batcher of the same examples in `region`, whose `inputs` stand for the values. Fills `inside`,
 * by operand. */
batcher *portal_enter(const portal *p, graph *region, const value *inputs, batched *inside);

#endif
