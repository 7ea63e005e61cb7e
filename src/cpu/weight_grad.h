/* What the algorithms for the gradient of a convolution's weights share. */
#ifndef RUSH_CPU_WEIGHT_GRAD_H
#define RUSH_CPU_WEIGHT_GRAD_H

#include "cpu/conv.h"

/* dw[output, input, tap] is the sum over pixels of dy[pixel, output] * x[pixel at tap, input].
 * Blocks are summed as [input, tap, output], so that vectors run along dy's channels, and are
 * transposed in cache as they are stored. */
typedef struct weight_grad {
    conv_shape shape;
    int64_t pixels, taps;
    view x, dy; /* f32, with adjacent channels; dy is dense */
    place dw;   /* row-major */

    /* An image of few channels is instead read where a forward product would read it. */
    bool in_place;
    product windows;
} weight_grad;

/* Some channels of one group. */
typedef struct filter_block {
    int64_t group, input, inputs, output, outputs;
} filter_block;

/* Sets `sums`, whose rows are `stride` apart, to a block's sums over some pixels. `local` is
 * aligned, and has correlation_floats of room. */
void correlate_block(const weight_grad *s, const worker *w, const filter_block *b,
                     item_range pixels, float *sums, int64_t stride, float *local);
int64_t correlation_floats(const dense_kernels *k, int64_t outputs);

/* Writes those sums to their places in `dw`. */
void store_block(const weight_grad *s, const worker *w, const filter_block *b, const float *sums,
                 int64_t stride, float *dw);

bool winograd_weight_grad_pays(const dense_kernels *k, const conv_shape *s);
void plan_winograd_weight_grad(planning *p, const weight_grad *of);

#endif
