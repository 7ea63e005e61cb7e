/* Choosing a graph's precision: which weights become narrow, and the products that read them.
 *
 * Every other f16 or bf16 value is computed in f32. Inputs, outputs, the operands and results of
 * host nodes, and `copy` nodes keep their dtypes. It comes after batching, and before gradients and
 * the optimising passes, so an engine file can hold its result. */
#ifndef RUSH_PASSES_PRECISION_PRECISION_H
#define RUSH_PASSES_PRECISION_PRECISION_H

#include "ir/target.h"

/* What a tensor is to the model. A value that is computed from several is like the last of them. */
typedef enum tensor_use {
    USE_NEUTRAL,   /* a number or a position, which takes after what it meets */
    USE_PARAMETER, /* narrowed as the weight of a product, and as a table that rows are taken from
                    */
    USE_WEIGHT,    /* narrowed as the weight of a product */
    USE_KEPT,      /* a weight that stays as it is, and whose products are in f32 */
    USE_ARGUMENT,  /* narrowed as a convolution's filters, or as a matrix that others multiply */
    USE_DATA,      /* never narrowed */
    USE_COUNT
} tensor_use;

typedef struct precision {
    dtype weights; /* f32, bf16, f16 or i8 */
    /* Asked of each input with its number, and of each named constant with -1. */
    tensor_use (*use_of)(const void *context, value leaf, int input);
    const void *context;
} precision;

/* Reads "fp32", "bf16", "fp16" or "int8". */
status precision_find(const char *name, dtype *weights);
const char *precision_name(dtype weights);

/* A new graph over a clone of the sizes of `g`, with the same inputs and outputs. A constant weight
 * becomes a narrow constant of the same name, unless that could not hold it; any other is converted
 * in each run, outside the loops that it is passed to. Gradients are those of the products in f32.
 *
 * `changes`, which may be NULL, gets the count of the products and lookups that are narrowed. */
status graph_with_precision(const graph *g, const precision *p, const target *t, graph **result,
                            int *changes);

/* A precision as a C program gives it. */
typedef struct precision_request {
    const char *name; /* NULL keeps the graph's dtypes */
    /* Globs. Each must match the name of a weight or an input, or its part before some dot. */
    const char *const *kept;
    size_t kept_count;
} precision_request;

/* Named constants are parameters, and inputs are arguments. Gives NULL if the name is NULL. */
status graph_with_requested_precision(const graph *g, const precision_request *request,
                                      const target *t, graph **result);

typedef struct named_constant {
    graph *graph; /* the root or a region */
    value node;
    size_t place; /* in the order of the text */
} named_constant;

/* A zeroed one is empty. Free `items` with memory_free. */
typedef struct named_constants {
    named_constant *items;
    size_t count, capacity;
} named_constants;

status list_named_constants(const graph *g, named_constants *list);

/* Of the constants that have one name and different blobs, only the widest keeps it. */
status settle_constant_names(graph *g);

#endif
