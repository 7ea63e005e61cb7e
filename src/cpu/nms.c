/* Plans non-maximum suppression: each box is compared with those kept so far in its group. */
#include "cpu/element.h"
#include "cpu/kernels.h"
#include "cpu/planners.h"

typedef struct nms_params {
    view boxes, groups, kept, out;
    bool has_groups;
    double threshold;
} nms_params;

static double shared_extent(const double *box, const double *other, int64_t stride, int low,
                            int high) {
    double start = box[low] > other[low * stride] ? box[low] : other[low * stride];
    double end = box[high] < other[high * stride] ? box[high] : other[high * stride];
    return end - start > 0 ? end - start : 0;
}

static bool overlaps_any_f64(const overlap_job *job) {
    const double *box = job->box;
    for (int64_t i = 0; i < job->count; i++) {
        const double *other = (const double *)job->others + i;
        double shared = shared_extent(box, other, job->stride, BOX_LEFT, BOX_RIGHT) *
                        shared_extent(box, other, job->stride, BOX_TOP, BOX_BOTTOM);
        if (shared / (other[BOX_AREA * job->stride] + box[BOX_AREA] - shared) > job->threshold)
            return true;
    }
    return false;
}

/* A double holds enough bits that rounding through it gives what arithmetic in floats would. */
ALWAYS_INLINE double rounded(double x, dtype t) {
    return t == RUSH_F32 ? (float)x : x;
}

ALWAYS_INLINE void load_box(const void *boxes, dtype t, int64_t index, void *box) {
    double sides[BOX_AREA];
    for (int i = 0; i < BOX_AREA; i++) {
        sides[i] = load_real(boxes, t, index * BOX_AREA + i);
        store_real(box, t, i, sides[i]);
    }
    double width = rounded(sides[BOX_RIGHT] - sides[BOX_LEFT], t);
    store_real(box, t, BOX_AREA, width * rounded(sides[BOX_BOTTOM] - sides[BOX_TOP], t));
}

ALWAYS_INLINE void suppress(const nms_params *job, const worker *w, dtype t,
                            bool (*overlaps_any)(const overlap_job *)) {
    const void *boxes = view_data(w, &job->boxes);
    const int64_t *groups = job->has_groups ? view_data(w, &job->groups) : NULL;
    void *kept = view_data(w, &job->kept);
    uint8_t *out = view_data(w, &job->out);
    int64_t count = job->out.layout.shape[0];
    union {
        float f32[BOX_FIELDS];
        double f64[BOX_FIELDS];
    } box;
    overlap_job rivals = {
        .box = &box, .others = kept, .stride = count, .threshold = job->threshold};
    for (int64_t i = 0; i < count; i++) {
        if (groups && i > 0 && groups[i] != groups[i - 1])
            rivals.count = 0;
        load_box(boxes, t, i, &box);
        out[i] = !overlaps_any(&rivals);
        for (int k = 0; k < BOX_FIELDS; k++)
            store_real(kept, t, k * count + rivals.count, load_real(&box, t, k));
        rivals.count += out[i];
    }
}

static void nms_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const nms_params *job = params;
    if (job->boxes.layout.dtype == RUSH_F32)
        suppress(job, w, RUSH_F32, w->kernels->overlaps_any);
    else
        suppress(job, w, RUSH_F64, overlaps_any_f64);
}

/* A float exceeds `x` exactly if it exceeds this. */
static float float_at_most(double x) {
    float nearest = (float)x;
    return nearest > x ? nextafterf(nearest, -INFINITY) : nearest;
}

void plan_nms(planning *p) {
    const step *s = p->step;
    dtype t = compute_dtype(s->operands[0].layout.dtype);
    double threshold = s->node->is.reals[0];
    nms_params job = {.out = s->result,
                      .has_groups = s->node->is.operand_count > 1,
                      .threshold = t == RUSH_F32 ? float_at_most(threshold) : threshold};
    job.boxes = plan_dense(p, &s->operands[0], t, NULL);
    if (job.has_groups)
        job.groups = plan_dense(p, &s->operands[1], RUSH_I64, NULL);
    job.kept = plan_scratch(p, t, 2, (int64_t[]){BOX_FIELDS, s->result.layout.shape[0]}, NULL);
    plan_phase(p, nms_task, &job, sizeof job, 1, 0);
}
