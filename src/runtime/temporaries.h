/* The parts of a plan's workspace. Values whose lifetimes do not overlap take turns in one. */
#ifndef RUSH_RUNTIME_TEMPORARIES_H
#define RUSH_RUNTIME_TEMPORARIES_H

#include "base/memory.h"
#include "base/status.h"

/* A zeroed set is empty and ready. */
typedef struct temporaries {
    struct temporary *parts;
    size_t count, capacity;
    int latest_free; /* one more than its index, or 0 */
} temporaries;

status temporaries_take(temporaries *t, size_t bytes, int *index);
void temporaries_give(temporaries *t, int index);

/* Gives each part an aligned offset, at `start` or beyond. Until then a part can still grow. */
status temporaries_lay_out(const temporaries *t, size_t start, size_t *offsets, size_t *end);

void temporaries_free(temporaries *t);

#endif
