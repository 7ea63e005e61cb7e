/* Checks offsets, and plans segment_ids, segment_reduce and segment_scan. */
#include "cpu/segments.h"

#include "cpu/scalar.h"
#include "cpu/scalar_kernels.h"

#include <inttypes.h>

/* A long segment is reduced in pieces, and then the pieces are. They are counted from its first
 * row, so its result depends neither on the threads nor on the other segments. */
enum { PIECE_ELEMENTS = 8192, PIECE_ROWS_MIN = 32, PIECE_ROWS_MAX = 512 };

static void check_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const segments *s = params;
    const int64_t *offsets = view_data(w, &s->offsets);
    int64_t at = 0;
    if (offsets[0] == 0) {
        while (at < s->count && offsets[at] <= offsets[at + 1])
            at++;
        if (at == s->count && offsets[at] == s->rows)
            return;
        at += at < s->count;
    }
    worker_fail(w, RUSH_INDEX_ERROR,
                "offsets must rise from 0 to %" PRId64 ", but offset %" PRId64 " is %" PRId64,
                s->rows, at, offsets[at]);
}

segments plan_segments(planning *p, int operand, int64_t rows) {
    const view *offsets = &p->step->operands[operand];
    const segments s = {plan_dense(p, offsets, RUSH_I64, NULL), offsets->layout.shape[0] - 1, rows};
    plan_phase(p, check_task, &s, sizeof s, 1, 0);
    return s;
}

view plan_packed(planning *p, const view *x, dtype t) {
    if (layout_count(&x->layout) > 0)
        return plan_dense(p, x, t, NULL);
    return plan_scratch(p, t, x->layout.rank, x->layout.shape, NULL);
}

