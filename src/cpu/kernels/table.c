/* Enters this instruction set's kernels in the table. */
#include "cpu/kernels/install.h"

extern const struct dense_kernels KERNEL(dense_kernels);

void KERNEL(install_kernels)(kernel_table *table) {
    table->lanes = VEC_LANES;
    table->dense = &KERNEL(dense_kernels);
    KERNEL(install_blend)(table);
    KERNEL(install_fold)(table);
    KERNEL(install_map)(table);
    KERNEL(install_moments)(table);
    KERNEL(install_move)(table);
    KERNEL(install_narrow)(table);
    KERNEL(install_normalize)(table);
    KERNEL(install_normalize_grad)(table);
    KERNEL(install_overlap)(table);
    KERNEL(install_random)(table);
}
