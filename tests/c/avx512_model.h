/* The AVX-512 intrinsics on a processor that has only AVX2, for testing the kernels that use them.
 *
 * RUSH_EMULATE_AVX512 puts this ahead of each kernel file. SIMDe models most; those that it lacks,
 * or that must not touch masked-off memory, are written here from Intel's descriptions. */
#ifndef RUSH_TESTS_AVX512_MODEL_H
#define RUSH_TESTS_AVX512_MODEL_H

#include <immintrin.h>

/* Everything here is kept out of line, which makes the build several times quicker. */
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/fnmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/roundscale.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#define MODEL static __attribute__((noinline, unused))

MODEL __m512 model_maskz_loadu_ps(__mmask16 mask, const float *p) {
    __m512 v = {0};
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            v[lane] = p[lane];
    return v;
}

MODEL void model_mask_storeu_ps(float *p, __mmask16 mask, __m512 v) {
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            p[lane] = v[lane];
}

MODEL __m512 model_cvtph_ps(__m256i halves) {
    __m512 v = {0};
    for (int lane = 0; lane < 16; lane++)
        v[lane] = _cvtsh_ss(((__v16hu)halves)[lane]);
    return v;
}

MODEL __m256i model_cvtps_ph_nearest(__m512 v) {
    __v16hu halves = {0};
    for (int lane = 0; lane < 16; lane++)
        halves[lane] = _cvtss_sh(v[lane], _MM_FROUND_TO_NEAREST_INT);
    return (__m256i)halves;
}

MODEL float model_reduce_add_ps(__m512 v) {
    for (int half = 8; half > 0; half /= 2)
        for (int lane = 0; lane < half; lane++)
            v[lane] += v[lane + half];
    return v[0];
}

MODEL float model_reduce_max_ps(__m512 v) {
    for (int half = 8; half > 0; half /= 2)
        for (int lane = 0; lane < half; lane++)
            v[lane] = v[lane + half] > v[lane] ? v[lane + half] : v[lane];
    return v[0];
}

/* Two blocks of four lanes from `a` and then two from `b`, each chosen by two bits. */
MODEL __m512 model_shuffle_f32x4(__m512 a, __m512 b, int control) {
    __m512 v = {0};
    for (int lane = 0; lane < 16; lane++)
        v[lane] = (lane < 8 ? a : b)[(control >> (lane / 4 * 2) & 3) * 4 + lane % 4];
    return v;
}

/* SIMDe's are macros or large inline switches. */
MODEL __mmask16 model_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
    switch (predicate) {
    case _CMP_LT_OQ: return simde_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
    case _CMP_LE_OQ: return simde_mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
    case _CMP_EQ_OQ: return simde_mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
    case _CMP_UNORD_Q: return simde_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q);
    default: __builtin_trap();
    }
}

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16
#undef _mm512_mask_storeu_ps
#undef _mm512_maskz_loadu_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_shuffle_f32x4

#define _mm512_cmp_ps_mask model_cmp_ps_mask
#define _mm512_cvtph_ps model_cvtph_ps
#define _mm512_cvtps_ph(v, rounding)                                       \
    ((rounding) == _MM_FROUND_TO_NEAREST_INT ? (void)0 : __builtin_trap(), \
     model_cvtps_ph_nearest(v))
#define _mm512_madd_epi16 simde_mm512_madd_epi16 /* whose alias in SIMDe 0.7 takes a mask */
#define _mm512_mask_storeu_ps model_mask_storeu_ps
#define _mm512_maskz_loadu_ps model_maskz_loadu_ps
#define _mm512_reduce_add_ps model_reduce_add_ps
#define _mm512_reduce_max_ps model_reduce_max_ps
#define _mm512_shuffle_f32x4 model_shuffle_f32x4

#endif
