/* Plans the operators that follow a tensor of indices: take, gather and scatter. */
#include "cpu/planners.h"
#include "cpu/scalar.h"
#include "cpu/undo.h"

/* Every tensor here is seen as [outer, length, inner] around the indexed axis. */
enum { OUTER, LENGTH, INNER };

/* The inner columns that one unit of a scatter owns. */
enum { SCATTER_WIDTH = 128 };

/* The shortest run of updates that repays every thread's reading of its index. */
enum { SHARED_RUN_MIN = 16 };

typedef struct index_params {
    view source; /* x, or a scatter's updates */
    view indices, out;
    int64_t size; /* of the indexed axis */
    scatter_mode mode;
    int64_t turns; /* of a scatter: a unit takes the indices that leave one remainder by this */
    sharing units;
} index_params;

/* Gives `v` three axes, and copies it only if its strides or its dtype require that. */
static view plan_three_axes(planning *p, const view *v, dtype t, axis_split split) {
    const int64_t shape[] = {split.outer, split.length, split.inner};
    view seen = *v;
    if (v->layout.dtype != t || !layout_reshape(&seen.layout, 3, shape)) {
        seen = plan_dense(p, v, t, NULL);
        seen.layout = layout_dense(t, 3, shape, NULL);
    }
    return seen;
}

static view plan_around_axis(planning *p, const view *v, dtype t) {
    return plan_three_axes(p, v, t, split_at_axis(&v->layout, NULL, (int)p->step->attrs[0]));
}

static int64_t position(const view *v, int64_t outer, int64_t row, int64_t column) {
    const int64_t *strides = v->layout.strides;
    return outer * strides[OUTER] + row * strides[LENGTH] + column * strides[INNER];
}

/* Fails the run if the index is out of range. */
ALWAYS_INLINE bool check_index(const worker *w, int64_t index, int64_t size) {
    if ((uint64_t)index < (uint64_t)size)
        return true;
    fail_index(w, index, size);
    return false;
}

/* A unit is one [outer, row] of the result. Where the indices do not vary along the inner axis, as
 * a take's never do, its whole run is copied at once. */
ALWAYS_INLINE void gather_sized(const index_params *job, item_range range, const worker *w,
                                int64_t size, int64_t inner) {
    const char *x = view_data(w, &job->source);
    const int64_t *indices = view_data(w, &job->indices);
    int64_t rows = job->indices.layout.shape[LENGTH];
    int64_t x_step = job->source.layout.strides[INNER];
    int64_t run = job->indices.layout.strides[INNER] == 0 ? inner : 1;
    char *out = (char *)view_data(w, &job->out) + range.first * inner * size;
    int64_t outer = range.first / rows;
    int64_t row = range.first % rows;
    for (int64_t unit = range.first; unit < range.end; unit++) {
        for (int64_t column = 0; column < inner; column += run, out += run * size) {
            int64_t index = indices[position(&job->indices, outer, row, column)];
            if (!check_index(w, index, job->size))
                return;
            const char *from = x + position(&job->source, outer, index, column) * size;
            if (run == 1)
                memcpy(out, from, (size_t)size);
            else if (x_step == 1)
                memcpy(out, from, (size_t)(run * size));
            else
                copy_sized(out, 1, from, x_step, run, size);
        }
        if (++row == rows) {
            row = 0;
            outer++;
        }
    }
}

static void gather_task(const void *params, int64_t task, const worker *w) {
    /* A copy, which the stores cannot alias. */
    index_params job = *(const index_params *)params;
    item_range range = share_of(job.units, task);
    int64_t size = (int64_t)dtype_size(job.out.layout.dtype);
    int64_t inner = job.source.layout.shape[INNER];
    if (size == 4 && inner == 1)
        gather_sized(&job, range, w, 4, 1);
    else if (size == 4)
        gather_sized(&job, range, w, 4, inner);
    else if (size == 8)
        gather_sized(&job, range, w, 8, inner);
    else
        gather_sized(&job, range, w, size, inner);
}

static void plan_indexed_copy(planning *p, const view *indices) {
    dtype t = p->step->result.layout.dtype;
    index_params job = {.source = plan_around_axis(p, &p->step->operands[0], t),
                        .indices = *indices};
    const int64_t *shape = job.source.layout.shape;
    job.out = plan_result(p, t, NULL);
    job.size = shape[LENGTH];
    double cycles = 4 + (double)shape[INNER] * (indices->layout.strides[INNER] == 0 ? 0.5 : 3);
    job.units = plan_sharing(p, shape[OUTER] * indices->layout.shape[LENGTH], cycles);
    plan_phase(p, gather_task, &job, sizeof job, job.units.tasks, 0);
    plan_finish(p, &job.out);
}

/* A take is a gather whose indices are the same at every outer and inner position. */
void plan_take(planning *p) {
    const view *given = &p->step->operands[1];
    view indices =
        plan_three_axes(p, given, RUSH_I64, (axis_split){1, layout_count(&given->layout), 1});
    indices.layout.strides[OUTER] = 0;
    indices.layout.strides[INNER] = 0;
    plan_indexed_copy(p, &indices);
}

void plan_gather(planning *p) {
    view indices = plan_around_axis(p, &p->step->operands[1], RUSH_I64);
    plan_indexed_copy(p, &indices);
}

