/* Softmax and the norms, on floats. */
#include "cpu/kernels/install.h"
#include "cpu/kernels/moments.h"
#include "cpu/kernels/tiles.h"

ALWAYS_INLINE void normalize_vector(const norm_job *job, opcode op, float *y, const float *x,
                                    standardizer s, int64_t at, int64_t lanes) {
    vec v = vec_load_up_to(x + at, lanes);
    vec weight = vec_load_up_to((const float *)job->weight + at, lanes);
    if (op == OP_LAYER_NORM)
        v = vec_fma(standardized(v, s), weight,
                    vec_load_up_to((const float *)job->bias + at, lanes));
    else
        v = v * s.scale * weight;
    vec_store_up_to(y + at, v, lanes);
}

ALWAYS_INLINE void norm_batch(norm_job job, opcode op) {
    const float *in = job.in;
    int64_t length = job.length;
    standardizer each[BATCH_ROWS];
    /* The next batch, much of which lies in other cores' caches. */
    const int64_t ahead = job.rows * length;
    for (int64_t row = 0; row < job.rows; row++)
        each[row] = row_standardizer(op, in + row * length, length, job.epsilon);
    for (int64_t row = 0; row < job.rows; row++) {
        const float *x = in + row * length;
        float *y = (float *)job.out + row * length;
        standardizer s = each[row];
        int64_t at = 0;
        UNROLL_TWICE
        for (; at + VEC_LANES <= length; at += VEC_LANES) {
            __builtin_prefetch(x + at + ahead);
            fetch_to_write(y + at + ahead);
            normalize_vector(&job, op, y, x, s, at, VEC_LANES);
        }
        if (at < length)
            normalize_vector(&job, op, y, x, s, at, length - at);
    }
}

/* May pass over a NaN, which then spoils the sum of exponentials instead. */
ALWAYS_INLINE float largest_of_row(const float *x, int64_t length) {
    vec lowest = vec_broadcast(-INFINITY);
    vec parts[ACCUMULATORS] = {lowest, lowest, lowest, lowest};
    int64_t at = 0;
    while (at + CHUNK <= length) {
        UNROLL
        for (int i = 0; i < ACCUMULATORS; i++, at += VEC_LANES)
            parts[i] = vec_max_fast(parts[i], vec_load(x + at));
    }
    for (; at + VEC_LANES <= length; at += VEC_LANES)
        parts[0] = vec_max_fast(parts[0], vec_load(x + at));
    if (at < length)
        parts[1] = vec_max_fast(parts[1], vec_load_padded(x + at, length - at, lowest));
    return vec_largest(
        vec_max_fast(vec_max_fast(parts[0], parts[1]), vec_max_fast(parts[2], parts[3])));
}

/* The sum of exp(x - largest). With `keep`, the terms go to `y`. */
ALWAYS_INLINE float sum_exponentials(float *y, const float *x, int64_t length, float largest,
                                     bool keep) {
    double total = 0;
    for (int64_t at = 0; at < length;) {
        int64_t end = smaller_of(at + RUN_ELEMENTS / ACCUMULATORS, length);
        vec sum = vec_zero();
        for (; at + VEC_LANES <= end; at += VEC_LANES) {
            vec term = vec_exp_nonpositive(vec_load(x + at) - largest);
            sum += term;
            if (keep)
                vec_store(y + at, term);
        }
        if (at < end) {
            vec term = vec_exp_nonpositive(
                vec_load_padded(x + at, end - at, vec_broadcast(-INFINITY)) - largest);
            sum += term;
            if (keep)
                vec_store_partial(y + at, term, end - at);
            at = end;
        }
        total += vec_sum(sum);
    }
    return (float)total;
}

/* y = (x - s.center) * s.scale + s.shift */
ALWAYS_INLINE void affine_row(float *y, const float *x, int64_t length, standardizer s) {
    int64_t at = 0;
    UNROLL_TWICE
    for (; at + VEC_LANES <= length; at += VEC_LANES)
        vec_store(y + at, standardized(vec_load(x + at), s));
    if (at < length)
        vec_store_partial(y + at, standardized(vec_load_partial(x + at, length - at), s),
                          length - at);
}

ALWAYS_INLINE void softmax_batch(norm_job job, opcode op) {
    const float *in = job.in;
    float *out = job.out;
    int64_t length = job.length;
    float largest[BATCH_ROWS];
    float sums[BATCH_ROWS];
    for (int64_t row = 0; row < job.rows; row++)
        largest[row] = largest_of_row(in + row * length, length);
    for (int64_t row = 0; row < job.rows; row++)
        sums[row] = sum_exponentials(out + row * length, in + row * length, length, largest[row],
                                     op == OP_SOFTMAX);
    for (int64_t row = 0; row < job.rows; row++) {
        float *y = out + row * length;
        if (op == OP_SOFTMAX)
            affine_row(y, y, length, (standardizer){0, 1 / sums[row], 0});
        else
            affine_row(y, in + row * length, length,
                       (standardizer){largest[row], 1, -logf(sums[row])});
    }
}

