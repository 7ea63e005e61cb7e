/* The vector of floats that kernels are written against, in the instruction set being built.
 *
 * Each instruction set's header defines:
 *   KERNEL(name)               `name` with the instruction set as a suffix, for external symbols
 *   vec, VEC_LANES             a GCC vector of floats; VEC_REGISTERS of them fit in registers
 *   vec_mask                   one truth value for each lane
 *   vec_broadcast(x)
 *   vec_load_partial(p, n)     the first n lanes, 0 <= n <= VEC_LANES, and zeros after them
 *   vec_store_partial(p, v, n) like the load, it touches no memory past the count
 *   vec_fma(a, b, c)           a * b + c; vec_fnma is c - a * b; both round twice when portable
 *   vec_min_fast(a, b)         a < b ? a : b, so b if either is NaN; likewise vec_max_fast
 *   vec_less, vec_less_equal, vec_equal, vec_is_nan, vec_select(mask, yes, no), mask_or, mask_any
 *   vec_sqrt, vec_floor, vec_ceil, vec_trunc, vec_round
 *   vec_sum(v), vec_largest(v) across the lanes; the latter may pass over a NaN
 *   vec_sum_four(a, b, c, d)   their four sums, in the first four lanes
 *   vec_load_bytes(p)          VEC_LANES unsigned bytes, as floats
 *   vec_transpose(rows)        of VEC_LANES vectors, in place
 *   vec_load_f16, vec_store_f16
 * No load or store needs more than an element's alignment. */
#ifndef RUSH_CPU_KERNELS_VEC_H
#define RUSH_CPU_KERNELS_VEC_H

#include "cpu/inline.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Before a loop of a small, constant count, so that the arrays it indexes stay in registers. */
#if defined(KERNELS_COMPACT)
#define UNROLL
#define UNROLL_TWICE
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)") /* which waits until inlining gives the count */
#define UNROLL_TWICE _Pragma("unroll 2")
#else
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

#if defined(KERNELS_AVX512)
#include "cpu/kernels/vec_avx512.h"
#elif defined(KERNELS_AVX2)
#include "cpu/kernels/vec_avx2.h"
#elif defined(KERNELS_NEON)
#include "cpu/kernels/vec_neon.h"
#else
#include "cpu/kernels/vec_portable.h"
#endif

/* A cast between these and vec keeps the bits. */
typedef int32_t vec_int __attribute__((vector_size(sizeof(vec))));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

/* Unlike memcpy, a store through this type cannot change the integers and pointers of a loop. */
typedef float vec_unaligned __attribute__((vector_size(sizeof(vec)), aligned(sizeof(float))));

ALWAYS_INLINE vec vec_zero(void) {
    return vec_broadcast(0.0F);
}

ALWAYS_INLINE vec vec_load(const float *p) {
    return *(const vec_unaligned *)p;
}

ALWAYS_INLINE void vec_store(float *p, vec v) {
    *(vec_unaligned *)p = v;
}

ALWAYS_INLINE vec vec_add(vec a, vec b) {
    return a + b;
}

ALWAYS_INLINE vec vec_sub(vec a, vec b) {
    return a - b;
}

ALWAYS_INLINE vec vec_mul(vec a, vec b) {
    return a * b;
}

ALWAYS_INLINE vec vec_div(vec a, vec b) {
    return a / b;
}

ALWAYS_INLINE vec vec_neg(vec a) {
    return -a;
}

ALWAYS_INLINE vec vec_abs(vec a) {
    return (vec)((vec_bits)a & 0x7fffffffU);
}

/* `a`, negated in the lanes where `sign` has its sign bit set. */
ALWAYS_INLINE vec vec_flip_sign(vec a, vec sign) {
    return (vec)((vec_bits)a ^ ((vec_bits)sign & 0x80000000U));
}

/* NaN if either operand is. */
ALWAYS_INLINE vec vec_min(vec a, vec b) {
    return vec_select(vec_is_nan(b), b, vec_min_fast(b, a));
}

ALWAYS_INLINE vec vec_max(vec a, vec b) {
    return vec_select(vec_is_nan(b), b, vec_max_fast(b, a));
}

/* 0, 1, 2, ... */
ALWAYS_INLINE vec vec_lane_numbers(void) {
    static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(numbers);
}

/* True in the first `count` lanes. */
ALWAYS_INLINE vec_mask mask_first(int64_t count) {
    return vec_less(vec_lane_numbers(), vec_broadcast((float)count));
}

/* As vec_load_partial, with `fill` in the other lanes. */
ALWAYS_INLINE vec vec_load_padded(const float *p, int64_t count, vec fill) {
    return vec_select(mask_first(count), vec_load_partial(p, count), fill);
}

/* A whole vector if `count`, which is not negative, allows it, and otherwise a partial one. */
ALWAYS_INLINE vec vec_load_up_to(const float *p, int64_t count) {
    return count >= VEC_LANES ? vec_load(p) : vec_load_partial(p, count);
}

ALWAYS_INLINE void vec_store_up_to(float *p, vec v, int64_t count) {
    if (count >= VEC_LANES)
        vec_store(p, v);
    else
        vec_store_partial(p, v, count);
}

#endif
