/* Sets of symbols, gathered from the sizes that nodes mention. */
#ifndef RUSH_PASSES_PARTITION_MENTIONS_H
#define RUSH_PASSES_PARTITION_MENTIONS_H

#include "ir/graph.h"

typedef struct mentions {
    sizes *sizes; /* which gains the simplified forms of sizes */
    bool *has;    /* by symbol */
    int *symbols; /* in the order of their finding */
    int count;
} mentions;

status mentions_start(mentions *m, sizes *s, arena *memory);

/* Takes time for the members alone. */
void mentions_clear(mentions *m);

void mention_symbol(mentions *m, int index);

/* Each adds the symbols as written, and those that guards have put in their place. */
void mention_size(mentions *m, dim d);
void mention_type(mentions *m, type t);
void mention_node(mentions *m, value n); /* and its regions */

/* Fills in, by symbol, the node of `g` itself that gives it a value for later nodes, or NULL. */
void find_binders(const graph *g, value *binders);

#endif