static void normalize(const norm_job *job) {
    int64_t batch_rows = larger_of(1, smaller_of(BATCH_ROWS, BATCH_ELEMENTS / job->length));
    norm_job batch = *job;
    for (int64_t row = 0; row < job->rows; row += batch_rows) {
        batch.in = (const float *)job->in + row * job->length;
        batch.out = (float *)job->out + row * job->length;
        batch.rows = smaller_of(batch_rows, job->rows - row);
        switch (job->op) {
        case OP_SOFTMAX: softmax_batch(batch, OP_SOFTMAX); break;
        case OP_LOG_SOFTMAX: softmax_batch(batch, OP_LOG_SOFTMAX); break;
        case OP_LAYER_NORM: norm_batch(batch, OP_LAYER_NORM); break;
        default: norm_batch(batch, OP_RMS_NORM); break;
        }
    }
}

static void normalize_group(const norm_job *job) {
    const float *in = job->in;
    int64_t count = job->rows * job->length;
    standardizer s = standardize(in, count, measure(in, count, 0.0F), job->epsilon);
    for (int64_t row = 0; row < job->rows; row++) {
        float weight = ((const float *)job->weight)[row];
        float bias = ((const float *)job->bias)[row];
        standardizer by = {s.center, s.scale * weight, s.shift * weight + bias};
        affine_row((float *)job->out + row * job->length, in + row * job->length, job->length, by);
    }
}

/* `vectors` vectors of columns from `at`, of `lanes` lanes each. */
ALWAYS_INLINE void measure_block(const float *x, int64_t rows, int64_t columns,
                                 column_moments result, int64_t at, int vectors, int64_t lanes) {
    vec centers[ACCUMULATORS] = {0};
    vec sums[ACCUMULATORS] = {0};
    vec squares[ACCUMULATORS] = {0};
    for (int64_t row = 0; row < rows; row++) {
        UNROLL
        for (int64_t i = 0; i < vectors; i++)
            centers[i] += vec_load_up_to(x + row * columns + at + i * VEC_LANES, lanes);
    }
    UNROLL
    for (int i = 0; i < vectors; i++)
        centers[i] /= (float)rows;
    for (int64_t row = 0; row < rows; row++) {
        UNROLL
        for (int64_t i = 0; i < vectors; i++) {
            vec difference =
                vec_load_up_to(x + row * columns + at + i * VEC_LANES, lanes) - centers[i];
            sums[i] += difference;
            squares[i] = vec_fma(difference, difference, squares[i]);
        }
    }
    UNROLL
    for (int64_t i = 0; i < vectors; i++) {
        vec_store_up_to(result.center + at + i * VEC_LANES, centers[i], lanes);
        vec_store_up_to(result.sum + at + i * VEC_LANES, sums[i], lanes);
        vec_store_up_to(result.squares + at + i * VEC_LANES, squares[i], lanes);
    }
}

static void measure_columns(const float *x, int64_t rows, int64_t columns, column_moments result) {
    int64_t at = 0;
    for (; at + CHUNK <= columns; at += CHUNK)
        measure_block(x, rows, columns, result, at, ACCUMULATORS, VEC_LANES);
    for (; at < columns; at += VEC_LANES)
        measure_block(x, rows, columns, result, at, 1, columns - at);
}

ALWAYS_INLINE void scale_vector(float *y, const float *x, column_affine by, int64_t at,
                                int64_t lanes) {
    vec difference = vec_load_up_to(x + at, lanes) - vec_load_up_to(by.center + at, lanes);
    vec scaled = vec_fma(difference, vec_load_up_to(by.scale + at, lanes),
                         vec_load_up_to(by.shift + at, lanes));
    vec_store_up_to(y + at, scaled, lanes);
}

static void scale_columns(float *y, const float *x, int64_t rows, int64_t columns,
                          column_affine by) {
    for (int64_t row = 0; row < rows; row++, x += columns, y += columns) {
        int64_t at = 0;
        for (; at + VEC_LANES <= columns; at += VEC_LANES)
            scale_vector(y, x, by, at, VEC_LANES);
        if (at < columns)
            scale_vector(y, x, by, at, columns - at);
    }
}

void KERNEL(install_normalize)(kernel_table *table) {
    table->normalize = normalize;
    table->normalize_group = normalize_group;
    table->measure_columns = measure_columns;
    table->scale_columns = scale_columns;
}
