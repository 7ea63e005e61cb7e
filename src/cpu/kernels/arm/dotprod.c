/* The tile for i8 weights with Arm's dot products. sdot adds four products of signed bytes to each
 * i32, and does not saturate. */
#include "cpu/kernels/narrow.h"

#define LEFT ROW_LEVELS_I8
enum { PARTS = 1 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    (void)part;
    return (vec)vec_load_words(at_step + vector * VEC_LANES);
}

/* In place and by lane, for the reasons that `accumulate` is. */
ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
    vec held = *sum;
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(held) : "w"(b), "w"(a[0]));
    *sum = held;
}

#include "cpu/kernels/narrow_tile.h"

const narrow_tile i8_tile_neon_dotprod = {VECTOR_TILE, .dtype = RUSH_I8, .speed = 4};
