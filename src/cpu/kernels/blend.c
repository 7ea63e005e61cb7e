/* One axis of pooling or resizing: weighted sums or maxima of runs of floats. */
#include "cpu/kernels/install.h"

#include <math.h>

enum { ACCUMULATORS = 4 };

/* `vectors` vectors of one output, of `lanes` lanes each. Sums start at -0 so that one tap of
 * weight 1 copies exactly. */
ALWAYS_INLINE void blend_block(bool maximum, float *out, const float *in, int64_t width,
                               const blend_tap *first, const blend_tap *end, int vectors,
                               int64_t lanes) {
    vec parts[ACCUMULATORS];
    UNROLL
    for (int i = 0; i < vectors; i++)
        parts[i] = vec_broadcast(maximum ? -INFINITY : -0.0F);
    for (const blend_tap *next = first; next < end; next++) {
        vec weight = vec_broadcast((float)next->weight);
        UNROLL
        for (int64_t i = 0; i < vectors; i++) {
            vec x = vec_load_up_to(in + next->index * width + i * VEC_LANES, lanes);
            parts[i] = maximum ? vec_max(parts[i], x) : vec_fma(weight, x, parts[i]);
        }
    }
    UNROLL
    for (int64_t i = 0; i < vectors; i++)
        vec_store_up_to(out + i * VEC_LANES, parts[i], lanes);
}

ALWAYS_INLINE float blend_one(bool maximum, const float *in, const blend_tap *first,
                              const blend_tap *end) {
    float result = maximum ? -INFINITY : -0.0F;
    bool any_nan = false;
    for (const blend_tap *next = first; next < end; next++) {
        float x = in[next->index];
        any_nan |= isnan(x);
        if (maximum)
            result = x > result ? x : result;
        else
            result += (float)next->weight * x;
    }
    return maximum && any_nan ? NAN : result;
}

ALWAYS_INLINE void blend_as(blend_job job, bool maximum) {
    const int64_t chunk = (int64_t)ACCUMULATORS * VEC_LANES;
    const float *in = job.in;
    float *out = job.out;
    if (job.width == 1) {
        for (int64_t i = 0; i < job.outputs; i++)
            out[i] = blend_one(maximum, in, job.taps + job.starts[i], job.taps + job.starts[i + 1]);
        return;
    }
    for (int64_t i = 0; i < job.outputs; i++, out += job.width) {
        const blend_tap *first = job.taps + job.starts[i];
        const blend_tap *end = job.taps + job.starts[i + 1];
        int64_t at = 0;
        for (; at + chunk <= job.width; at += chunk)
            blend_block(maximum, out + at, in + at, job.width, first, end, ACCUMULATORS, VEC_LANES);
        for (; at < job.width; at += VEC_LANES)
            blend_block(maximum, out + at, in + at, job.width, first, end, 1, job.width - at);
    }
}

static void blend(const blend_job *job) {
    if (job->maximum)
        blend_as(*job, true);
    else
        blend_as(*job, false);
}

/* A position travels in the bits of a float lane, where it is only ever selected. */
ALWAYS_INLINE vec position_lanes(int64_t position) {
    return (vec)((vec_int){0} + (int32_t)position);
}

static void find_in_window(const window_job *job) {
    bool empty = job->row_count == 0 || job->column_count == 0;
    for (int64_t channel = 0; channel < job->channels; channel += VEC_LANES) {
        int64_t left = job->channels - channel;
        vec best = vec_broadcast(-INFINITY);
        vec best_at =
            position_lanes(empty ? 0 : job->rows->index * job->width + job->columns->index);
        for (int64_t i = 0; i < job->row_count; i++) {
            for (int64_t j = 0; j < job->column_count; j++) {
                int64_t position = job->rows[i].index * job->width + job->columns[j].index;
                vec x = vec_load_up_to(
                    (const float *)job->image + position * job->channels + channel, left);
                best_at = vec_select(vec_less(best, x), position_lanes(position), best_at);
                best_at = vec_select(vec_is_nan(x), position_lanes(position), best_at);
                best = vec_max(best, x);
            }
        }
        for (int lane = 0; lane < VEC_LANES && lane < left; lane++)
            job->out[channel + lane] = ((vec_int)best_at)[lane];
    }
}

void KERNEL(install_blend)(kernel_table *table) {
    table->find_in_window = find_in_window;
    table->blend = blend;
}
