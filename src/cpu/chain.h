/* A chain: elementwise operators as a list of kernels, run in turn on tiles that fit in L1.
 *
 * Single nodes, fused nodes, epilogues and copies are all chains. The space that one covers is seen
 * as [planes..., rows, columns], and a tile is a block of one plane. A value that is constant along
 * the rows or the columns is computed and held only once for them. */
#ifndef RUSH_CPU_CHAIN_H
#define RUSH_CPU_CHAIN_H

#include "cpu/kernels.h"

/* The most elements in a tile of a chain that has temporaries. */
enum { TILE_ELEMENTS = 1024 };

typedef enum cell_home {
    HOME_TEMPORARY, /* the worker's local memory */
    HOME_BUFFER,
    HOME_CONSTANT,
    HOME_BLOCK /* an epilogue's block */
} cell_home;

/* One value: where it lies and, unless it is given, how to compute it from earlier cells. */
typedef struct cell {
    tile_fn *kernel;
    opcode op;
    int inputs[TILE_INPUTS];

    cell_home home;
    dtype dtype;
    int size;               /* of an element */
    bool by_row, by_column; /* whether it varies along each */
    int buffer;
    int64_t offset;   /* in bytes, into the buffer or the local memory */
    int64_t *strides; /* in a buffer, for each axis of the space */
    union {
        int64_t integer;
        double real;
        float single;
    } constant;
} cell;

typedef struct chain {
    int rank; /* at least 2 */
    int64_t shape[RANK_MAX];
    bool transposes; /* some buffer is contiguous along the rows and not the columns */
    cell *cells;
    int cell_count;
    size_t local_bytes;
    double cycles; /* roughly, for each element */
} chain;

/* These return NULL on an error. None takes an empty result. */

/* The step's elementwise node, or its fused node that has no anchor. */
const chain *chain_of_step(planning *p);

/* As plan_epilogue describes. The columns are the innermost axis of `order`, and the planes and
 * rows together count through the others. Also NULL if nothing is left to do. */
const chain *chain_of_epilogue(planning *p, const view *result, const uint8_t *order, int skip);

const chain *chain_of_copy(planning *p, const view *to, const view *from);
const chain *chain_of_fill(planning *p, const view *to, const void *element);

/* A step of making a chain: its kernels are all there, but its temporaries have no places yet. */
void chain_fold_products(chain *c, const kernel_table *k);

#endif
