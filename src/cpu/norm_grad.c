/* Plans the gradients of softmax and the norms. */
#include "cpu/element.h"
#include "cpu/kernels.h"
#include "cpu/planners.h"

/* Each piece of the rows sums the parameters' gradients by itself. The count of threads has no say
 * in the pieces, and so none in the result. */
enum { PIECE_ROWS_MIN = 32, PIECES_MAX = 256 };

typedef struct norm_grad {
    opcode op;
    view dy, from, weight, out;
    view sums; /* [pieces, 2, length] */
    view centers, scales;
    bool parameters, is_measured; /* the last, if it is given centers and scales */
    int64_t length;
    double epsilon;
    sharing rows; /* among the pieces */
    sharing units;
} norm_grad;

static void pieces_task(const void *params, int64_t task, const worker *w) {
    const norm_grad *n = params;
    const item_range pieces = share_of(n->units, task);
    for (int64_t piece = pieces.first; piece < pieces.end; piece++) {
        const item_range rows = share_of(n->rows, piece);
        norm_grad_job job = {.op = n->op,
                             .dx = view_element(w, &n->out, rows.first * n->length),
                             .dy = view_element(w, &n->dy, rows.first * n->length),
                             .from = view_element(w, &n->from, rows.first * n->length),
                             .weight = view_data(w, &n->weight),
                             .rows = rows.end - rows.first,
                             .length = n->length,
                             .epsilon = n->epsilon};
        if (n->is_measured) {
            job.centers = view_element(w, &n->centers, rows.first);
            job.scales = view_element(w, &n->scales, rows.first);
        }
        if (n->parameters) {
            job.sums = view_element(w, &n->sums, piece * 2 * n->length);
            memset(job.sums, 0, (size_t)(2 * n->length) * sizeof(float));
        }
        w->kernels->normalize_grad(&job);
    }
}

static void join_task(const void *params, int64_t task, const worker *w) {
    const norm_grad *n = params;
    const item_range columns = share_of(n->units, task);
    const fold_job job = {.op = OP_SUM,
                          .out =
                              view_element(w, &n->out, n->rows.items * n->length + columns.first),
                          .in = view_element(w, &n->sums, columns.first),
                          .count = 1,
                          .length = n->rows.tasks,
                          .stride = 2 * n->length,
                          .width = columns.end - columns.first,
                          .scale = 1};
    w->kernels->fold(&job);
}

/* `job` comes with its operator, and a norm's with its weight. */
static void plan_rows_gradient(planning *p, norm_grad *job) {
    const step *s = p->step;
    const layout *dy = &s->operands[0].layout;
    job->dy = plan_dense(p, &s->operands[0], RUSH_F32, NULL);
    job->from = plan_dense(p, &s->operands[1], RUSH_F32, NULL);
    job->out = plan_result(p, RUSH_F32, NULL);
    job->length = dy->shape[dy->rank - 1];

    const int64_t rows = layout_count(dy) / job->length;
    const double row_cycles = 40 + 12.0 * (double)job->length / p->kernels->lanes;
    int64_t pieces = plan_task_count(p, rows, row_cycles);
    if (job->parameters) {
        pieces = larger_of(1, smaller_of(PIECES_MAX, piece_count(rows, PIECE_ROWS_MIN)));
        job->sums = plan_scratch(p, RUSH_F32, 3, (int64_t[]){pieces, 2, job->length}, NULL);
    }
    job->rows = (sharing){rows, pieces};
    job->units = plan_sharing(p, pieces, row_cycles * (double)rows / (double)pieces);
    plan_phase(p, pieces_task, job, sizeof *job, job->units.tasks, 0);
    if (job->parameters) {
        job->units = plan_sharing(p, 2 * job->length, (double)pieces / p->kernels->lanes);
        plan_phase(p, join_task, job, sizeof *job, job->units.tasks, 0);
    }
    plan_finish(p, &job->out);
}

void plan_softmax_grad(planning *p) {
    norm_grad job = {.op = p->step->attrs[0] ? OP_LOG_SOFTMAX : OP_SOFTMAX};
    plan_rows_gradient(p, &job);
}

void plan_norm_grad(planning *p) {
    const step *s = p->step;
    norm_grad job = {.op = s->attrs[NORM_GRAD_CENTERED] ? OP_LAYER_NORM : OP_RMS_NORM,
                     .weight = plan_dense(p, &s->operands[2], RUSH_F32, NULL),
                     .parameters = s->attrs[NORM_GRAD_PARAMETERS] != 0,
                     .is_measured = s->node->is.operand_count > NORM_GRAD_SCALES,
                     .epsilon = s->node->is.reals[0]};
    if (job.is_measured) {
        job.centers = plan_dense(p, &s->operands[NORM_GRAD_CENTERS], RUSH_F32, NULL);
        job.scales = plan_dense(p, &s->operands[NORM_GRAD_SCALES], RUSH_F32, NULL);
    }
    plan_rows_gradient(p, &job);
}
