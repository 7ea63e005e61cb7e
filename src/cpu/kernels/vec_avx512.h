/* The vector operations in AVX-512. Include vec.h instead. */
#ifndef RUSH_CPU_KERNELS_VEC_AVX512_H
#define RUSH_CPU_KERNELS_VEC_AVX512_H

#include <immintrin.h>

#define KERNEL(name) name##_avx512
#define VEC_LANES 16
#define VEC_REGISTERS 32

typedef __m512 vec;
typedef __mmask16 vec_mask;

ALWAYS_INLINE vec vec_broadcast(float x) {
    return _mm512_set1_ps(x);
}

ALWAYS_INLINE __mmask16 first_lanes(int64_t count) {
    return (__mmask16)((1U << count) - 1U);
}

ALWAYS_INLINE vec vec_load_partial(const float *p, int64_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), p);
}

ALWAYS_INLINE void vec_store_partial(float *p, vec v, int64_t count) {
    _mm512_mask_storeu_ps(p, first_lanes(count), v);
}

ALWAYS_INLINE vec vec_load_f16(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *p, vec v) {
    _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

ALWAYS_INLINE vec vec_fnma(vec a, vec b, vec c) {
    return _mm512_fnmadd_ps(a, b, c);
}

ALWAYS_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

ALWAYS_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
}

ALWAYS_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}

ALWAYS_INLINE vec_mask vec_is_nan(vec a) {
    return _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q);
}

ALWAYS_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

ALWAYS_INLINE vec_mask mask_or(vec_mask a, vec_mask b) {
    return a | b;
}

ALWAYS_INLINE bool mask_any(vec_mask mask) {
    return mask != 0;
}

ALWAYS_INLINE vec vec_min_fast(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

ALWAYS_INLINE vec vec_max_fast(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

ALWAYS_INLINE vec vec_sqrt(vec a) {
    return _mm512_sqrt_ps(a);
}

ALWAYS_INLINE vec vec_floor(vec a) {
    return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEG_INF);
}

ALWAYS_INLINE vec vec_ceil(vec a) {
    return _mm512_roundscale_ps(a, _MM_FROUND_TO_POS_INF);
}

ALWAYS_INLINE vec vec_trunc(vec a) {
    return _mm512_roundscale_ps(a, _MM_FROUND_TO_ZERO);
}

ALWAYS_INLINE vec vec_round(vec a) {
    return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE float vec_sum(vec v) {
    return _mm512_reduce_add_ps(v);
}

ALWAYS_INLINE vec vec_sum_four(vec a, vec b, vec c, vec d) {
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vec quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    vec halves = quarters + _mm512_shuffle_f32x4(quarters, quarters, 0x4e);
    return halves + _mm512_shuffle_f32x4(halves, halves, 0xb1);
}

ALWAYS_INLINE vec vec_load_bytes(const uint8_t *p) {
    typedef uint8_t bytes __attribute__((vector_size(VEC_LANES)));
    typedef int32_t integers __attribute__((vector_size(sizeof(vec))));
    bytes narrow;
    memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(__builtin_convertvector(narrow, integers), vec);
}

ALWAYS_INLINE float vec_largest(vec v) {
    return _mm512_reduce_max_ps(v);
}

ALWAYS_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    /* First the 4 x 4 blocks within each 128 bits, then the blocks themselves. */
    vec blocks[VEC_LANES];
    UNROLL
    for (int i = 0; i < VEC_LANES; i += 4) {
        vec low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        vec high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
        vec low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
        vec high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
        blocks[i] = _mm512_shuffle_ps(low01, low23, 0x44);
        blocks[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
        blocks[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
        blocks[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        vec even01 = _mm512_shuffle_f32x4(blocks[i], blocks[i + 4], 0x88);
        vec odd01 = _mm512_shuffle_f32x4(blocks[i], blocks[i + 4], 0xdd);
        vec even23 = _mm512_shuffle_f32x4(blocks[i + 8], blocks[i + 12], 0x88);
        vec odd23 = _mm512_shuffle_f32x4(blocks[i + 8], blocks[i + 12], 0xdd);
        rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xdd);
        rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
    }
}

#endif
