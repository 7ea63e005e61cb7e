/* Dividing work among tasks when only the run knows how much each segment has. A phase of one task
 * weighs the segments, in order, and the tasks of the next then walk equal shares of the cycles. */
#ifndef RUSH_CPU_WORKLOAD_H
#define RUSH_CPU_WORKLOAD_H

#include "cpu/planners.h"

typedef struct workload {
    view table;
    int64_t segments, tasks;
} workload;

/* `cycles` is a guess at the whole. */
workload plan_workload(planning *p, int64_t segments, double cycles);

/* The segment has so many independent units, each of about so many cycles. */
void weigh_units(const worker *w, const workload *load, int64_t segment, int64_t units,
                 double cycles);

typedef struct unit_walk {
    int64_t segment;
    item_range units;

    const struct segment_load *table;
    int64_t segments;
    item_range cycles;
} unit_walk;

unit_walk walk_units(const worker *w, const workload *load, int64_t task);

/* Moves to the next segment in which the task has units. False if there is none. */
bool next_units(unit_walk *walk);

/* Adds a * b to `total`. False if either is negative, or the sum would exceed `most`. */
bool add_pairs(int64_t *total, int64_t a, int64_t b, int64_t most);

#endif
