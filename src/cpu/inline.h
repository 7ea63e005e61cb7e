/* Inlining that makes a copy of a function for each value of its constant arguments. */
#ifndef RUSH_CPU_INLINE_H
#define RUSH_CPU_INLINE_H

/* With a sanitizer's checks or emulated intrinsics in every copy, kernels compile very slowly. */
#if defined(KERNELS_COMPACT)
#define ALWAYS_INLINE static inline
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

#endif
