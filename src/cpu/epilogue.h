/* The elementwise part of a fused node, applied to blocks of its anchor's result while in cache. */
#ifndef RUSH_CPU_EPILOGUE_H
#define RUSH_CPU_EPILOGUE_H

#include "cpu/phase.h"

typedef struct epilogue epilogue;

/* Plans the step's elementwise nodes that come after the first `skip` of them, which the caller
 * has applied itself and which must leave one live value. With none skipped, that value is the
 * anchor's. `result` is f32 and dense in `order`, and is seen as a matrix whose columns are its
 * innermost axis. Every node of the region is f32 at the anchor and at the output. NULL if nothing
 * is left to do, or on an error. */
const epilogue *plan_epilogue(planning *p, const view *result, const uint8_t *order, int skip);

/* The part of a worker's local memory that epilogue_apply needs. */
size_t epilogue_local_bytes(const epilogue *e);

/* Turns a block of the matrix into its final values, in place. `block` points at element (row,
 * column), and its rows are `stride` floats apart. */
void epilogue_apply(const epilogue *e, const worker *w, void *local, float *block, int64_t stride,
                    int64_t row, int64_t rows, int64_t column, int64_t columns);

#endif
