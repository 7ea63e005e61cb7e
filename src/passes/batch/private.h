/* The state of the batching pass, which the rules reach only through rule.h. */
#ifndef RUSH_PASSES_BATCH_PRIVATE_H
#define RUSH_PASSES_BATCH_PRIVATE_H

#include "passes/batch/rule.h"

typedef struct batch_pass {
    arena memory;
    const batcher *root;
    int symbol_count, guard_count; /* of the original graph */
    bool shared[SYMBOLS_MAX];      /* by symbol: it is not ragged */
    bool bound_once[SYMBOLS_MAX]; /* by symbol: a node of the new graph binds it for all examples */
    const char *why;              /* the latest rule declined */
    int64_t next_check;
    uint32_t *ragged; /* by output */
    int prologue;     /* the count of nodes that read and check the inputs */
    struct early_bind *early;
    batch_note *notes;
    batch_check *checks;
    size_t note_count, note_capacity, check_count, check_capacity;
} batch_pass;

/* A bind of the root that needs only the offsets, and so can run before any other work. */
typedef struct early_bind {
    struct early_bind *next;
    int id;
} early_bind;

/* What has been made so far for one size. A missing value is NULL. */
typedef struct row_space {
    struct row_space *next;
    dim size, total;
    bool has_total;
    value sizes, offsets, starts, examples, positions;
} row_space;

typedef struct batch_scope {
    value *symbols; /* by original symbol: its i64[B] values, if it is ragged */
    bool *known;    /* by original symbol: it has a value at this point, ragged or not */
    row_space *spaces;
    row_space spare; /* stands in once memory has run out */
    batcher *whole;  /* of a subset, with the indices of its examples there */
    value indices;
} batch_scope;

/* NULL, with the error remembered, if memory ran out. */
batcher *batcher_create(batch_pass *pass, graph *to, dim count);

/* Finds or adds the entry. */
row_space *batch_space(batcher *b, dim size);

/* Whether `size`, as it is written, reads a ragged symbol. */
bool batch_reads_ragged(const batcher *b, dim size);

/* The i64 values of `size` as it is written, with no help from the guards: a scalar if it reads no
 * ragged symbol, and else [B]. */
value batch_evaluate(batcher *b, dim size);

/* The total, if it needs no new symbol. */
bool batch_find_total(batcher *b, dim size, dim *total);

/* Notes that a symbol has just got its value, and checks what can now be checked. */
void batch_check_symbol(batcher *b, int index);

/* Checks the ranges and requirements that read no run-time symbol. */
void batch_check_given_symbols(batcher *b);

/* Whether a requirement reads both this symbol and a ragged one. */
bool batch_symbol_meets_ragged(const batcher *b, int index);

/* The number of a run-time symbol that is written alone and has no value yet, or -1. */
int batch_unbound_symbol(const batcher *b, dim size);

/* A flag for each node of an old graph: an output or an effect needs it. NULL after a failure. */
bool *batch_find_live(batcher *b, const graph *g);

/* Batches each wanted node of an old graph that has no entry in `map` yet. Both are by node. */
void batch_nodes(batcher *b, const graph *region, const bool *wanted, const batched **map);

/* The rule of last resort: runs a node that has no region once for each example. */
void batch_each_example(batcher *b, value n, const batched *in, batched *out);

/* Adds the new graph's inputs, checks them, and fills `values` with one for each old input. Gives
 * the batcher of all the examples, or NULL with the error remembered. */
batcher *batch_begin(batch_pass *pass, graph *to, const graph *from, const batch_input *inputs,
                     batched *values);

#endif
