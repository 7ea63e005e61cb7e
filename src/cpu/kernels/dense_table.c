/* The dense kernels of one instruction set, and their block sizes. */
#include "cpu/kernels/tiles.h"

const dense_kernels KERNEL(dense_kernels) = {
    .lanes = VEC_LANES,
    .tile_rows = TILE_ROWS,
    .tile_columns = TILE_COLUMNS,
    .wide_columns = WIDE_COLUMNS,
    /* Deep tiles that stream their panel from the second level beat shallow ones that keep it in
     * the first, since they store less often. */
    .block_depth = 768,
#if defined(KERNELS_AVX512)
    /* For 48 KB and at least 1 MB of cache. */
    .block_rows = 258,
    .near_floats = 8192,
    .dot_rows = 16,
#else
    /* For 32 KB and 512 KB of cache. */
    .block_rows = 198,
    .near_floats = 6144,
    .dot_rows = 40,
#endif
    .winograd = &KERNEL(winograd_kernels),
    .multiply = KERNEL(dense_multiply),
    .dot = KERNEL(dense_dot),
    .stream_rows = KERNEL(dense_stream_rows),
    .stream_panels = KERNEL(dense_stream_panels),
    .stream_columns = KERNEL(dense_stream_columns),
    .finish = KERNEL(dense_finish),
    .pack = KERNEL(dense_pack),
    .turn = KERNEL(dense_turn),
    .vanishes = KERNEL(dense_vanishes),
    .add = KERNEL(dense_add),
    .depthwise = KERNEL(dense_depthwise),
    .add_products = KERNEL(dense_add_products),
    .softmax_step = KERNEL(dense_softmax_step),
    .add_mask = KERNEL(dense_add_mask),
    .keep_mask = KERNEL(dense_keep_mask),
    .drop = KERNEL(dense_drop),
    .score_gradient = KERNEL(dense_score_gradient),
    .scale = KERNEL(dense_scale),
    .add_real_rows = KERNEL(dense_add_real_rows),
    .add_integer_rows = KERNEL(dense_add_integer_rows),
};
