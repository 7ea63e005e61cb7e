/* Reductions of floats, along a row or down columns. */
#include "cpu/element.h"
#include "cpu/kernels/install.h"

/* Runs of this many vectors are reduced apart and then joined, which keeps a sum's error small. */
enum { RUN_LENGTH = 16, ACCUMULATORS = 4 };

ALWAYS_INLINE vec identity(opcode op) {
    switch (op) {
    case OP_SUM: return vec_zero();
    case OP_PROD: return vec_broadcast(1.0F);
    case OP_AMAX: return vec_broadcast(-INFINITY);
    default: return vec_broadcast(INFINITY);
    }
}

ALWAYS_INLINE vec combine(opcode op, vec a, vec b) {
    switch (op) {
    case OP_SUM: return a + b;
    case OP_PROD: return a * b;
    case OP_AMAX: return vec_max(a, b);
    default: return vec_min(a, b);
    }
}

ALWAYS_INLINE float across_lanes(opcode op, vec v) {
    if (op == OP_SUM)
        return vec_sum(v);
    if (op == OP_PROD) {
        double product = 1;
        for (int lane = 0; lane < VEC_LANES; lane++)
            product *= v[lane];
        return (float)product;
    }
    if (mask_any(vec_is_nan(v)))
        return NAN;
    return op == OP_AMAX ? vec_largest(v) : -vec_largest(-v);
}

ALWAYS_INLINE float fold_row(opcode op, const float *x, int64_t length) {
    const int64_t chunk = (int64_t)ACCUMULATORS * VEC_LANES;
    vec total = identity(op);
    int64_t at = 0;
    while (at + chunk <= length) {
        vec parts[ACCUMULATORS] = {identity(op), identity(op), identity(op), identity(op)};
        for (int run = 0; run < RUN_LENGTH && at + chunk <= length; run++) {
            UNROLL
            for (int i = 0; i < ACCUMULATORS; i++, at += VEC_LANES)
                parts[i] = combine(op, parts[i], vec_load(x + at));
        }
        vec joined = combine(op, combine(op, parts[0], parts[1]), combine(op, parts[2], parts[3]));
        total = combine(op, total, joined);
    }
    for (; at + VEC_LANES <= length; at += VEC_LANES)
        total = combine(op, total, vec_load(x + at));
    if (at < length)
        total = combine(op, total, vec_load_padded(x + at, length - at, identity(op)));
    return across_lanes(op, total);
}

/* Rows `first` to `end` of `vectors` vectors of columns, the last of which has `lanes` lanes. */
ALWAYS_INLINE void fold_block(const fold_job *job, opcode op, int64_t first, int64_t end,
                              int64_t column, int vectors, int64_t lanes) {
    float *out = (float *)job->out + column;
    vec parts[ACCUMULATORS] = {identity(op), identity(op), identity(op), identity(op)};
    for (int64_t row = first; row < end; row++) {
        const float *x = (const float *)job->in + row * job->stride + column;
        UNROLL
        for (int64_t i = 0; i < vectors; i++)
            parts[i] = combine(op, parts[i], vec_load_up_to(x + i * VEC_LANES, lanes));
    }
    UNROLL
    for (int64_t i = 0; i < vectors; i++) {
        if (first > 0)
            parts[i] = combine(op, vec_load_up_to(out + i * VEC_LANES, lanes), parts[i]);
        if (op == OP_SUM && end == job->length)
            parts[i] *= (float)job->scale;
        vec_store_up_to(out + i * VEC_LANES, parts[i], lanes);
    }
}

ALWAYS_INLINE void fold_as(fold_job job, opcode op) {
    if (job.stride == 1) {
        for (int64_t row = 0; row < job.count; row++) {
            float result = fold_row(op, (const float *)job.in + row * job.length, job.length);
            ((float *)job.out)[row] = op == OP_SUM ? result * (float)job.scale : result;
        }
        return;
    }
    const int64_t chunk = (int64_t)ACCUMULATORS * VEC_LANES;
    for (int64_t first = 0; first < job.length; first += RUN_LENGTH) {
        int64_t end = smaller_of(first + RUN_LENGTH, job.length);
        int64_t column = 0;
        for (; column + chunk <= job.width; column += chunk)
            fold_block(&job, op, first, end, column, ACCUMULATORS, VEC_LANES);
        for (; column < job.width; column += VEC_LANES)
            fold_block(&job, op, first, end, column, 1, job.width - column);
    }
}

static void fold(const fold_job *job) {
    switch (job->op) {
    case OP_SUM: fold_as(*job, OP_SUM); break;
    case OP_PROD: fold_as(*job, OP_PROD); break;
    case OP_AMAX: fold_as(*job, OP_AMAX); break;
    default: fold_as(*job, OP_AMIN); break;
    }
}

static int64_t find_extreme(opcode op, const float *x, int64_t length) {
    float extreme = op == OP_ARGMAX ? fold_row(OP_AMAX, x, length) : fold_row(OP_AMIN, x, length);
    int64_t at = 0;
    while (at + VEC_LANES < length) {
        vec v = vec_load(x + at);
        if (mask_any(isnan(extreme) ? vec_is_nan(v) : vec_equal(v, vec_broadcast(extreme))))
            break;
        at += VEC_LANES;
    }
    while (at < length - 1 && x[at] != extreme && !isnan(x[at]))
        at++;
    return at;
}

void KERNEL(install_fold)(kernel_table *table) {
    table->fold = fold;
    table->find_extreme = find_extreme;
}
