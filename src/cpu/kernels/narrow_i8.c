/* The tile for i8 weights where no instruction multiplies bytes exactly. x86's vpmaddubsw does not,
 * since it saturates. On x86 and Arm both operands are 16-bit integers, and elsewhere floats. */
#include "cpu/kernels/narrow.h"

#if defined(KERNELS_AVX2) || defined(KERNELS_AVX512)

#define LEFT ROW_LEVELS_I16
#define SPEED 1.5
enum { PARTS = 2 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    const void *pairs = (const uint16_t *)at_step + part * TILE_COLUMNS + vector * VEC_LANES;
#if defined(KERNELS_AVX512)
    return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(pairs));
#else
    return (vec)_mm256_cvtepi8_epi16(_mm_loadu_si128(pairs));
#endif
}

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
#if defined(KERNELS_AVX2) || defined(NARROW_AVX512)
    /* In place, for the reason that `accumulate` is. */
    vec held = *sum;
    vec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(held), "=&v"(products)
                     : "v"(a), "v"(b));
    *sum = held;
#else
    *sum = (vec)((vec_bits)*sum + (vec_bits)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#endif
}

#elif defined(KERNELS_NEON)

#define LEFT ROW_LEVELS_I16
#define SPEED 1
enum { PARTS = 2 };

/* The first of each column's two weights, and then the second of each. */
ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    const uint16_t *pairs = (const uint16_t *)at_step + part * TILE_COLUMNS + vector * VEC_LANES;
    const int8x8_t order = {0, 2, 4, 6, 1, 3, 5, 7};
    const int8x16_t bytes = vcombine_s8(vld1_s8((const int8_t *)pairs), vdup_n_s8(0));
    return (vec)vmovl_s8(vqtbl1_s8(bytes, (uint8x8_t)order));
}

/* A 16-bit lane must lie in the lower 16 registers, "x", where clang puts only whole vectors. */
ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
#if defined(__clang__)
    const vec pair = a;
#else
    const float pair = a[0];
#endif
    vec held = *sum;
    __asm__ volatile("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
                     : "+&w"(held)
                     : "w"(b), "x"(pair));
    *sum = held;
}

#else

#define LEFT ROW_LEVELS_F32
#define SPEED 1
enum { PARTS = 4 };

ALWAYS_INLINE vec load_part(const uint32_t *at_step, int vector, int part) {
    const vec_bits words = vec_load_words(at_step + vector * VEC_LANES);
    return __builtin_convertvector(vec_signed_byte(words, part), vec);
}

ALWAYS_INLINE void multiply_add(vec *sum, vec a, vec b) {
    accumulate(sum, a, b);
}

#endif

#include "cpu/kernels/narrow_tile.h"

const narrow_tile KERNEL(i8_tile) = {VECTOR_TILE, .dtype = RUSH_I8, .splits = PARTS == 2,
                                     .speed = SPEED};
