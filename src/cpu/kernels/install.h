/* How each file of kernels enters them in the table, for the instruction set being built. */
#ifndef RUSH_CPU_KERNELS_INSTALL_H
#define RUSH_CPU_KERNELS_INSTALL_H

#include "cpu/kernels.h"
#include "cpu/kernels/vec.h"

void KERNEL(install_blend)(kernel_table *table);
void KERNEL(install_fold)(kernel_table *table);
void KERNEL(install_map)(kernel_table *table);
void KERNEL(install_moments)(kernel_table *table);
void KERNEL(install_move)(kernel_table *table);
void KERNEL(install_narrow)(kernel_table *table);
void KERNEL(install_normalize)(kernel_table *table);
void KERNEL(install_normalize_grad)(kernel_table *table);
void KERNEL(install_overlap)(kernel_table *table);
void KERNEL(install_random)(kernel_table *table);

#endif
