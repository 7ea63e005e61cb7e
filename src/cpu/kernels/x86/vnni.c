/* The tile for i8 weights with VNNI, built for vectors of either width. vpdpbusd adds four products
 * of an unsigned and a signed byte to each i32, and does not saturate. */
#include "cpu/kernels/narrow.h"

#define LEFT ROW_LEVELS_U8
enum { PARTS = 1 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    (void)part;
    return (vec)vec_load_words(at_step + vector * VEC_LANES);
}

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
#if defined(KERNELS_AVX512)
    *sum = pinned((vec)_mm512_dpbusd_epi32((__m512i)*sum, (__m512i)a, (__m512i)b));
#else
    *sum = pinned((vec)_mm256_dpbusd_avx_epi32((__m256i)*sum, (__m256i)a, (__m256i)b));
#endif
}

#include "cpu/kernels/narrow_tile.h"

#if defined(KERNELS_AVX512)
const narrow_tile i8_tile_avx512_vnni = {VECTOR_TILE, .dtype = RUSH_I8, .speed = 4};
#else
const narrow_tile i8_tile_avx_vnni = {VECTOR_TILE, .dtype = RUSH_I8, .speed = 4};
#endif
