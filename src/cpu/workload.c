/* Dividing work among tasks when only the run knows how much each segment has. */
#include "cpu/workload.h"

#include "cpu/element.h"

/* A unit counts for no more than this, which keeps the total from overflowing. */
#define UNIT_CYCLES_MAX 0x1p26

/* The segment's units take the cycles from `first` to `end`, `each` apiece. */
typedef struct segment_load {
    int64_t first, end, each;
} segment_load;

workload plan_workload(planning *p, int64_t segments, double cycles) {
    const int64_t shape[] = {segments + 1, sizeof(segment_load) / sizeof(int64_t)};
    return (workload){plan_scratch(p, RUSH_I64, 2, shape, NULL), segments,
                      segments == 0 ? 0 : plan_task_count(p, INT32_MAX, cycles / INT32_MAX)};
}

void weigh_units(const worker *w, const workload *load, int64_t segment, int64_t units,
                 double cycles) {
    segment_load *table = view_data(w, &load->table);
    const int64_t first = segment == 0 ? 0 : table[segment - 1].end;
    const int64_t each = 1 + (int64_t)fmin(cycles, UNIT_CYCLES_MAX);
    table[segment] = (segment_load){first, first + units * each, each};
}

unit_walk walk_units(const worker *w, const workload *load, int64_t task) {
    const segment_load *table = view_data(w, &load->table);
    const item_range cycles = share_of((sharing){table[load->segments - 1].end, load->tasks}, task);
    int64_t low = 0;
    for (int64_t high = load->segments; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if (table[middle].end <= cycles.first)
            low = middle + 1;
        else
            high = middle;
    }
    return (unit_walk){
        .segment = low - 1, .table = table, .segments = load->segments, .cycles = cycles};
}

/* A unit belongs to the task in whose share it starts. */
bool next_units(unit_walk *walk) {
    while (++walk->segment < walk->segments) {
        const segment_load *s = &walk->table[walk->segment];
        if (s->first >= walk->cycles.end)
            break;
        walk->units.first = piece_count(larger_of(walk->cycles.first - s->first, 0), s->each);
        walk->units.end = piece_count(smaller_of(walk->cycles.end, s->end) - s->first, s->each);
        if (walk->units.first < walk->units.end)
            return true;
    }
    return false;
}

bool add_pairs(int64_t *total, int64_t a, int64_t b, int64_t most) {
    int64_t pairs = 0;
    if (a < 0 || b < 0 || __builtin_mul_overflow(a, b, &pairs) || pairs > most - *total)
        return false;
    *total += pairs;
    return true;
}
