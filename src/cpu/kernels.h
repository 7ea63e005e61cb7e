/* The table of kernels for one instruction set. Planners and tasks reach every kernel through it.
 */
#ifndef RUSH_CPU_KERNELS_H
#define RUSH_CPU_KERNELS_H

#include "cpu/phase.h"

struct kernel_table {
    int lanes; /* floats in a vector */
    const struct dense_kernels *dense;
};

/* Each overrides the entries that its instruction set has. The portable one fills them all. */
void install_kernels_portable(kernel_table *table);
void install_kernels_avx2(kernel_table *table);
void install_kernels_avx512(kernel_table *table);

#endif
