/* The tile for bf16 weights, which it widens as it loads them. */
#include "cpu/kernels/narrow.h"

#define LEFT ROW_BF16_IN_F32
enum { PARTS = 2 };

#if defined(KERNELS_NEON)

/* One instruction widens four halves, and no register has to keep the words for a second part. */
#define SPLITS true

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    return vec_load_bf16((const uint16_t *)at_step + part * TILE_COLUMNS + vector * VEC_LANES);
}

#else

#define SPLITS false

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    const uint32_t *source = at_step + vector * VEC_LANES;
#if defined(KERNELS_AVX2)
    /* No register is free to keep the words for the second part, nor the mask for the next step. */
    static const vec_bits upper_halves = {0xffff0000U, 0xffff0000U, 0xffff0000U, 0xffff0000U,
                                          0xffff0000U, 0xffff0000U, 0xffff0000U, 0xffff0000U};
    if (part == 1) {
        vec odd;
        __asm__ volatile("vmovups %1, %0\n\tvandps %2, %0, %0"
                         : "=x"(odd)
                         : "m"(*(const uint32_t(*)[VEC_LANES])source), "m"(upper_halves));
        return odd;
    }
#endif
    const vec_bits words = vec_load_words(source);
    return (vec)(part == 0 ? words << 16 : words & 0xffff0000U);
}

#endif

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
    accumulate(sum, a, b);
}

#include "cpu/kernels/narrow_tile.h"

const narrow_tile KERNEL(bf16_tile) = {VECTOR_TILE, .dtype = RUSH_BF16, .splits = SPLITS,
                                       .speed = 1};
