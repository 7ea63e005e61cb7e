/* Enters this instruction set's narrow kernels in the table. */
#include "cpu/kernels/install.h"
#include "cpu/kernels/narrow.h"

void KERNEL(install_narrow)(kernel_table *table) {
    static const narrow_kernels kernels = {.round_row = KERNEL(narrow_round_row),
                                           .pack = KERNEL(narrow_pack),
                                           .sum_columns = KERNEL(narrow_sum_columns),
                                           .by_columns = KERNEL(narrow_by_columns),
                                           .by_rows = KERNEL(narrow_by_rows)};
    table->narrow = &kernels;
    table->f16_tile = &KERNEL(f16_tile);
    table->bf16_tile = &KERNEL(bf16_tile);
    table->i8_tile = &KERNEL(i8_tile);
}
