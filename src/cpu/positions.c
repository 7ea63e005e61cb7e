/* Plans the operators that make or check positions: iota, checks of indices, nonzero and guard. */
#include "cpu/planners.h"

#include <inttypes.h>
#include <string.h>

typedef struct iota_params {
    view out;
    uint64_t start, step; /* unsigned, so that they wrap */
    sharing elements;
} iota_params;

static void iota_task(const void *params, int64_t task, const worker *w) {
    const iota_params *job = params;
    int64_t *out = view_data(w, &job->out);
    item_range range = share_of(job->elements, task);
    for (int64_t i = range.first; i < range.end; i++)
        out[i] = (int64_t)(job->start + (uint64_t)i * job->step);
}

void plan_iota(planning *p) {
    const step *s = p->step;
    iota_params job = {s->result, (uint64_t)s->attrs[1], (uint64_t)s->attrs[2],
                       plan_sharing(p, s->attrs[0], 1)};
    plan_phase(p, iota_task, &job, sizeof job, job.elements.tasks, 0);
}

typedef struct wrap_params {
    view in, out;
    int64_t size;
    sharing elements;
} wrap_params;

static void wrap_task(const void *params, int64_t task, const worker *w) {
    const wrap_params *job = params;
    const int64_t *in = view_data(w, &job->in);
    int64_t *out = view_data(w, &job->out);
    int64_t size = job->size;
    item_range range = share_of(job->elements, task);
    for (int64_t i = range.first; i < range.end; i++) {
        if (in[i] < -size || in[i] >= size) {
            fail_index(w, in[i], size);
            return;
        }
        out[i] = in[i] < 0 ? in[i] + size : in[i];
    }
}

void fail_index(const worker *w, int64_t index, int64_t size) {
    worker_fail(w, RUSH_INDEX_ERROR, "index %" PRId64 " is out of range for size %" PRId64, index,
                size);
}

void plan_wrap_index(planning *p) {
    const step *s = p->step;
    wrap_params job = {.size = s->attrs[0]};
    job.in = plan_dense(p, &s->operands[0], RUSH_I64, NULL);
    job.out = plan_result(p, RUSH_I64, NULL);
    job.elements = plan_sharing(p, layout_count(&job.out.layout), 2);
    plan_phase(p, wrap_task, &job, sizeof job, job.elements.tasks, 0);
    plan_finish(p, &job.out);
}

typedef struct check_params {
    view in, sizes, out;
    int64_t width; /* of a row */
    bool wraps;
    sharing rows;
} check_params;

static void check_task(const void *params, int64_t task, const worker *w) {
    const check_params job = *(const check_params *)params;
    const int64_t *in = view_data(w, &job.in);
    const int64_t *bounds = view_data(w, &job.sizes);
    int64_t *out = view_data(w, &job.out);
    item_range range = share_of(job.rows, task);
    for (int64_t row = range.first; row < range.end; row++) {
        int64_t size = bounds[row * job.sizes.layout.strides[0]];
        for (int64_t i = row * job.width; i < (row + 1) * job.width; i++) {
            int64_t index = job.wraps && in[i] < 0 && size > 0 ? in[i] + size : in[i];
            if (index < 0 || index >= size) {
                fail_index(w, in[i], size);
                return;
            }
            out[i] = index;
        }
    }
}

void plan_check_index(planning *p) {
    const step *s = p->step;
    int64_t rows = s->result.layout.shape[0];
    check_params job = {.sizes = s->operands[1], .wraps = s->attrs[0] != 0};
    job.in = plan_dense(p, &s->operands[0], RUSH_I64, NULL);
    job.out = plan_result(p, RUSH_I64, NULL);
    job.width = rows > 0 ? layout_count(&job.out.layout) / rows : 0;
    job.rows = plan_sharing(p, rows, 2 + 2 * (double)job.width);
    plan_phase(p, check_task, &job, sizeof job, job.rows.tasks, 0);
    plan_finish(p, &job.out);
}

/* A dense mask, and for nonzero its result. */
typedef struct mask_params {
    view mask, out;
    int64_t count;
} mask_params;

static void plan_mask_task(planning *p, task_fn *run) {
    mask_params job = {.mask = plan_dense(p, &p->step->operands[0], RUSH_BOOL, NULL),
                       .out = p->step->result};
    job.count = layout_count(&job.mask.layout);
    plan_phase(p, run, &job, sizeof job, 1, 0);
}

static void nonzero_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const mask_params *job = params;
    const uint8_t *mask = job->count > 0 ? view_data(w, &job->mask) : NULL;
    int64_t *out = view_data(w, &job->out);
    int64_t wanted = job->out.layout.shape[0];
    int64_t found = 0;
    /* Every position is written and only a true one kept, so there is no branch to mispredict. */
    for (int64_t i = 0; i < job->count && found < wanted; i++) {
        out[found] = i;
        found += mask[i] != 0;
    }
    memset(out + found, 0, (size_t)(wanted - found) * sizeof *out);
}

void plan_nonzero(planning *p) {
    plan_mask_task(p, nonzero_task);
}

static void guard_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const mask_params *job = params;
    if (job->count > 0 && memchr(view_data(w, &job->mask), 0, (size_t)job->count))
        worker_fail(w, RUSH_GUARD_FAILED, "the condition does not hold");
}

void plan_guard(planning *p) {
    plan_mask_task(p, guard_task);
}