/* Applies `count` updates, `step` apart, to adjacent elements. */
ALWAYS_INLINE void update_run(scatter_mode mode, dtype t, int64_t size, void *to, const void *from,
                              int64_t step_of, int64_t count) {
    if (mode == SCATTER_SET) {
        copy_elements(to, 1, from, step_of, count, size);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        switch (mode) {
        case SCATTER_ADD: combine_element(OP_ADD, t, to, i, from, i * step_of); break;
        case SCATTER_MUL: combine_element(OP_MUL, t, to, i, from, i * step_of); break;
        case SCATTER_MIN: combine_element(OP_MIN, t, to, i, from, i * step_of); break;
        default: combine_element(OP_MAX, t, to, i, from, i * step_of); break;
        }
    }
}

/* A unit owns some rows and columns of one outer position, so updates to an element stay in order.
 */
ALWAYS_INLINE void scatter_as(const index_params *job, scatter_mode mode, dtype t, item_range range,
                              const worker *w) {
    char *out = view_data(w, &job->out);
    const char *updates = view_data(w, &job->source);
    const int64_t *indices = view_data(w, &job->indices);
    const int64_t *shape = job->indices.layout.shape;
    int64_t size = (int64_t)dtype_size(t);
    int64_t across = piece_count(shape[INNER], SCATTER_WIDTH);
    for (int64_t unit = range.first; unit < range.end; unit++) {
        int64_t turn = unit % job->turns;
        int64_t outer = unit / job->turns / across;
        int64_t first = unit / job->turns % across * SCATTER_WIDTH;
        int64_t end = smaller_of(first + SCATTER_WIDTH, shape[INNER]);
        int64_t run = job->indices.layout.strides[INNER] == 0 ? end - first : 1;
        for (int64_t row = 0; row < shape[LENGTH]; row++) {
            for (int64_t column = first; column < end; column += run) {
                int64_t index = indices[position(&job->indices, outer, row, column)];
                if (!check_index(w, index, job->size))
                    return;
                if (job->turns > 1 && index % job->turns != turn)
                    continue;
                char *to = out + ((outer * job->size + index) * shape[INNER] + column) * size;
                const char *from = updates + position(&job->source, outer, row, column) * size;
                update_run(mode, t, size, to, from, job->source.layout.strides[INNER], run);
            }
        }
    }
}

static void scatter_task(const void *params, int64_t task, const worker *w) {
    index_params job = *(const index_params *)params;
    item_range range = share_of(job.units, task);
    dtype t = job.out.layout.dtype;
    if (job.mode == SCATTER_ADD && t == RUSH_F32)
        scatter_as(&job, SCATTER_ADD, RUSH_F32, range, w);
    else
        scatter_as(&job, job.mode, t, range, w);
}

/* The count of adjacent elements that one index moves. */
static int64_t run_of(const index_params *job) {
    return job->indices.layout.strides[INNER] == 0 ? job->indices.layout.shape[INNER] : 1;
}

/* Keeps what a scatter will overwrite. An index that is out of range is the scatter's to report. */
static void keep_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const index_params *job = params;
    char *out = view_data(w, &job->out);
    const int64_t *indices = view_data(w, &job->indices);
    const int64_t *shape = job->indices.layout.shape;
    const int64_t size = (int64_t)dtype_size(job->out.layout.dtype);
    const int64_t run = run_of(job);
    for (int64_t unit = 0; unit < shape[OUTER] * shape[LENGTH]; unit++) {
        const int64_t outer = unit / shape[LENGTH];
        for (int64_t column = 0; column < shape[INNER]; column += run) {
            int64_t index = indices[position(&job->indices, outer, unit % shape[LENGTH], column)];
            if ((uint64_t)index < (uint64_t)job->size)
                undo_keep(w, out + ((outer * job->size + index) * shape[INNER] + column) * size,
                          run * size);
        }
    }
}

static void plan_keeping(planning *p, const index_params *job) {
    plan_undo(p, layout_count(&job->indices.layout) / run_of(job),
              run_of(job) * (int64_t)dtype_size(job->out.layout.dtype));
    plan_phase(p, keep_task, job, sizeof *job, 1, 0);
}

void plan_scatter(planning *p) {
    const step *s = p->step;
    index_params job = {.mode = (scatter_mode)s->attrs[1],
                        .size = s->result.layout.shape[s->attrs[0]]};
    dtype t =
        job.mode == SCATTER_SET ? s->result.layout.dtype : compute_dtype(s->result.layout.dtype);
    job.out = plan_result(p, t, NULL);
    if (!step_overwrites(s))
        plan_copy(p, &job.out, &s->operands[0]);
    if (layout_count(&s->operands[1].layout) > 0) {
        job.indices = plan_around_axis(p, &s->operands[1], RUSH_I64);
        job.source = plan_around_axis(p, &s->operands[2], t);
        if (step_overwrites(s))
            plan_keeping(p, &job);
        const int64_t *shape = job.indices.layout.shape;
        double cycles =
            2.0 * (double)shape[LENGTH] * (double)smaller_of(shape[INNER], SCATTER_WIDTH);
        int64_t units = shape[OUTER] * piece_count(shape[INNER], SCATTER_WIDTH);
        /* An embedding's gradient has too few columns to go round, so threads divide its rows. */
        bool by_rows = job.indices.layout.strides[INNER] == 0 && shape[INNER] >= SHARED_RUN_MIN &&
                       plan_task_count(p, p->threads, cycles / p->threads) > 1;
        job.turns = 1;
        while (by_rows && !is_balanced(units * job.turns, p->threads))
            job.turns++;
        job.units = plan_sharing(p, units * job.turns, cycles / (double)job.turns);
        plan_phase(p, scatter_task, &job, sizeof job, job.units.tasks, 0);
    }
    plan_finish(p, &job.out);
}
