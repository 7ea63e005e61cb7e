/* Plans argsort, of rows and of segments: a merge or radix sort, or a selection of a few. */
#include "cpu/element.h"
#include "cpu/segments.h"

enum {
    INSERTION_RUN = 8,
    /* Selection wins when a row is this many times longer than what is kept of it. */
    SELECTION_RATIO = 8,
    /* From this length on, a pass for each digit of the keys beats merging. */
    RADIX_LENGTH = 256,
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS
};

typedef struct entry {
    uint64_t key;
    int64_t position;
} entry;

typedef struct sort_params {
    view in, out;
    int64_t length, kept;
    int64_t held;  /* the entries that get sorted: all of a row, or the kept ones */
    uint64_t flip; /* all ones to descend */
    sharing rows;
} sort_params;

ALWAYS_INLINE bool precedes(entry a, entry b) {
    return (a.key < b.key) | ((a.key == b.key) & (a.position < b.position));
}

static void insertion_sort(entry *entries, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        entry moved = entries[i];
        int64_t place = i;
        for (; place > 0 && precedes(moved, entries[place - 1]); place--)
            entries[place] = entries[place - 1];
        entries[place] = moved;
    }
}

static void merge(entry *out, const entry *left, const entry *middle, const entry *end) {
    const entry *right = middle;
    while (left < middle && right < end) {
        bool from_right = precedes(*right, *left);
        *out++ = *(from_right ? right : left);
        right += from_right;
        left += !from_right;
    }
    memcpy(out, left, (size_t)(middle - left) * sizeof *out);
    memcpy(out + (middle - left), right, (size_t)(end - right) * sizeof *out);
}

/* Returns whichever of the two arrays ends up sorted. */
static const entry *merge_sort(entry *entries, entry *spare, int64_t count) {
    for (int64_t first = 0; first < count; first += INSERTION_RUN)
        insertion_sort(entries + first, smaller_of(INSERTION_RUN, count - first));
    for (int64_t run = INSERTION_RUN; run < count; run *= 2) {
        for (int64_t first = 0; first < count; first += 2 * run)
            merge(spare + first, entries + first, entries + smaller_of(first + run, count),
                  entries + smaller_of(first + 2 * run, count));
        entry *merged = spare;
        spare = entries;
        entries = merged;
    }
    return entries;
}

static void sort_by_digit(entry *out, const entry *entries, int64_t count, uint64_t least,
                          int shift) {
    int64_t places[DIGITS + 1] = {0};
    for (int64_t i = 0; i < count; i++)
        places[((entries[i].key - least) >> shift) % DIGITS + 1]++;
    for (int digit = 0; digit < DIGITS; digit++)
        places[digit + 1] += places[digit];
    for (int64_t i = 0; i < count; i++)
        out[places[((entries[i].key - least) >> shift) % DIGITS]++] = entries[i];
}

/* As merge_sort, for entries in the order of their positions. Bits that never vary cost nothing. */
static const entry *radix_sort(entry *entries, entry *spare, int64_t count) {
    uint64_t least = UINT64_MAX;
    uint64_t varying = 0;
    for (int64_t i = 0; i < count; i++)
        least = entries[i].key < least ? entries[i].key : least;
    for (int64_t i = 0; i < count; i++)
        varying |= entries[i].key - least;
    while (varying) {
        int shift = __builtin_ctzll(varying);
        sort_by_digit(spare, entries, count, least, shift);
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
        entry *sorted = spare;
        spare = entries;
        entries = sorted;
    }
    return entries;
}

/* Puts `moved` at or below `place`, in a heap whose root is the entry that sorts last. */
static void sift_down(entry *heap, int64_t count, int64_t place, entry moved) {
    for (int64_t child = 2 * place + 1; child < count; child = 2 * place + 1) {
        child += child + 1 < count && precedes(heap[child], heap[child + 1]);
        if (!precedes(moved, heap[child]))
            break;
        heap[place] = heap[child];
        place = child;
    }
    heap[place] = moved;
}

/* Collects the `held` entries of a row that sort first, in any order. */
ALWAYS_INLINE void collect(const sort_params *job, const void *x, dtype t, entry *entries) {
    int64_t held = job->held;
    int64_t length = job->length;
    uint64_t flip = job->flip;
    for (int64_t i = 0; i < held; i++)
        entries[i] = (entry){order_key(x, t, i) ^ flip, i};
    if (held == length)
        return;
    for (int64_t i = held / 2 - 1; i >= 0; i--)
        sift_down(entries, held, i, entries[i]);
    for (int64_t i = held; i < length; i++) {
        uint64_t key = order_key(x, t, i) ^ flip;
        if (key < entries[0].key)
            sift_down(entries, held, 0, (entry){key, i});
    }
}

