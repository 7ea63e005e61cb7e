/* Scalar kernels for f64 and i64. */
#include "cpu/scalar_kernels.h"

#include "cpu/scalar.h"

static int64_t position(const tile *t, int64_t row, int64_t column) {
    return row * t->stride + column * t->step;
}

ALWAYS_INLINE bool map_as(tile_job job, opcode op, dtype t) {
    bool divides = t == RUSH_I64 && op_has(op, OP_MAY_FAIL);
    dtype result = op_has(op, OP_COMPARES) ? RUSH_F32 : t;
    for (int64_t row = 0; row < job.rows; row++) {
        for (int64_t column = 0; column < job.columns; column++) {
            int64_t at = position(&job.out, row, column);
            int64_t left = position(&job.in[0], row, column);
            int64_t right = position(&job.in[1], row, column);
            if (t == RUSH_F64) {
                double a = load_real(job.in[0].data, t, left);
                double b = load_real(job.in[1].data, t, right);
                store_real(job.out.data, result, at, real_apply(op, a, b));
                continue;
            }
            int64_t a = load_integer(job.in[0].data, t, left);
            int64_t b = load_integer(job.in[1].data, t, right);
            if (divides && b == 0)
                return false;
            store_integer(job.out.data, result, at, integer_apply(op, a, b));
        }
    }
    return true;
}

/* The commonest operators get loops of their own. */
ALWAYS_INLINE bool map_dtype(const tile_job *job, dtype t) {
    switch (job->op) {
    case OP_ADD: return map_as(*job, OP_ADD, t);
    case OP_SUB: return map_as(*job, OP_SUB, t);
    case OP_MUL: return map_as(*job, OP_MUL, t);
    case OP_LE: return map_as(*job, OP_LE, t);
    default: return map_as(*job, job->op, t);
    }
}

static void select_words(const tile_job *job) {
    const float *conditions = job->in[0].data;
    for (int64_t row = 0; row < job->rows; row++) {
        for (int64_t column = 0; column < job->columns; column++) {
            const tile *chosen =
                &job->in[conditions[position(&job->in[0], row, column)] != 0 ? 1 : 2];
            memcpy((uint64_t *)job->out.data + position(&job->out, row, column),
                   (const uint64_t *)chosen->data + position(chosen, row, column),
                   sizeof(uint64_t));
        }
    }
}

bool scalar_map(const tile_job *job) {
    if (job->op == OP_WHERE) {
        select_words(job);
        return true;
    }
    return job->in[0].dtype == RUSH_F64 ? map_dtype(job, RUSH_F64) : map_dtype(job, RUSH_I64);
}

ALWAYS_INLINE void fold_as(fold_job job, opcode op, dtype t) {
    for (int64_t block = 0; block < job.count; block++) {
        uint64_t *out = (uint64_t *)job.out + block * job.stride;
        const uint64_t *in = (const uint64_t *)job.in + block * job.length * job.stride;
        memcpy(out, in, (size_t)job.width * sizeof *out);
        for (int64_t row = 1; row < job.length; row++)
            for (int64_t column = 0; column < job.width; column++)
                combine_element(op, t, out, column, in, row * job.stride + column);
        if (t == RUSH_F64 && op == OP_ADD)
            for (int64_t column = 0; column < job.width; column++)
                store_real(out, t, column, load_real(out, t, column) * job.scale);
    }
}

ALWAYS_INLINE void fold_dtype(const fold_job *job, dtype t) {
    switch (job->op) {
    case OP_SUM: fold_as(*job, OP_ADD, t); break;
    case OP_PROD: fold_as(*job, OP_MUL, t); break;
    case OP_AMAX: fold_as(*job, OP_MAX, t); break;
    default: fold_as(*job, OP_MIN, t); break;
    }
}

void scalar_fold(const fold_job *job, dtype t) {
    if (t == RUSH_F64)
        fold_dtype(job, RUSH_F64);
    else
        fold_dtype(job, RUSH_I64);
}

void scalar_blend(const blend_job *job, dtype t) {
    for (int64_t output = 0; output < job->outputs; output++) {
        const blend_tap *first = job->taps + job->starts[output];
        const blend_tap *end = job->taps + job->starts[output + 1];
        for (int64_t column = 0; column < job->width; column++) {
            int64_t at = output * job->width + column;
            if (job->maximum) {
                store_real(job->out, t, at, -INFINITY);
                for (const blend_tap *next = first; next < end; next++)
                    combine_element(OP_MAX, t, job->out, at, job->in,
                                    next->index * job->width + column);
                continue;
            }
            double sum = -0.0;
            for (const blend_tap *next = first; next < end; next++)
                sum += next->weight * load_real(job->in, t, next->index * job->width + column);
            store_real(job->out, t, at, sum);
        }
    }
}

