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

/* The positions of the maxima of `vectors` vectors of channels, of `lanes` lanes each. */
ALWAYS_INLINE void find_maxima(const window_job *job, int64_t channel, int vectors, int64_t lanes,
                               vec *best_at) {
    const bool empty = job->row_count == 0 || job->column_count == 0;
    vec best[ACCUMULATORS];
    UNROLL
    for (int v = 0; v < vectors; v++) {
        best[v] = vec_broadcast(-INFINITY);
        best_at[v] =
            position_lanes(empty ? 0 : job->rows->index * job->width + job->columns->index);
    }
    for (int64_t i = 0; i < job->row_count; i++) {
        for (int64_t j = 0; j < job->column_count; j++) {
            const int64_t position = job->rows[i].index * job->width + job->columns[j].index;
            const float *pixel = (const float *)job->image + position * job->channels + channel;
            UNROLL
            for (int64_t v = 0; v < vectors; v++) {
                vec x = vec_load_up_to(pixel + v * VEC_LANES, lanes);
                vec_mask wins = mask_or(vec_less(best[v], x), vec_is_nan(x));
                best_at[v] = vec_select(wins, position_lanes(position), best_at[v]);
                best[v] = vec_select(wins, x, best[v]);
            }
        }
    }
}

static void find_in_window(const window_job *job) {
    for (int64_t channel = 0; channel < job->channels; channel += VEC_LANES) {
        int64_t left = job->channels - channel;
        vec best_at;
        find_maxima(job, channel, 1, left, &best_at);
        for (int lane = 0; lane < VEC_LANES && lane < left; lane++)
            job->out[channel + lane] = ((vec_int)best_at)[lane];
    }
}

ALWAYS_INLINE void add_block_at_maximum(const unpool_job *job, int64_t channel, int vectors,
                                        int64_t lanes) {
    const window_job *window = &job->window;
    vec best_at[ACCUMULATORS];
    vec dy[ACCUMULATORS];
    find_maxima(window, channel, vectors, lanes, best_at);
    UNROLL
    for (int64_t v = 0; v < vectors; v++)
        dy[v] = vec_load_up_to((const float *)job->dy + channel + v * VEC_LANES, lanes);
    for (int64_t i = 0; i < window->row_count; i++) {
        const int64_t row = window->rows[i].index;
        if (row < job->first_row || row >= job->end_row)
            continue;
        for (int64_t j = 0; j < window->column_count; j++) {
            const int64_t position = row * window->width + window->columns[j].index;
            float *dx = (float *)job->dx + position * window->channels + channel;
            UNROLL
            for (int v = 0; v < vectors; v++, dx += VEC_LANES) {
                vec_int here = (vec_int)best_at[v] == (vec_int)position_lanes(position);
                vec_store_up_to(dx, vec_load_up_to(dx, lanes) + (vec)((vec_int)dy[v] & here),
                                lanes);
            }
        }
    }
}

static void add_at_maximum(const unpool_job *job) {
    const int64_t chunk = (int64_t)ACCUMULATORS * VEC_LANES;
    int64_t channel = 0;
    for (; channel + chunk <= job->window.channels; channel += chunk)
        add_block_at_maximum(job, channel, ACCUMULATORS, VEC_LANES);
    for (; channel < job->window.channels; channel += VEC_LANES)
        add_block_at_maximum(job, channel, 1, job->window.channels - channel);
}

void KERNEL(install_blend)(kernel_table *table) {
    table->find_in_window = find_in_window;
    table->add_at_maximum = add_at_maximum;
    table->blend = blend;
}
