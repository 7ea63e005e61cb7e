/* The tile for f16 weights, which it widens as it loads them. */
#include "cpu/kernels/narrow.h"

#define LEFT ROW_F32
enum { PARTS = 2 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    return vec_load_f16((const uint16_t *)at_step + part * TILE_COLUMNS + vector * VEC_LANES);
}

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
    accumulate(sum, a, b);
}

#include "cpu/kernels/narrow_tile.h"

const narrow_tile KERNEL(f16_tile) = {VECTOR_TILE, .dtype = RUSH_F16, .splits = true, .speed = 1};
