/* The vector operations in AVX2 with FMA and F16C. Include vec.h instead. */
#ifndef RUSH_CPU_KERNELS_VEC_AVX2_H
#define RUSH_CPU_KERNELS_VEC_AVX2_H

#include <immintrin.h>

#define KERNEL(name) name##_avx2
#define VEC_LANES 8
#define VEC_REGISTERS 16

typedef __m256 vec;
typedef __m256 vec_mask;

ALWAYS_INLINE vec vec_broadcast(float x) {
    return _mm256_set1_ps(x);
}

ALWAYS_INLINE __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

ALWAYS_INLINE vec vec_load_partial(const float *p, int64_t count) {
    return _mm256_maskload_ps(p, first_lanes(count));
}

/* In pieces, since AMD's masked store takes some forty micro-operations. */
ALWAYS_INLINE void vec_store_partial(float *p, vec v, int64_t count) {
    if (count & 8) {
        _mm256_storeu_ps(p, v);
        return;
    }
    __m128 rest = _mm256_castps256_ps128(v);
    if (count & 4) {
        _mm_storeu_ps(p, rest);
        rest = _mm256_extractf128_ps(v, 1);
        p += 4;
    }
    if (count & 2) {
        memcpy(p, &rest, 2 * sizeof(float));
        rest = _mm_movehl_ps(rest, rest);
        p += 2;
    }
    if (count & 1)
        _mm_store_ss(p, rest);
}

ALWAYS_INLINE vec vec_load_f16(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *p, vec v) {
    _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

ALWAYS_INLINE vec vec_fnma(vec a, vec b, vec c) {
    return _mm256_fnmadd_ps(a, b, c);
}

ALWAYS_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}

ALWAYS_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_LE_OQ);
}

ALWAYS_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_EQ_OQ);
}

ALWAYS_INLINE vec_mask vec_is_nan(vec a) {
    return _mm256_cmp_ps(a, a, _CMP_UNORD_Q);
}

ALWAYS_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return _mm256_blendv_ps(no, yes, mask);
}

ALWAYS_INLINE vec_mask mask_or(vec_mask a, vec_mask b) {
    return _mm256_or_ps(a, b);
}

ALWAYS_INLINE bool mask_any(vec_mask mask) {
    return _mm256_movemask_ps(mask) != 0;
}

ALWAYS_INLINE vec vec_min_fast(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

ALWAYS_INLINE vec vec_max_fast(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE vec vec_sqrt(vec a) {
    return _mm256_sqrt_ps(a);
}

ALWAYS_INLINE vec vec_floor(vec a) {
    return _mm256_round_ps(a, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

ALWAYS_INLINE vec vec_ceil(vec a) {
    return _mm256_round_ps(a, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
}

ALWAYS_INLINE vec vec_trunc(vec a) {
    return _mm256_round_ps(a, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

ALWAYS_INLINE vec vec_round(vec a) {
    return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

ALWAYS_INLINE float vec_sum(vec v) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

ALWAYS_INLINE vec vec_sum_four(vec a, vec b, vec c, vec d) {
    vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vec halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    return halves + _mm256_permute2f128_ps(halves, halves, 1);
}

ALWAYS_INLINE vec vec_load_bytes(const uint8_t *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p)));
}

ALWAYS_INLINE float vec_largest(vec v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

ALWAYS_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    /* First the 4 x 4 blocks within each 128 bits, then the blocks themselves. */
    vec blocks[VEC_LANES];
    UNROLL
    for (int i = 0; i < VEC_LANES; i += 4) {
        vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        vec high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        vec low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
        vec high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        blocks[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        blocks[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
        blocks[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        blocks[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x31);
    }
}

#endif
