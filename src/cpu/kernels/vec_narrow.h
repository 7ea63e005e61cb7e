/* Moving lanes to and from elements of one and two bytes, for any instruction set. */
#ifndef RUSH_CPU_KERNELS_VEC_NARROW_H
#define RUSH_CPU_KERNELS_VEC_NARROW_H

#include "cpu/kernels/vec.h"

typedef uint16_t vec_halves __attribute__((vector_size(2 * VEC_LANES)));
typedef uint8_t vec_octets __attribute__((vector_size(VEC_LANES)));

/* GCC's own conversions between these widths go through memory or through single lanes. */
#if defined(KERNELS_AVX512) && defined(__AVX512F__)
#define NARROW_AVX512
#endif

/* Floats this large are 1 apart, so adding it rounds, and leaves an integer in the lowest bits. */
#define INTEGER_ROUNDER 0x1.8p23F

ALWAYS_INLINE vec_int vec_int_max(vec_int a, vec_int b) {
#if defined(NARROW_AVX512)
    return (vec_int)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(KERNELS_AVX2)
    return (vec_int)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (a & (a > b)) | (b & (a <= b));
#endif
}

/* None of these needs any alignment. */

ALWAYS_INLINE vec_bits vec_load_words(const void *p) {
    vec_bits words;
    memcpy(&words, p, sizeof words);
    return words;
}

ALWAYS_INLINE void vec_store_words(void *p, vec_bits words) {
    memcpy(p, &words, sizeof words);
}

/* Both fill each lane up with zeros. */
ALWAYS_INLINE vec_bits vec_load_halves(const void *p) {
    vec_halves halves;
    memcpy(&halves, p, sizeof halves);
#if defined(NARROW_AVX512)
    return (vec_bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(KERNELS_AVX2)
    return (vec_bits)_mm256_cvtepu16_epi32((__m128i)halves);
#elif defined(KERNELS_NEON)
    return vmovl_u16(halves);
#else
    return __builtin_convertvector(halves, vec_bits);
#endif
}

ALWAYS_INLINE vec_bits vec_load_octets(const void *p) {
#if defined(NARROW_AVX512)
    return (vec_bits)_mm512_cvtepu8_epi32(_mm_loadu_si128(p));
#elif defined(KERNELS_AVX2)
    return (vec_bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p));
#elif defined(KERNELS_NEON)
    return widen_four_bytes(p);
#else
    vec_octets octets;
    memcpy(&octets, p, sizeof octets);
    return __builtin_convertvector(octets, vec_bits);
#endif
}

/* Both keep each lane's lowest bits. */
ALWAYS_INLINE void vec_store_halves(void *p, vec_bits lanes) {
#if defined(KERNELS_AVX2)
    const __m256i low = _mm256_broadcastsi128_si256(_mm_set_epi64x(0, 0x0d0c090805040100));
    const __m256i gathered = _mm256_shuffle_epi8((__m256i)lanes, low);
    _mm_storeu_si128(p, _mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, 0x08)));
#else
    const vec_halves halves = __builtin_convertvector(lanes, vec_halves);
    memcpy(p, &halves, sizeof halves);
#endif
}

ALWAYS_INLINE void vec_store_octets(void *p, vec_bits lanes) {
#if defined(NARROW_AVX512)
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)lanes));
#elif defined(KERNELS_AVX2)
    const __m256i gathered = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered),
                                           _mm256_extracti128_si256(gathered, 1)));
#elif defined(KERNELS_NEON)
    const uint16x4_t halves = vmovn_u32(lanes);
    const uint32_t word = ((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)))[0];
    memcpy(p, &word, sizeof word);
#else
    const vec_octets octets = __builtin_convertvector(lanes, vec_octets);
    memcpy(p, &octets, sizeof octets);
#endif
}

/* Byte `index` of each lane, as a signed number. */
ALWAYS_INLINE vec_int vec_signed_byte(vec_bits words, int index) {
    return (vec_int)(words << (24 - 8 * index)) >> 24;
}

/* As bf16_from_float, in the upper half of each lane. The lower half means nothing. */
ALWAYS_INLINE vec_bits vec_round_bf16(vec x) {
    const vec_bits bits = (vec_bits)x;
    const vec_bits rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    return (vec_bits)vec_select(vec_is_nan(x), (vec)((vec_bits){0} + 0x7fc00000U), (vec)rounded);
}

ALWAYS_INLINE vec vec_load_bf16(const uint16_t *p) {
#if defined(KERNELS_NEON)
    return (vec)vshll_n_u16(vld1_u16(p), 16);
#else
    return (vec)(vec_load_halves(p) << 16);
#endif
}

ALWAYS_INLINE void vec_store_bf16(uint16_t *p, vec x) {
    vec_store_halves(p, vec_round_bf16(x) >> 16);
}

#endif
