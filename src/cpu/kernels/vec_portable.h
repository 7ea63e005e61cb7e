/* The vector operations in GCC's generic vectors, for any processor. Include vec.h instead.
 * vec_neon.h builds on this file, and replaces only its last part. */
#ifndef RUSH_CPU_KERNELS_VEC_PORTABLE_H
#define RUSH_CPU_KERNELS_VEC_PORTABLE_H

#include "base/half.h"

#include <math.h>

#define VEC_LANES 4

typedef float vec __attribute__((vector_size(16)));
typedef int32_t vec_mask __attribute__((vector_size(16)));

ALWAYS_INLINE vec vec_broadcast(float x) {
    return (vec){x, x, x, x};
}

ALWAYS_INLINE vec vec_load_partial(const float *p, int64_t count) {
    return (vec){count > 0 ? p[0] : 0.0F, count > 1 ? p[1] : 0.0F, count > 2 ? p[2] : 0.0F,
                 count > 3 ? p[3] : 0.0F};
}

ALWAYS_INLINE void vec_store_partial(float *p, vec v, int64_t count) {
    UNROLL
    for (int lane = 0; lane < VEC_LANES; lane++)
        if (lane < count)
            p[lane] = v[lane];
}

ALWAYS_INLINE vec_mask vec_less(vec a, vec b) {
    return a < b;
}

ALWAYS_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return a <= b;
}

ALWAYS_INLINE vec_mask vec_equal(vec a, vec b) {
    return a == b;
}

ALWAYS_INLINE vec_mask vec_is_nan(vec a) {
    return ~vec_equal(a, a);
}

ALWAYS_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

ALWAYS_INLINE vec_mask mask_or(vec_mask a, vec_mask b) {
    return a | b;
}

ALWAYS_INLINE vec vec_min_fast(vec a, vec b) {
    return vec_select(a < b, a, b);
}

ALWAYS_INLINE vec vec_max_fast(vec a, vec b) {
    return vec_select(a > b, a, b);
}

#if !defined(KERNELS_NEON)

#define KERNEL(name) name##_portable
#define VEC_REGISTERS 16

ALWAYS_INLINE vec vec_load_f16(const uint16_t *p) {
    return (vec){float_from_f16(p[0]), float_from_f16(p[1]), float_from_f16(p[2]),
                 float_from_f16(p[3])};
}

ALWAYS_INLINE void vec_store_f16(uint16_t *p, vec v) {
    for (int lane = 0; lane < VEC_LANES; lane++)
        p[lane] = f16_from_float(v[lane]);
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

ALWAYS_INLINE vec vec_fnma(vec a, vec b, vec c) {
    return c - a * b;
}

ALWAYS_INLINE bool mask_any(vec_mask mask) {
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
}

ALWAYS_INLINE vec vec_sqrt(vec a) {
    return (vec){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
}

ALWAYS_INLINE vec vec_floor(vec a) {
    return (vec){floorf(a[0]), floorf(a[1]), floorf(a[2]), floorf(a[3])};
}

ALWAYS_INLINE vec vec_ceil(vec a) {
    return (vec){ceilf(a[0]), ceilf(a[1]), ceilf(a[2]), ceilf(a[3])};
}

ALWAYS_INLINE vec vec_trunc(vec a) {
    return (vec){truncf(a[0]), truncf(a[1]), truncf(a[2]), truncf(a[3])};
}

ALWAYS_INLINE vec vec_round(vec a) {
    return (vec){rintf(a[0]), rintf(a[1]), rintf(a[2]), rintf(a[3])};
}

ALWAYS_INLINE float vec_sum(vec v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

ALWAYS_INLINE vec vec_sum_four(vec a, vec b, vec c, vec d) {
    return (vec){vec_sum(a), vec_sum(b), vec_sum(c), vec_sum(d)};
}

ALWAYS_INLINE vec vec_load_bytes(const uint8_t *p) {
    return (vec){p[0], p[1], p[2], p[3]};
}

ALWAYS_INLINE float vec_largest(vec v) {
    vec pairs = vec_max_fast(v, (vec){v[2], v[3], v[0], v[1]});
    return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}

ALWAYS_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    vec in[VEC_LANES] = {rows[0], rows[1], rows[2], rows[3]};
    UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        rows[i] = (vec){in[0][i], in[1][i], in[2][i], in[3][i]};
}

#endif

#endif
