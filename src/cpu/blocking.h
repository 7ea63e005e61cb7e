/* How a product is cut up: the result into blocks, and each block's right operand into pieces. */
#ifndef RUSH_CPU_BLOCKING_H
#define RUSH_CPU_BLOCKING_H

#include "cpu/product.h"

/* How the right operand reaches the kernel. */
typedef enum route {
    ROUTE_PACKED,   /* as panels made beforehand */
    ROUTE_PACKING,  /* as panels made from each piece in turn */
    ROUTE_IN_PLACE, /* row-major, as it lies */
    ROUTE_DOT       /* column-major, as it lies */
} route;

typedef struct blocking {
    route route;
    int64_t width; /* of a panel */
    int64_t piece_depth, piece_columns;
    int64_t near_columns; /* of a piece, that one call of the kernel takes */
    bool looks_ahead;     /* whether the tiles fetch the next piece */
    bool packs_ahead;     /* and pack it too */
    bool swings;          /* whether odd iterations of a loop take a block's pieces from the last */
    bool skips_zeros;     /* whether blocks look for zeros along the left operand's adjacent axis */

    int64_t row_unit, column_unit; /* at whose multiples blocks are cut */
    int64_t row_blocks, column_blocks;
    bool rows_outermost;   /* whether consecutive blocks share their rows */
    int64_t blocks, tasks; /* over the whole batch */
} blocking;

blocking choose_blocking(const planning *plan, const product *p);

#endif
