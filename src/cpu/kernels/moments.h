/* The mean and the deviation of a row of floats, for the norms and their gradients.
 *
 * Variances are taken about a center that lies within a deviation of the mean, and the sum of the
 * same differences gives the rest of the mean, so a large mean costs no accuracy. */
#ifndef RUSH_CPU_KERNELS_MOMENTS_H
#define RUSH_CPU_KERNELS_MOMENTS_H

#include "cpu/element.h"
#include "cpu/kernels/vec_math.h"
#include "ir/ops.h"

enum {
    ACCUMULATORS = 4,
    CHUNK = ACCUMULATORS * VEC_LANES,
    /* Sums stay in float for this many elements, and then pass to a double. */
    RUN_ELEMENTS = 64 * CHUNK,
    /* Short rows go through each pass in batches, so that their latencies overlap. */
    BATCH_ROWS = 8,
    BATCH_ELEMENTS = 2048
};

ALWAYS_INLINE float join_sums(const vec parts[ACCUMULATORS]) {
    return vec_sum((parts[0] + parts[1]) + (parts[2] + parts[3]));
}

/* Of the differences from a center. */
typedef struct moments {
    double sum, squares;
} moments;

/* Whichever of the two the caller leaves unread compiles to nothing. */
ALWAYS_INLINE moments measure(const float *x, int64_t length, float center) {
    moments total = {0, 0};
    for (int64_t at = 0; at < length;) {
        int64_t end = smaller_of(at + RUN_ELEMENTS, length);
        vec sums[ACCUMULATORS] = {0};
        vec squares[ACCUMULATORS] = {0};
        while (at + CHUNK <= end) {
            UNROLL
            for (int i = 0; i < ACCUMULATORS; i++, at += VEC_LANES) {
                vec difference = vec_load(x + at) - center;
                sums[i] += difference;
                squares[i] = vec_fma(difference, difference, squares[i]);
            }
        }
        for (; at < end; at += VEC_LANES) {
            vec v = at + VEC_LANES <= end
                        ? vec_load(x + at)
                        : vec_load_padded(x + at, end - at, vec_broadcast(center));
            sums[0] += v - center;
            squares[0] = vec_fma(v - center, v - center, squares[0]);
        }
        total.sum += join_sums(sums);
        total.squares += join_sums(squares);
    }
    return total;
}

/* The standardized value of x is (x - center) * scale + shift. */
typedef struct standardizer {
    float center, scale, shift;
} standardizer;

/* Zero is center enough for most data, which is then read only once. */
ALWAYS_INLINE standardizer standardize(const float *x, int64_t length, moments about_zero,
                                       double epsilon) {
    double share = 1 / (double)length;
    float center = 0;
    double rest = about_zero.sum * share;
    double variance = about_zero.squares * share - rest * rest;
    if (!isfinite(variance) || rest * rest > variance) {
        center = (float)rest;
        moments m = measure(x, length, center);
        rest = m.sum * share;
        variance = m.squares * share - rest * rest;
    }
    float scale = 1 / sqrtf((float)((variance < 0 ? 0 : variance) + epsilon));
    return (standardizer){center, scale, (float)-rest * scale};
}

ALWAYS_INLINE vec standardized(vec x, standardizer s) {
    return vec_fma(x - s.center, vec_broadcast(s.scale), vec_broadcast(s.shift));
}

/* For layer norm or RMS norm. */
ALWAYS_INLINE standardizer row_standardizer(opcode op, const float *x, int64_t length,
                                            double epsilon) {
    moments m = measure(x, length, 0.0F);
    if (op == OP_LAYER_NORM)
        return standardize(x, length, m, epsilon);
    return (standardizer){0, 1 / sqrtf((float)(m.squares * (1 / (double)length) + epsilon)), 0};
}

#endif
