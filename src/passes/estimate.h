/* Guessing how large a value will be, for choices that change speed or memory and never meaning. */
#ifndef RUSH_PASSES_ESTIMATE_H
#define RUSH_PASSES_ESTIMATE_H

#include "ir/graph.h"

/* For a size without a hint. It has many divisors, so that sizes derived from it come out whole. */
enum { TYPICAL_SIZE = 96 };

/* At the sizes that were recorded. */
static inline double estimate_count(const sizes *table, const type *t) {
    double count = 1;
    for (int axis = 0; axis < t->rank; axis++) {
        int64_t size = t->shape[axis];
        if (!dim_is_number(size) && (!size_hint(table, t->shape[axis], &size) || size <= 0))
            size = TYPICAL_SIZE;
        count *= (double)size;
    }
    return count;
}

static inline double estimate_bytes(const sizes *table, const type *t) {
    return estimate_count(table, t) * (double)dtype_size(t->dtype);
}

#endif