/* -1 for an empty window. */
static int64_t find_maximum(const window_job *job, dtype t, int64_t channel) {
    int64_t best = -1;
    uint64_t best_key = 0;
    for (int64_t i = 0; i < job->row_count; i++) {
        for (int64_t j = 0; j < job->column_count; j++) {
            int64_t at = job->rows[i].index * job->width + job->columns[j].index;
            uint64_t key = order_key(job->image, t, at * job->channels + channel);
            if (best < 0 || key > best_key || (t != RUSH_I64 && key == NAN_KEY)) {
                best = at;
                best_key = key;
            }
        }
    }
    return best;
}

void scalar_find_in_window(const window_job *job, dtype t) {
    for (int64_t channel = 0; channel < job->channels; channel++)
        job->out[channel] = larger_of(find_maximum(job, t, channel), 0);
}

void scalar_add_at_maximum(const unpool_job *job, dtype t) {
    const window_job *window = &job->window;
    for (int64_t channel = 0; channel < window->channels; channel++) {
        const int64_t best = find_maximum(window, t, channel);
        if (best < job->first_row * window->width || best >= job->end_row * window->width)
            continue;
        const int64_t at = best * window->channels + channel;
        store_real(job->dx, t, at, load_real(job->dx, t, at) + load_real(job->dy, t, channel));
    }
}

void scalar_add_moments(const moments_job *job) {
    const int64_t channels = job->channels;
    for (int64_t c = 0; c < channels; c++) {
        double *fields = (double *)job->fields + c;
        for (int64_t i = 0; i < job->length; i++) {
            const int64_t at = job->planar ? c * job->stride + i : i * channels + c;
            const double x = ((const double *)job->x)[at] - fields[MOMENT_X_PIVOT * channels];
            const double y = ((const double *)job->y)[at] - fields[MOMENT_Y_PIVOT * channels];
            fields[MOMENT_X * channels] += x;
            fields[MOMENT_Y * channels] += y;
            fields[MOMENT_PRODUCT * channels] += x * y;
        }
    }
}

static void softmax_row(opcode op, double *y, const double *x, int64_t length) {
    double largest = -INFINITY;
    for (int64_t i = 0; i < length; i++)
        largest = real_apply(OP_MAX, largest, x[i]);
    double sum = 0;
    for (int64_t i = 0; i < length; i++) {
        y[i] = exp(x[i] - largest);
        sum += y[i];
    }
    double log_sum = log(sum);
    for (int64_t i = 0; i < length; i++)
        y[i] = op == OP_SOFTMAX ? y[i] / sum : x[i] - largest - log_sum;
}

/* The second pass takes out what the first lost to rounding. */
static double mean_of(const double *x, int64_t length) {
    double mean = 0;
    for (int pass = 0; pass < 2; pass++) {
        double sum = 0;
        for (int64_t i = 0; i < length; i++)
            sum += x[i] - mean;
        mean += sum / (double)length;
    }
    return mean;
}

static double inverse_deviation(const double *x, int64_t length, double mean, double epsilon) {
    double squares = 0;
    for (int64_t i = 0; i < length; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return 1 / sqrt(squares / (double)length + epsilon);
}

void scalar_normalize(const norm_job *job) {
    const double *weight = job->weight;
    const double *bias = job->bias;
    for (int64_t row = 0; row < job->rows; row++) {
        const double *x = (const double *)job->in + row * job->length;
        double *y = (double *)job->out + row * job->length;
        if (job->op == OP_SOFTMAX || job->op == OP_LOG_SOFTMAX) {
            softmax_row(job->op, y, x, job->length);
            continue;
        }
        bool centered = job->op == OP_LAYER_NORM;
        double mean = centered ? mean_of(x, job->length) : 0;
        double scale = inverse_deviation(x, job->length, mean, job->epsilon);
        for (int64_t i = 0; i < job->length; i++)
            y[i] = (x[i] - mean) * scale * weight[i] + (centered ? bias[i] : -0.0);
    }
}

void scalar_normalize_group(const norm_job *job) {
    const double *x = job->in;
    const double *weight = job->weight;
    const double *bias = job->bias;
    double *y = job->out;
    double mean = mean_of(x, job->rows * job->length);
    double scale = inverse_deviation(x, job->rows * job->length, mean, job->epsilon);
    for (int64_t row = 0; row < job->rows; row++)
        for (int64_t i = row * job->length; i < (row + 1) * job->length; i++)
            y[i] = (x[i] - mean) * scale * weight[row] + bias[row];
}
