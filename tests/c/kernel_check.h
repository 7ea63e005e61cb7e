/* Checking one operator on every instruction set and count of threads. */
#ifndef RUSH_TESTS_KERNEL_CHECK_H
#define RUSH_TESTS_KERNEL_CHECK_H

#include "support.h"

/* A pointer to an operation with these attributes. */
#define OPERATION(opcode_, operands_, ...)                              \
    (&(operation){.op = (opcode_),                                      \
                  .operand_count = (operands_),                         \
                  .attr_count = COUNT_OF(((const dim[]){__VA_ARGS__})), \
                  .attrs = (const dim[]){__VA_ARGS__}})

/* Row-major values, and how far from them a result may be. */
typedef struct answer {
    double *values;
    int64_t count;
    double relative, absolute;
} answer;

/* Zeros, to be met exactly. */
answer answer_new(int64_t count);

/* Compares each instruction set's result with `expected`, which it frees, and requires the same
 * bits from 1, 2 and 3 threads. */
void check_kernel(const operation *what, const sample *operands, answer expected);

/* The same for a graph of one output. */
void check_graph(const char *label, const graph *g, const sample *inputs, answer expected);

void check_kernel_fails(const operation *what, const sample *operands, status code,
                        const char *words);

/* `x` as the dtype holds it: rounded, or truncated and wrapped. */
double held_as(dtype t, double x);

/* Whole numbers in [-limit, limit], or as many of them as the dtype has. */
sample sample_whole(rng *r, dtype t, int rank, const int64_t *shape, placement place, int limit);

placement any_placement(rng *r);

/* Between a row-major position and an index for each axis. Axes of size 1 broadcast. */
void unravel(const layout *l, int64_t position, int64_t *index);
int64_t ravel(const layout *l, const int64_t *index);

/* Lengths below, at and above each vector's width and their unrolled multiples. */
extern const int64_t edge_lengths[];
extern const int edge_length_count;

#endif
