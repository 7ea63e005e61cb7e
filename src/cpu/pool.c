/* Plans pooling and resizing. All of them are separable: an output row is a blend of input rows,
 * which is then blended along its width. A row-major image is a batch of one-channel images. */
#include "cpu/element.h"
#include "cpu/planners.h"
#include "cpu/scalar_kernels.h"
#include "cpu/taps.h"

/* With this many channels, vectors across them repay transposing a row-major image and back. */
enum { TURNED_CHANNELS_MIN = 8 };

static const uint8_t channels_last[] = {0, 2, 3, 1};

typedef struct pool_params {
    bool maximum;
    view in, out; /* [images, H, W, channels] in memory */
    axis_taps down, across;
    int64_t channels;
    sharing rows; /* of the output, through all the images */
} pool_params;

static void run_blend(const worker *w, const blend_job *job, dtype t) {
    if (t == RUSH_F32)
        w->kernels->blend(job);
    else
        scalar_blend(job, t);
}

static void pool_task(const void *params, int64_t task, const worker *w) {
    const pool_params *job = params;
    dtype t = job->in.layout.dtype;
    int64_t size = (int64_t)dtype_size(t);
    int64_t in_row = job->across.inputs * job->channels;
    int64_t out_row = job->across.outputs * job->channels;
    item_range range = share_of(job->rows, task);
    int64_t y = range.first % job->down.outputs;
    const char *image =
        view_element(w, &job->in, range.first / job->down.outputs * job->down.inputs * in_row);
    char *out = view_element(w, &job->out, range.first * out_row);
    for (int64_t row = range.first; row < range.end; row++, out += out_row * size) {
        const int64_t *starts = job->down.starts + y;
        const blend_tap *first = job->down.taps + starts[0];
        const void *blended = w->local;
        if (starts[1] - starts[0] == 1 && first->weight == 1)
            blended = image + first->index * in_row * size;
        else
            run_blend(
                w, &(blend_job){job->maximum, w->local, image, job->down.taps, starts, 1, in_row},
                t);
        run_blend(w,
                  &(blend_job){job->maximum, out, blended, job->across.taps, job->across.starts,
                               job->across.outputs, job->channels},
                  t);
        if (++y == job->down.outputs) {
            y = 0;
            image += job->down.inputs * in_row * size;
        }
    }
}

static void argmax_task(const void *params, int64_t task, const worker *w) {
    const pool_params *job = params;
    const axis_taps *down = &job->down;
    const axis_taps *across = &job->across;
    dtype t = job->in.layout.dtype;
    int64_t pixels = down->inputs * across->inputs;
    item_range range = share_of(job->rows, task);
    window_job window = {.width = across->inputs, .channels = job->channels};
    window.out = view_element(w, &job->out, range.first * across->outputs * job->channels);
    for (int64_t row = range.first; row < range.end; row++) {
        int64_t y = row % down->outputs;
        window.image = view_element(w, &job->in, row / down->outputs * pixels * job->channels);
        window.rows = down->taps + down->starts[y];
        window.row_count = down->starts[y + 1] - down->starts[y];
        for (int64_t x = 0; x < across->outputs; x++, window.out += job->channels) {
            window.columns = across->taps + across->starts[x];
            window.column_count = across->starts[x + 1] - across->starts[x];
            if (t == RUSH_F32 && pixels <= INT32_MAX)
                w->kernels->find_in_window(&window);
            else
                scalar_find_in_window(&window, t);
        }
    }
}

/* Whether a side's one output is the plain sum or maximum of all its inputs, times one weight. */
static bool covers_side(const axis_taps *side) {
    return side->outputs == 1 && side->inputs > 0 && side->starts[1] == side->inputs;
}

static double mean_taps(const axis_taps *side) {
    return (double)side->starts[side->outputs] / (double)side->outputs;
}

void plan_pool(planning *p) {
    const view *x = &p->step->operands[0];
    opcode op = p->step->node->is.op;
    pool_params job = {.maximum = op == OP_MAX_POOL};
    job.down = plan_taps(p, 0);
    job.across = plan_taps(p, 1);
    if (!job.down.taps || !job.across.taps)
        return;
    if (op != OP_RESIZE && op != OP_ARGMAX_POOL && covers_side(&job.down) &&
        covers_side(&job.across)) {
        plan_fold(p, job.maximum ? OP_AMAX : OP_SUM,
                  job.down.taps->weight * job.across.taps->weight);
        return;
    }

    dtype t = compute_dtype(x->layout.dtype);
    bool turns = t == RUSH_F32 && x->layout.shape[1] >= TURNED_CHANNELS_MIN;
    const uint8_t *order = x->layout.strides[1] == 1 || turns ? channels_last : NULL;
    job.channels = order ? x->layout.shape[1] : 1;
    job.in = plan_dense(p, x, t, order);
    job.out = plan_result(p, op == OP_ARGMAX_POOL ? RUSH_I64 : t, order);

    int64_t in_row = job.across.inputs * job.channels;
    int64_t out_row = job.across.outputs * job.channels;
    double reads = mean_taps(&job.down) * (double)in_row + mean_taps(&job.across) * (double)out_row;
    bool vectors = t == RUSH_F32 && order;
    job.rows = plan_sharing(p, layout_count(&job.out.layout) / out_row,
                            40 + reads * (vectors ? 0.25 : 1.5));
    if (op == OP_ARGMAX_POOL)
        plan_phase(p, argmax_task, &job, sizeof job, job.rows.tasks, 0);
    else
        plan_phase(p, pool_task, &job, sizeof job, job.rows.tasks, (size_t)in_row * dtype_size(t));
    plan_finish(p, &job.out);
}