static void sort_task(const void *params, int64_t task, const worker *w) {
    const sort_params *job = params;
    entry *entries = w->local;
    item_range range = share_of(job->rows, task);
    for (int64_t row = range.first; row < range.end; row++) {
        const void *x = view_element(w, &job->in, row * job->length);
        if (job->in.layout.dtype == RUSH_F32)
            collect(job, x, RUSH_F32, entries);
        else
            collect(job, x, job->in.layout.dtype, entries);
        bool by_digits = job->held == job->length && job->length >= RADIX_LENGTH;
        const entry *sorted =
            (by_digits ? radix_sort : merge_sort)(entries, entries + job->held, job->held);
        int64_t *out = view_element(w, &job->out, row * job->kept);
        for (int64_t i = 0; i < job->kept; i++)
            out[i] = sorted[i].position;
    }
}

void plan_argsort(planning *p) {
    const step *s = p->step;
    const view *x = &s->operands[0];
    sort_params job = {.length = x->layout.shape[x->layout.rank - 1],
                       .kept = s->attrs[0],
                       .flip = s->attrs[1] ? UINT64_MAX : 0};
    job.held = job.kept <= job.length / SELECTION_RATIO ? job.kept : job.length;
    job.in = plan_dense(p, x, compute_dtype(x->layout.dtype), NULL);
    job.out = plan_result(p, RUSH_I64, NULL);
    double cycles = 3.0 * (double)job.length + 60.0 * (double)job.held;
    job.rows = plan_sharing(p, layout_count(&x->layout) / job.length, cycles);
    size_t held = (size_t)job.held;
    size_t local_bytes = held > SIZE_MAX / 2 / sizeof(entry) ? SIZE_MAX : 2 * held * sizeof(entry);
    plan_phase(p, sort_task, &job, sizeof job, job.rows.tasks, local_bytes);
    plan_finish(p, &job.out);
}

typedef struct segment_sort_params {
    segments segments;
    view in, out;
    view entries; /* two for each row */
    int64_t width;
    uint64_t flip;
    sharing places;
} segment_sort_params;

static void segment_sort_task(const void *params, int64_t task, const worker *w) {
    const segment_sort_params *job = params;
    const int64_t *offsets = view_data(w, &job->segments.offsets);
    const item_range range = segments_of_task(w, &job->segments, job->places, task);
    for (int64_t s = range.first; s < range.end; s++) {
        const int64_t length = offsets[s + 1] - offsets[s];
        const void *x = view_element(w, &job->in, offsets[s] * job->width);
        int64_t *out = view_element(w, &job->out, offsets[s] * job->width);
        entry *entries = (entry *)view_data(w, &job->entries) + 2 * offsets[s];
        for (int64_t column = 0; length > 0 && column < job->width; column++) {
            for (int64_t i = 0; i < length; i++) {
                const uint64_t key = order_key(x, job->in.layout.dtype, i * job->width + column);
                entries[i] = (entry){key ^ job->flip, i};
            }
            const entry *sorted = merge_sort(entries, entries + length, length);
            for (int64_t i = 0; i < length; i++)
                out[i * job->width + column] = sorted[i].position;
        }
    }
}

void plan_segment_argsort(planning *p) {
    const view *x = &p->step->operands[0];
    const int64_t words[] = {x->layout.shape[0], 2 * sizeof(entry) / sizeof(int64_t)};
    segment_sort_params job = {.segments = plan_segments(p, 1, x->layout.shape[0]),
                               .width = split_at_axis(&x->layout, NULL, 0).inner,
                               .flip = p->step->attrs[0] ? UINT64_MAX : 0};
    job.in = plan_dense(p, x, compute_dtype(x->layout.dtype), NULL);
    job.out = plan_result(p, RUSH_I64, NULL);
    job.entries = plan_scratch(p, RUSH_I64, 2, words, NULL);
    job.places = plan_places(p, &job.segments, 60.0 * (double)job.width);
    plan_phase(p, segment_sort_task, &job, sizeof job, job.places.tasks, 0);
    plan_finish(p, &job.out);
}
