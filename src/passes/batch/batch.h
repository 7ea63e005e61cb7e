/* to_batch: from a graph for one example, a new graph for a whole batch, with no padding. */
#ifndef RUSH_PASSES_BATCH_BATCH_H
#define RUSH_PASSES_BATCH_BATCH_H

#include "ir/graph.h"

typedef struct batch_input {
    bool is_batched;
    uint32_t ragged; /* a bit for each axis; such an axis is a lone symbol or linear in one */
} batch_input;

/* A node that runs once for each example. */
typedef struct batch_note {
    opcode op;
    const char *origin; /* or NULL */
    const char *why;
} batch_note;

typedef enum batch_check_kind {
    BATCH_CHECK_OFFSETS,   /* offsets rise from 0 to the count of rows */
    BATCH_CHECK_AGREEMENT, /* an axis has the sizes that other inputs imply */
    BATCH_CHECK_CONDITION  /* every example meets a `require`, or a symbol's range */
} batch_check_kind;

/* A guard node that the pass added. Its id is above all of the original's. */
typedef struct batch_check {
    int64_t id;
    batch_check_kind kind;
    const char *origin; /* of the `require`, or NULL */
    const char *what;   /* what must hold, such as "n >= 5 in every example" */
} batch_check;

/* The caller destroys the graph. The lists and their strings live as long as that does. */
typedef struct batch_result {
    graph *graph;
    const uint32_t *ragged; /* for each of the original's outputs, a bit for each ragged axis */
    const batch_note *notes;
    const batch_check *checks;
    int note_count, check_count;
} batch_result;

/* `inputs` has an entry for each input of `g`, which is left as it is and must not have been fused.
 *
 * In the new graph each batched input, and every output, becomes its packed values and then one
 * i64[B + 1] of offsets for each ragged axis. Packed values have the ragged axes flattened into a
 * first axis of rows, with the examples end to end, and then the static axes. With no ragged axis,
 * an example has one row. Symbols keep their numbers, and new ones follow. */
status graph_batch(const graph *g, const batch_input *inputs, batch_result *out);

#endif
