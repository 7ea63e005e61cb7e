/* The sums behind each channel's means and covariance, in one pass over memory. */
#include "cpu/element.h"
#include "cpu/kernels/install.h"

/* So few pixels are read side by side that memory still sees one stream. */
enum { STRIP_PIXELS = 8 };

enum { ACCUMULATORS = 2 };

typedef struct moment_sums {
    vec x, y, product;
} moment_sums;

ALWAYS_INLINE void add_terms(moment_sums *sums, vec x, vec y) {
    sums->x += x;
    sums->y += y;
    sums->product = vec_fma(x, y, sums->product);
}

ALWAYS_INLINE void add_to_field(float *field, vec sum, int64_t lanes) {
    vec_store_up_to(field, vec_load_up_to(field, lanes) + sum, lanes);
}

ALWAYS_INLINE void add_strip(const moments_job *job, bool alone, int64_t first, int64_t pixels,
                             int64_t channel, int64_t lanes) {
    const int64_t channels = job->channels;
    float *fields = (float *)job->fields + channel;
    const vec x_pivot = vec_load_up_to(fields + MOMENT_X_PIVOT * channels, lanes);
    const vec y_pivot = vec_load_up_to(fields + MOMENT_Y_PIVOT * channels, lanes);
    moment_sums sums = {0};
    int64_t at = first * channels + channel;
    for (int64_t i = 0; i < pixels; i++, at += channels) {
        vec x = vec_load_up_to((const float *)job->x + at, lanes) - x_pivot;
        vec y = x;
        if (!alone)
            y = vec_load_up_to((const float *)job->y + at, lanes) - y_pivot;
        add_terms(&sums, x, y);
    }
    add_to_field(fields + MOMENT_X * channels, sums.x, lanes);
    add_to_field(fields + MOMENT_Y * channels, sums.y, lanes);
    add_to_field(fields + MOMENT_PRODUCT * channels, sums.product, lanes);
}

ALWAYS_INLINE void add_pixels(moments_job job, bool alone) {
    for (int64_t first = 0; first < job.length; first += STRIP_PIXELS) {
        const int64_t pixels = smaller_of(STRIP_PIXELS, job.length - first);
        int64_t channel = 0;
        for (; pixels == STRIP_PIXELS && channel + VEC_LANES <= job.channels; channel += VEC_LANES)
            add_strip(&job, alone, first, STRIP_PIXELS, channel, VEC_LANES);
        for (; channel < job.channels; channel += VEC_LANES)
            add_strip(&job, alone, first, pixels, channel, job.channels - channel);
    }
}

static void add_run(const moments_job *job, int64_t channel) {
    const float *x = (const float *)job->x + channel * job->stride;
    const float *y = (const float *)job->y + channel * job->stride;
    float *fields = (float *)job->fields + channel;
    const vec x_pivot = vec_broadcast(fields[MOMENT_X_PIVOT * job->channels]);
    const vec y_pivot = vec_broadcast(fields[MOMENT_Y_PIVOT * job->channels]);
    moment_sums sums[ACCUMULATORS] = {0};
    int64_t at = 0;
    while (at + (int64_t)ACCUMULATORS * VEC_LANES <= job->length) {
        UNROLL
        for (int i = 0; i < ACCUMULATORS; i++, at += VEC_LANES)
            add_terms(&sums[i], vec_load(x + at) - x_pivot, vec_load(y + at) - y_pivot);
    }
    for (; at < job->length; at += VEC_LANES) {
        const int64_t lanes = smaller_of(VEC_LANES, job->length - at);
        add_terms(&sums[0], vec_load_padded(x + at, lanes, x_pivot) - x_pivot,
                  vec_load_padded(y + at, lanes, y_pivot) - y_pivot);
    }
    fields[MOMENT_X * job->channels] += vec_sum(sums[0].x + sums[1].x);
    fields[MOMENT_Y * job->channels] += vec_sum(sums[0].y + sums[1].y);
    fields[MOMENT_PRODUCT * job->channels] += vec_sum(sums[0].product + sums[1].product);
}

static void add_moments(const moments_job *job) {
    if (job->planar) {
        for (int64_t channel = 0; channel < job->channels; channel++)
            add_run(job, channel);
    } else if (job->x == job->y) {
        add_pixels(*job, true);
    } else {
        add_pixels(*job, false);
    }
}

void KERNEL(install_moments)(kernel_table *table) {
    table->add_moments = add_moments;
}
