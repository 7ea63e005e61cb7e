/* The vector operations in AArch64's NEON. Include vec.h instead.
 *
 * The portable ones serve wherever they compile to the best instructions. Among them are the
 * minimum and the maximum, since neither fmin nor fminnm treats NaN as vec.h promises. */
#ifndef RUSH_CPU_KERNELS_VEC_NEON_H
#define RUSH_CPU_KERNELS_VEC_NEON_H

#include "cpu/kernels/vec_portable.h"

#include <arm_neon.h>

#define KERNEL(name) name##_neon
#define VEC_REGISTERS 32

ALWAYS_INLINE vec vec_load_f16(const uint16_t *p) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *p, vec v) {
    vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

ALWAYS_INLINE vec vec_fnma(vec a, vec b, vec c) {
    return vfmsq_f32(c, a, b);
}

ALWAYS_INLINE bool mask_any(vec_mask mask) {
    return vmaxvq_u32((uint32x4_t)mask) != 0;
}

ALWAYS_INLINE vec vec_sqrt(vec a) {
    return vsqrtq_f32(a);
}

ALWAYS_INLINE vec vec_floor(vec a) {
    return vrndmq_f32(a);
}

ALWAYS_INLINE vec vec_ceil(vec a) {
    return vrndpq_f32(a);
}

ALWAYS_INLINE vec vec_trunc(vec a) {
    return vrndq_f32(a);
}

ALWAYS_INLINE vec vec_round(vec a) {
    return vrndnq_f32(a);
}

ALWAYS_INLINE float vec_sum(vec v) {
    return vaddvq_f32(v);
}

ALWAYS_INLINE vec vec_sum_four(vec a, vec b, vec c, vec d) {
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

ALWAYS_INLINE uint32x4_t widen_four_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word)))));
}

ALWAYS_INLINE vec vec_load_bytes(const uint8_t *p) {
    return vcvtq_f32_u32(widen_four_bytes(p));
}

ALWAYS_INLINE float vec_largest(vec v) {
    return vmaxnmvq_f32(v);
}

ALWAYS_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    const vec low02 = vzip1q_f32(rows[0], rows[2]);
    const vec high02 = vzip2q_f32(rows[0], rows[2]);
    const vec low13 = vzip1q_f32(rows[1], rows[3]);
    const vec high13 = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(low02, low13);
    rows[1] = vzip2q_f32(low02, low13);
    rows[2] = vzip1q_f32(high02, high13);
    rows[3] = vzip2q_f32(high02, high13);
}

/* Where the compiler can see that `a` is a broadcast, this multiplies by its first lane, which a
 * plain load fills. A load into every lane would take a turn from the multipliers. */
ALWAYS_INLINE vec multiply_add_in_place(vec sum, vec a, vec b) {
    const int32x4_t bits = (int32x4_t)a;
    const int32_t unevenness = (bits[0] ^ bits[1]) | (bits[0] ^ bits[2]) | (bits[0] ^ bits[3]);
    if (__builtin_constant_p(unevenness) && unevenness == 0)
        __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a[0]));
    else
        __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(b), "w"(a));
    return sum;
}

#endif
