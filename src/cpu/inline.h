/* Inlining that makes a copy of a function for each value of its constant arguments. */
#ifndef RUSH_CPU_INLINE_H
#define RUSH_CPU_INLINE_H

/* With a sanitizer's checks in every copy, the kernels would take minutes to compile. */
#if defined(KERNELS_COMPACT)
#define ALWAYS_INLINE static inline
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

#endif
