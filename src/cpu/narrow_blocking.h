/* How a narrow product is cut up, and where its left operand is rounded. */
#ifndef RUSH_CPU_NARROW_BLOCKING_H
#define RUSH_CPU_NARROW_BLOCKING_H

#include "cpu/narrow.h"

typedef enum narrow_route {
    NARROW_PACKED,     /* the tile reads panels made beforehand */
    NARROW_PACKING,    /* or made from each piece in turn */
    NARROW_BY_COLUMNS, /* a few rows meet the weights where they lie */
    NARROW_BY_ROWS
} narrow_route;

typedef enum rounding {
    ROUND_NOTHING,
    ROUND_BY_BLOCK, /* each thread rounds the rows of its blocks, in its own memory */
    ROUND_AHEAD     /* a phase rounds all rows, which several threads then read */
} rounding;

typedef struct narrow_blocking {
    narrow_route route;
    rounding rounding;
    bool looks_ahead; /* whether it fetches each piece while it works on the one before */
    row_form form;
    int64_t row_bytes; /* between rounded rows */
    int64_t steps;     /* of the whole depth */
    int64_t piece_steps, piece_columns;
    int64_t row_blocks, column_blocks; /* consecutive blocks share their rows */
    int64_t blocks, tasks;             /* over the whole batch */
} narrow_blocking;

narrow_blocking choose_narrow_blocking(const planning *plan, const narrow_product *what);

#endif
