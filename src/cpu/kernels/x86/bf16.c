/* The tile for bf16 weights with AVX512-BF16, whose vdpbf16ps adds two products to each f32. */
#include "cpu/kernels/narrow.h"

#define LEFT ROW_BF16
enum { PARTS = 1 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    (void)part;
    return (vec)vec_load_words(at_step + vector * VEC_LANES);
}

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
    *sum = pinned(_mm512_dpbf16_ps(*sum, (__m512bh)a, (__m512bh)b));
}

#include "cpu/kernels/narrow_tile.h"

const narrow_tile bf16_tile_avx512_bf16 = {VECTOR_TILE, .dtype = RUSH_BF16, .speed = 2};