int64_t segment_from_place(const int64_t *offsets, int64_t count, int64_t place) {
    int64_t low = 0;
    while (low < count) {
        const int64_t middle = low + (count - low) / 2;
        if (offsets[middle] + middle < place)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

item_range segments_of_task(const worker *w, const segments *s, sharing places, int64_t task) {
    const int64_t *offsets = view_data(w, &s->offsets);
    const item_range share = share_of(places, task);
    return (item_range){segment_from_place(offsets, s->count, share.first),
                        segment_from_place(offsets, s->count, share.end)};
}

/* An operator from dense [rows, width]. */
typedef struct segment_params {
    segments segments;
    view in, out;
    int64_t width;
    sharing places;
    opcode op;

    bool reverse; /* of a scan */

    /* Of a reduction. A piece that starts at row r, unless it is its segment's first, is reduced to
     * row r / piece of `partial`. */
    view partial;
    int64_t piece;
    int64_t identity; /* an element of the compute dtype */
} segment_params;

static void ids_task(const void *params, int64_t task, const worker *w) {
    const segment_params *job = params;
    const int64_t *offsets = view_data(w, &job->segments.offsets);
    int64_t *ids = view_data(w, &job->out);
    const item_range range = segments_of_task(w, &job->segments, job->places, task);
    for (int64_t s = range.first; s < range.end; s++) {
        const int64_t end = offsets[s + 1];
        for (int64_t row = offsets[s]; row < end; row++)
            ids[row] = s;
    }
}

void plan_segment_ids(planning *p) {
    segment_params job = {.segments = plan_segments(p, 0, p->step->attrs[0])};
    job.out = p->step->result;
    job.places = plan_places(p, &job.segments, 0.5);
    plan_phase(p, ids_task, &job, sizeof job, job.places.tasks, 0);
}

static segment_params plan_over_rows(planning *p, double element_cycles) {
    const view *x = &p->step->operands[0];
    const dtype t = compute_dtype(x->layout.dtype);
    segment_params job = {.segments = plan_segments(p, 1, x->layout.shape[0])};
    job.in = plan_packed(p, x, t);
    job.out = plan_result(p, t, NULL);
    job.width = split_at_axis(&x->layout, NULL, 0).inner;
    job.places = plan_places(p, &job.segments, 1 + element_cycles * (double)job.width);
    return job;
}

static void fold_rows(const segment_params *job, void *out, const void *in, int64_t rows,
                      const worker *w) {
    const fold_job fold = {job->op, out, in, 1, rows, job->width, job->width, 1};
    if (job->in.layout.dtype == RUSH_F32)
        w->kernels->fold(&fold);
    else
        scalar_fold(&fold, job->in.layout.dtype);
}

/* Reduces the pieces of a segment that start in these of its rows. */
static void reduce_pieces(const segment_params *job, int64_t s, item_range own, const worker *w) {
    const int64_t *offsets = view_data(w, &job->segments.offsets);
    const int64_t start = offsets[s];
    const int64_t end = offsets[s + 1];
    void *out = view_element(w, &job->out, s * job->width);
    if (start == end && own.first <= start)
        copy_elements(out, 1, &job->identity, 0, job->width,
                      (int64_t)dtype_size(job->out.layout.dtype));
    int64_t row = start;
    if (own.first > start)
        row += piece_count(own.first - start, job->piece) * job->piece;
    for (; row < smaller_of(end, own.end); row += job->piece) {
        void *to =
            row == start ? out : view_element(w, &job->partial, row / job->piece * job->width);
        fold_rows(job, to, view_element(w, &job->in, row * job->width),
                  smaller_of(job->piece, end - row), w);
    }
}

static void reduce_task(const void *params, int64_t task, const worker *w) {
    const segment_params *job = params;
    const item_range share = share_of(job->places, task);
    const item_range range = segments_of_task(w, &job->segments, job->places, task);
    /* The segment before the task's first may reach into its share. */
    for (int64_t s = larger_of(range.first - 1, 0); s < range.end; s++)
        reduce_pieces(job, s, (item_range){share.first - s, share.end - s}, w);
}

/* Joins `count` rows of `partial`, from `first` on, to `out`. Floats accumulate in doubles. */
ALWAYS_INLINE void join_pieces(opcode op, dtype t, void *out, const void *partial, int64_t count,
                               int64_t width) {
    for (int64_t column = 0; column < width; column++) {
        if (t == RUSH_I64) {
            for (int64_t i = 0; i < count; i++)
                combine_element(op, t, out, column, partial, i * width + column);
            continue;
        }
        double total = load_real(out, t, column);
        for (int64_t i = 0; i < count; i++)
            total = real_apply(op, total, load_real(partial, t, i * width + column));
        store_real(out, t, column, total);
    }
}

static void join_task(const void *params, int64_t task, const worker *w) {
    const segment_params *job = params;
    const int64_t *offsets = view_data(w, &job->segments.offsets);
    const dtype t = job->out.layout.dtype;
    const item_range range = segments_of_task(w, &job->segments, job->places, task);
    for (int64_t s = range.first; s < range.end; s++) {
        const int64_t length = offsets[s + 1] - offsets[s];
        if (length <= job->piece)
            continue;
        void *out = view_element(w, &job->out, s * job->width);
        const int64_t first = offsets[s] / job->piece + 1;
        const void *partial = view_element(w, &job->partial, first * job->width);
        const int64_t count = (length - 1) / job->piece;
        switch (job->op) {
        case OP_SUM: join_pieces(OP_ADD, t, out, partial, count, job->width); break;
        case OP_PROD: join_pieces(OP_MUL, t, out, partial, count, job->width); break;
        case OP_AMAX: join_pieces(OP_MAX, t, out, partial, count, job->width); break;
        default: join_pieces(OP_MIN, t, out, partial, count, job->width); break;
        }
    }
}

void plan_segment_reduce(planning *p) {
    static const opcode folds[] = {[SCATTER_ADD] = OP_SUM,
                                   [SCATTER_MUL] = OP_PROD,
                                   [SCATTER_MIN] = OP_AMIN,
                                   [SCATTER_MAX] = OP_AMAX};
    const dtype given = p->step->result.layout.dtype;
    const dtype t = compute_dtype(given);
    segment_params job = plan_over_rows(p, t == RUSH_F32 ? 0.2 : 3);
    job.op = folds[p->step->attrs[SEGMENT_MODE]];

    const int64_t identity = reduction_identity(job.op, given);
    if (t == RUSH_I64)
        job.identity = element_as_int(&identity, given);
    else
        element_from_double(&job.identity, t, element_as_double(&identity, given));

    job.piece = PIECE_ELEMENTS / job.width;
    if (job.width > 1)
        job.piece = larger_of(PIECE_ROWS_MIN, smaller_of(job.piece, PIECE_ROWS_MAX));
    const bool may_cut = job.segments.rows > job.piece;
    if (may_cut) {
        const int64_t shape[] = {piece_count(job.segments.rows, job.piece), job.width};
        job.partial = plan_scratch(p, t, 2, shape, NULL);
    }
    plan_phase(p, reduce_task, &job, sizeof job, job.places.tasks, 0);
    if (may_cut) {
        job.places = plan_places(p, &job.segments, 2 * (double)job.width / (double)job.piece);
        plan_phase(p, join_task, &job, sizeof job, job.places.tasks, 0);
    }
    plan_finish(p, &job.out);
}

/* A task takes one strip of the columns, for one share of the places. */
static void scan_task(const void *params, int64_t task, const worker *w) {
    const segment_params *job = params;
    const int64_t *offsets = view_data(w, &job->segments.offsets);
    const int64_t strips = piece_count(job->width, STRIP_WIDTH);
    const int64_t column = task % strips * STRIP_WIDTH;
    const item_range range = segments_of_task(w, &job->segments, job->places, task / strips);
    for (int64_t s = range.first; s < range.end; s++) {
        const int64_t length = offsets[s + 1] - offsets[s];
        if (length == 0)
            continue;
        const int64_t first = (offsets[s] + (job->reverse ? length - 1 : 0)) * job->width + column;
        scan_strip(&(scan_job){job->op, job->in.layout.dtype, view_element(w, &job->out, first),
                               view_element(w, &job->in, first), length,
                               job->reverse ? -job->width : job->width,
                               smaller_of(STRIP_WIDTH, job->width - column)});
    }
}

void plan_segment_scan(planning *p) {
    segment_params job = plan_over_rows(p, 3);
    job.op = p->step->attrs[SEGMENT_MODE] == SCATTER_ADD ? OP_CUMSUM : OP_CUMPROD;
    job.reverse = p->step->attrs[SEGMENT_REVERSE];
    const int64_t tasks = job.places.tasks * piece_count(job.width, STRIP_WIDTH);
    plan_phase(p, scan_task, &job, sizeof job, tasks, 0);
    plan_finish(p, &job.out);
}
