/* The gradients of softmax and the norms. A row is read from memory once, and again from cache. */
#include "cpu/kernels/install.h"
#include "cpu/kernels/moments.h"

typedef struct row {
    float *dx;
    const float *dy, *from;
    standardizer by;
} row;

/* Over a row, of g = dy * weight and of g * y, where y is the softmax or the standardized value. */
typedef struct row_sums {
    float plain, weighted;
} row_sums;

ALWAYS_INLINE bool is_norm(opcode op) {
    return op == OP_LAYER_NORM || op == OP_RMS_NORM;
}

ALWAYS_INLINE void add_to(float *sums, vec terms, int64_t lanes) {
    vec_store_up_to(sums, vec_load_up_to(sums, lanes) + terms, lanes);
}

ALWAYS_INLINE void sum_vector(const norm_grad_job *job, opcode op, const row *r, int64_t at,
                              int64_t lanes, vec *plain, vec *weighted) {
    vec g = vec_load_up_to(r->dy + at, lanes);
    vec y = vec_load_up_to(r->from + at, lanes);
    if (is_norm(op)) {
        y = standardized(y, r->by);
        if (lanes < VEC_LANES)
            y = vec_select(mask_first(lanes), y, vec_zero());
        if (job->sums) {
            add_to(job->sums + at, g * y, lanes);
            add_to(job->sums + job->length + at, g, lanes);
        }
        g *= vec_load_up_to(job->weight + at, lanes);
    }
    *plain += g;
    *weighted = vec_fma(g, y, *weighted);
}

ALWAYS_INLINE row_sums sum_row(const norm_grad_job *job, opcode op, const row *r) {
    double plain_total = 0;
    double weighted_total = 0;
    for (int64_t at = 0; at < job->length;) {
        const int64_t end = smaller_of(at + RUN_ELEMENTS, job->length);
        vec plain[2] = {0};
        vec weighted[2] = {0};
        while (at + 2 * VEC_LANES <= end) {
            UNROLL
            for (int i = 0; i < 2; i++, at += VEC_LANES)
                sum_vector(job, op, r, at, VEC_LANES, &plain[i], &weighted[i]);
        }
        for (; at < end; at += VEC_LANES)
            sum_vector(job, op, r, at, end - at, &plain[0], &weighted[0]);
        plain_total += vec_sum(plain[0] + plain[1]);
        weighted_total += vec_sum(weighted[0] + weighted[1]);
    }
    const double share = is_norm(op) ? 1 / (double)job->length : 1;
    return (row_sums){(float)(plain_total * share), (float)(weighted_total * share)};
}

ALWAYS_INLINE void finish_vector(const norm_grad_job *job, opcode op, const row *r, row_sums sums,
                                 int64_t at, int64_t lanes) {
    vec g = vec_load_up_to(r->dy + at, lanes);
    vec y = vec_load_up_to(r->from + at, lanes);
    if (op == OP_SOFTMAX) {
        g = (g - sums.weighted) * y;
    } else if (op == OP_LOG_SOFTMAX) {
        g = vec_fnma(vec_exp_nonpositive(y), vec_broadcast(sums.plain), g);
    } else {
        g *= vec_load_up_to(job->weight + at, lanes);
        if (op == OP_LAYER_NORM)
            g -= sums.plain;
        g = vec_fnma(standardized(y, r->by), vec_broadcast(sums.weighted), g) * r->by.scale;
    }
    vec_store_up_to(r->dx + at, g, lanes);
}

ALWAYS_INLINE void gradient_batch(norm_grad_job job, opcode op, int64_t first, int64_t count) {
    row rows[BATCH_ROWS];
    row_sums sums[BATCH_ROWS];
    for (int64_t i = 0; i < count; i++) {
        const int64_t start = (first + i) * job.length;
        rows[i] = (row){.dx = job.dx + start, .dy = job.dy + start, .from = job.from + start};
        if (is_norm(op) && job.scales)
            rows[i].by = (standardizer){job.centers[first + i], job.scales[first + i], 0};
        else if (is_norm(op))
            rows[i].by = row_standardizer(op, rows[i].from, job.length, job.epsilon);
    }
    for (int64_t i = 0; i < count; i++) {
        const row r = rows[i];
        sums[i] = sum_row(&job, op, &r);
    }
    for (int64_t i = 0; i < count; i++) {
        const row r = rows[i];
        const row_sums own = sums[i];
        int64_t at = 0;
        UNROLL_TWICE
        for (; at + VEC_LANES <= job.length; at += VEC_LANES)
            finish_vector(&job, op, &r, own, at, VEC_LANES);
        if (at < job.length)
            finish_vector(&job, op, &r, own, at, job.length - at);
    }
}

static void normalize_grad(const norm_grad_job *job) {
    const int64_t batch = larger_of(1, smaller_of(BATCH_ROWS, BATCH_ELEMENTS / job->length));
    for (int64_t first = 0; first < job->rows; first += batch) {
        const int64_t count = smaller_of(batch, job->rows - first);
        switch (job->op) {
        case OP_SOFTMAX: gradient_batch(*job, OP_SOFTMAX, first, count); break;
        case OP_LOG_SOFTMAX: gradient_batch(*job, OP_LOG_SOFTMAX, first, count); break;
        case OP_LAYER_NORM: gradient_batch(*job, OP_LAYER_NORM, first, count); break;
        default: gradient_batch(*job, OP_RMS_NORM, first, count); break;
        }
    }
}

void KERNEL(install_normalize_grad)(kernel_table *table) {
    table->normalize_grad = normalize_grad;
}
