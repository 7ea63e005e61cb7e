/* What kernels over segments of rows share: checked offsets, and a division of work by rows. */
#ifndef RUSH_CPU_SEGMENTS_H
#define RUSH_CPU_SEGMENTS_H

#include "cpu/planners.h"

typedef struct segments {
    view offsets;
    int64_t count, rows;
} segments;

/* Appends a phase that fails the run unless the operand's offsets rise from 0 to `rows`. So later
 * phases may trust them. */
segments plan_segments(planning *p, int operand, int64_t rows);

/* A dense, row-major operand of that dtype. An empty one is never read, so it is not copied. */
view plan_packed(planning *p, const view *x, dtype t);

/* Work is counted in places. Row r of segment s has place r + s, which leaves one more at the end
 * of each segment for what even an empty one costs. */
static inline sharing plan_places(const planning *p, const segments *s, double row_cycles) {
    return plan_sharing(p, s->rows + s->count, row_cycles);
}

/* The first segment that starts at `place` or after it; the count if none does. */
int64_t segment_from_place(const int64_t *offsets, int64_t count, int64_t place);

/* The segments that start in one task's share of the places. */
item_range segments_of_task(const worker *w, const segments *s, sharing places, int64_t task);

#endif
