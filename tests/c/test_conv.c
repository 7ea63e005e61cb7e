/* Convolution, its transpose and its weights' gradient against a float64 loop, by each algorithm.
 */
#include "dense_support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Pairs are (height, width). A count, stride or dilation that is left out is 1. */
typedef struct conv_case {
    bool transposed;
    int64_t images, groups;
    int64_t inputs, outputs; /* in each group */
    int64_t size[2], window[2], stride[2], dilation[2], before[2], after[2];
    int threads; /* 0 for a few */
    const char *chain;
    const dtype *dtype; /* NULL for f32 */
    bool of_weights;    /* checks the weights' gradient in place of the result */
    bool poisoned;      /* the image holds a NaN and infinities */
} conv_case;

static int64_t or_one(int64_t x) {
    return x ? x : 1;
}

static int64_t result_size(const conv_case *c, int axis) {
    int64_t reach = (c->window[axis] - 1) * c->dilation[axis] + 1;
    int64_t padding = c->before[axis] + c->after[axis];
    if (c->transposed)
        return (c->size[axis] - 1) * c->stride[axis] + reach - padding;
    int64_t slack = c->size[axis] + padding - reach;
    return slack < 0 ? 0 : slack / c->stride[axis] + 1;
}

/* Adds one plane's contribution, under one window of weights, to another. Either way, position i
 * of the coarse plane meets i * stride - before + tap * dilation of the fine one. */
static void add_plane(const conv_case *c, const int64_t *size, const double *x, const double *w,
                      double *y) {
    const int64_t *coarse = c->transposed ? c->size : size;
    const int64_t *fine = c->transposed ? size : c->size;
    for (int64_t tap = 0; tap < c->window[0] * c->window[1]; tap++) {
        const int64_t down = tap / c->window[1] * c->dilation[0] - c->before[0];
        const int64_t across = tap % c->window[1] * c->dilation[1] - c->before[1];
        for (int64_t i = 0; i < coarse[0]; i++) {
            const int64_t u = i * c->stride[0] + down;
            for (int64_t j = 0; j < coarse[1] && u >= 0 && u < fine[0]; j++) {
                const int64_t v = j * c->stride[1] + across;
                if (v < 0 || v >= fine[1])
                    continue;
                if (c->transposed)
                    y[u * fine[1] + v] += w[tap] * x[i * coarse[1] + j];
                else
                    y[i * coarse[1] + j] += w[tap] * x[u * fine[1] + v];
            }
        }
    }
}

static double *convolve(const conv_case *c, const int64_t *shape, const sample *image,
                        const sample *weights) {
    double *x = sample_doubles(image);
    double *w = sample_doubles(weights);
    double *y = calloc((size_t)(shape[0] * shape[1] * shape[2] * shape[3]) + 1, sizeof *y);
    assert_non_null(y);
    for (int64_t plane = 0; plane < shape[0] * shape[1]; plane++) {
        const int64_t output = plane % shape[1];
        const int64_t group = output / c->outputs;
        for (int64_t i = 0; i < c->inputs; i++) {
            int64_t source = (plane / shape[1] * c->groups + group) * c->inputs + i;
            int64_t filter = c->transposed
                                 ? (group * c->inputs + i) * c->outputs + output % c->outputs
                                 : output * c->inputs + i;
            add_plane(c, shape + 2, x + source * c->size[0] * c->size[1],
                      w + filter * c->window[0] * c->window[1], y + plane * shape[2] * shape[3]);
        }
    }
    free(x);
    free(w);
    return y;
}

/* The two usual layouts most of the time, and any other now and then. */
static sample awkward_sample(rng *r, dtype t, const int64_t *shape) {
    int64_t draw = rng_int(r, 0, 7);
    if (draw < 3)
        return sample_channels_last(r, t, shape, PLACE_UNALIGNED);
    placement place = draw < 6 ? PLACE_UNALIGNED : draw == 6 ? PLACE_STRIDED : PLACE_PERMUTED;
    return sample_random(r, t, 4, shape, place, -1, 1);
}

static double correlate(const conv_case *c, const int64_t *size, const double *x, const double *dy,
                        int64_t tap) {
    const int64_t down = tap / c->window[1] * c->dilation[0] - c->before[0];
    const int64_t across = tap % c->window[1] * c->dilation[1] - c->before[1];
    double sum = 0;
    for (int64_t i = 0; i < size[0]; i++) {
        const int64_t u = i * c->stride[0] + down;
        for (int64_t j = 0; j < size[1] && u >= 0 && u < c->size[0]; j++) {
            const int64_t v = j * c->stride[1] + across;
            if (v >= 0 && v < c->size[1])
                sum += dy[i * size[1] + j] * x[u * c->size[1] + v];
        }
    }
    return sum;
}

static void check_weight_grad(rng *r, const conv_case *c, const char *label, const dim *geometry,
                              const int64_t *shape, sample image) {
    const dtype t = image.tensor.layout.dtype;
    sample operands[] = {image, awkward_sample(r, t, shape)};
    double *x = sample_doubles(&operands[0]);
    double *dy = sample_doubles(&operands[1]);
    const int64_t taps = c->window[0] * c->window[1];
    const int64_t count = shape[1] * c->inputs * taps;
    double *expected = calloc((size_t)count + 1, sizeof *expected);
    assert_non_null(expected);
    for (int64_t i = 0; i < count; i++) {
        const int64_t output = i / taps / c->inputs;
        for (int64_t n = 0; n < shape[0]; n++) {
            int64_t source =
                (n * c->groups + output / c->outputs) * c->inputs + i / taps % c->inputs;
            expected[i] += correlate(c, shape + 2, x + source * c->size[0] * c->size[1],
                                     dy + (n * shape[1] + output) * shape[2] * shape[3], i % taps);
        }
    }
    dim attrs[CONV_ATTRS];
    memcpy(attrs, geometry, sizeof attrs);
    memcpy(attrs + CONV_WINDOW, c->window, sizeof c->window);
    const operation what = {
        .op = OP_CONV_WEIGHT_GRAD, .operand_count = 2, .attr_count = CONV_ATTRS, .attrs = attrs};
    FOR_EACH_BACKEND(be) {
        for (int threads = 1; threads <= 3; threads++) {
            sample actual;
            assert_ok(run_operation(be, threads, &what, operands, &actual));
            assert_close(&actual, expected, dtype_epsilon(t),
                         sum_tolerance(t, (taps == 9 ? 4 : 1) * shape[0] * shape[2] * shape[3]),
                         "weights of %s, %d threads, %s", label, threads, be->name);
            sample_free(&actual);
        }
    }
    free(expected);
    free(x);
    free(dy);
    samples_free(operands, COUNT_OF(operands));
}

static void check_case(rng *r, conv_case c) {
    c.images = or_one(c.images);
    c.groups = or_one(c.groups);
    dim attrs[9] = {c.groups};
    int64_t shape[4] = {c.images, c.groups * c.outputs};
    for (int axis = 0; axis < 2; axis++) {
        attrs[CONV_STRIDE + axis] = c.stride[axis] = or_one(c.stride[axis]);
        attrs[CONV_DILATION + axis] = c.dilation[axis] = or_one(c.dilation[axis]);
        attrs[CONV_BEFORE + axis] = c.before[axis];
        attrs[CONV_AFTER + axis] = c.after[axis];
        shape[2 + axis] = result_size(&c, axis);
        if (shape[2 + axis] <= 0)
            return;
    }
    const dtype t = c.dtype ? *c.dtype : RUSH_F32;
    const int64_t image_shape[4] = {c.images, c.groups * c.inputs, c.size[0], c.size[1]};
    const int64_t weights_shape[4] = {c.groups * (c.transposed ? c.inputs : c.outputs),
                                      c.transposed ? c.outputs : c.inputs, c.window[0],
                                      c.window[1]};
    sample x = awkward_sample(r, t, image_shape);
    sample w = awkward_sample(r, t, weights_shape);
    for (int i = 0; c.poisoned && i < 4; i++)
        sample_set(&x, rng_int(r, 0, sample_count(&x) - 1), i == 0 ? NAN : INFINITY);

    char label[160];
    snprintf(label, sizeof label,
             "%s %s, %ld groups of %ld to %ld, image %ld x %ld, window %ld x %ld, stride %ld",
             dtype_name(t), c.transposed ? "transposed" : "conv", (long)c.groups, (long)c.inputs,
             (long)c.outputs, (long)c.size[0], (long)c.size[1], (long)c.window[0],
             (long)c.window[1], (long)c.stride[1]);
    if (c.of_weights) {
        check_weight_grad(r, &c, label, attrs, shape, x);
        sample_free(&w);
        return;
    }
    double *sums = convolve(&c, shape, &x, &w);
    /* Winograd's transforms round more than a plain sum, which shows in this small window. */
    const int64_t taps = c.window[0] == 3 && c.window[1] == 3 ? 36 : c.window[0] * c.window[1];
    check_dense(r, &(dense_check){.label = label,
                                  .what = {.op = c.transposed ? OP_CONV_TRANSPOSE : OP_CONV,
                                           .attr_count = COUNT_OF(attrs),
                                           .attrs = attrs},
                                  .left = x,
                                  .right = w,
                                  .sums = sums,
                                  .rank = 4,
                                  .shape = shape,
                                  .channel_axis = 1,
                                  .chain = c.chain,
                                  .tolerance = sum_tolerance(t, c.inputs * taps),
                                  .threads = c.threads ? c.threads : (int)rng_int(r, 1, 3)});
    free(sums);
    sample_free(&x);
    sample_free(&w);
}

/* A square window, padded to keep the size at stride 1. */
static conv_case square(int64_t inputs, int64_t outputs, int64_t height, int64_t width,
                        int64_t window, int64_t stride) {
    return (conv_case){.inputs = inputs,
                       .outputs = outputs,
                       .size = {height, width},
                       .window = {window, window},
                       .stride = {stride, stride},
                       .before = {window / 2, window / 2},
                       .after = {window / 2, window / 2},
                       .chain = "bsbrz"};
}

static conv_case random_case(rng *r, bool transposed) {
    static const char *const chains[] = {NULL, "b", "sbz6", "brt", "bza"};
    conv_case c = {.transposed = transposed};
    c.images = rng_int(r, 1, 2);
    c.groups = rng_int(r, 1, 3);
    c.inputs = rng_int(r, 0, 3) ? rng_int(r, 1, 4) : rng_int(r, 15, 18);
    c.outputs = rng_int(r, 0, 2) ? rng_int(r, 1, 9) : rng_int(r, 15, 35);
    c.chain = chains[rng_int(r, 0, COUNT_OF(chains) - 1)];
    for (int axis = 0; axis < 2; axis++) {
        c.size[axis] = rng_int(r, 1, 9);
        c.window[axis] = rng_int(r, 1, 4);
        c.stride[axis] = rng_int(r, 1, 3);
        c.dilation[axis] = rng_int(r, 1, 2);
        c.before[axis] = rng_int(r, 0, 3);
        c.after[axis] = rng_int(r, -2, 3);
    }
    return c;
}

static void any_geometry(void **state) {
    (void)state;
    rng r = {1};
    for (int i = 0; i < 300; i++)
        check_case(&r, random_case(&r, false));
}

static void any_transposed_geometry(void **state) {
    (void)state;
    rng r = {2};
    for (int i = 0; i < 150; i++)
        check_case(&r, random_case(&r, true));
    conv_case wide = square(20, 70, 2, 70, 4, 2);
    wide.transposed = true;
    check_case(&r, wide);
    conv_case in_rounds = square(2, 9, 30, 31, 7, 3);
    in_rounds.transposed = true;
    in_rounds.images = 3;
    check_case(&r, in_rounds);
}

static void transposed_at_stride_one_flips_the_windows(void **state) {
    (void)state;
    rng r = {9};
    for (int i = 0; i < 60; i++) {
        conv_case c = random_case(&r, true);
        for (int axis = 0; axis < 2; axis++) {
            const int64_t growth = (c.window[axis] - 1) * c.dilation[axis];
            c.stride[axis] = 1;
            c.before[axis] = rng_int(&r, 0, growth);
            c.after[axis] = growth - c.before[axis] + rng_int(&r, -1, 1);
        }
        c.outputs += 8;
        check_case(&r, c);
    }
    conv_case cases[] = {square(70, 40, 12, 13, 3, 1), square(33, 35, 14, 15, 3, 1),
                         square(100, 70, 9, 9, 1, 1), square(90, 17, 5, 5, 5, 1)};
    cases[1].poisoned = true;
    for (int i = 0; i < 3 * COUNT_OF(cases); i++) {
        cases[i / 3].transposed = true;
        check_case(&r, cases[i / 3]);
    }
}

static void transposed_depthwise_in_every_phase(void **state) {
    (void)state;
    rng r = {10};
    for (int i = 0; i < 120; i++) {
        conv_case c = i % 2 ? random_case(&r, true)
                            : square(1, 1, 3, rng_int(&r, 6, 17), rng_int(&r, 2, 7), 1 + i / 2 % 2);
        c.transposed = true;
        c.groups = 19;
        c.inputs = 1;
        c.outputs = 1 + (i % 5 == 0);
        check_case(&r, c);
    }
}

static void weight_gradients_of_any_geometry(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F32, RUSH_F32, RUSH_F32, RUSH_F64, RUSH_F16, RUSH_BF16};
    rng r = {11};
    for (int i = 0; i < 150; i++) {
        conv_case c = random_case(&r, false);
        c.of_weights = true;
        c.dtype = &dtypes[i % COUNT_OF(dtypes)];
        if (i % 5 == 0) {
            c.groups = rng_int(&r, 2, 70);
            c.inputs = 1;
            c.outputs = rng_int(&r, 1, 2);
        }
        check_case(&r, c);
    }
}

static void weight_gradients_in_many_blocks_parts_and_rounds(void **state) {
    (void)state;
    conv_case cases[] = {
        square(3, 20, 70, 67, 7, 2),  square(3, 9, 32, 48, 16, 16), square(500, 140, 5, 6, 1, 1),
        square(70, 24, 41, 40, 1, 1), square(50, 130, 9, 9, 3, 2),  square(1, 1, 30, 30, 3, 1),
        square(32, 32, 8, 8, 3, 1),   square(65, 70, 7, 11, 3, 1),  square(33, 31, 45, 46, 3, 1),
        square(40, 35, 14, 15, 3, 1), square(32, 32, 36, 60, 3, 1), square(16, 32, 64, 65, 3, 1),
        square(4, 5, 40, 41, 3, 1)};
    cases[12].groups = 3;
    cases[5].groups = 50;
    cases[6].images = 3;
    cases[9].poisoned = cases[10].poisoned = true;
    rng r = {12};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        cases[i].of_weights = true;
        check_case(&r, cases[i]);
    }
}

static void products_of_many_blocks(void **state) {
    (void)state;
    rng r = {3};
    for (int repeat = 0; repeat < 2; repeat++) {
        check_case(&r, square(3, 20, 40, 37, 7, 2));
        check_case(&r, square(40, 70, 17, 18, 1, 1));
        check_case(&r, square(400, 24, 9, 9, 1, 2));
        check_case(&r, square(128, 66, 7, 7, 3, 2));
        check_case(&r, square(500, 20, 1, 1, 1, 1));
        check_case(&r, (conv_case){.inputs = 3,
                                   .outputs = 40,
                                   .size = {32, 48},
                                   .window = {16, 16},
                                   .stride = {16, 16}});
        check_case(&r, (conv_case){.inputs = 20,
                                   .outputs = 33,
                                   .size = {1, 300},
                                   .window = {1, 3},
                                   .before = {0, 1},
                                   .after = {0, 1},
                                   .chain = "bt"});
    }
}

static void depthwise_windows_around_a_run_of_pixels(void **state) {
    (void)state;
    static const int64_t channels[] = {2, 8, 15, 16, 17, 40};
    static const int64_t widths[] = {1, 6, 7, 8, 14, 15, 30};
    rng r = {4};
    for (int64_t window = 3; window <= 9; window += 2) {
        for (int i = 0; i < 2 * COUNT_OF(widths); i++) {
            conv_case c = square(1, 1, rng_int(&r, 1, 9), widths[i / 2], window, 1 + i % 2);
            c.groups = channels[rng_int(&r, 0, COUNT_OF(channels) - 1)];
            c.chain = i % 3 ? "sbrz6" : "bt";
            check_case(&r, c);
        }
    }
    for (int i = 0; i < 60; i++) {
        conv_case c = random_case(&r, false);
        c.groups = 19;
        c.inputs = 1;
        c.outputs = 1 + i % 2;
        check_case(&r, c);
    }
    conv_case signal = square(1, 1, 1, 400, 5, 1);
    signal.groups = 100;
    check_case(&r, signal);
}

static void winograd_around_its_tiles_and_blocks(void **state) {
    (void)state;
    static const int64_t shapes[][4] = {{32, 32, 8, 8},   {33, 31, 11, 13}, {48, 65, 12, 9},
                                        {32, 24, 30, 31}, {129, 20, 8, 12}, {40, 130, 7, 8},
                                        {270, 33, 7, 7},  {32, 16, 4, 50}};
    rng r = {5};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        conv_case c = square(shapes[i][0], shapes[i][1], shapes[i][2], shapes[i][3], 3, 1);
        c.chain = i % 2 ? "bsbrz" : "brt";
        check_case(&r, c);
    }
    for (int64_t padding = 0; padding <= 3; padding++) {
        conv_case c = square(32, 32, 10, 14, 3, 1);
        c.images = 2;
        c.before[0] = c.after[1] = padding;
        check_case(&r, c);
    }
}

/* Every count of pixels that tiles of each size can leave over, for windows whose phases are
 * alike and unlike, and for so few channels that the stride is folded into them. */
static void winograd_for_other_windows_and_strides(void **state) {
    (void)state;
    static const int64_t kinds[][3] = {{3, 2, 49}, {4, 2, 24}, {5, 2, 17}, {5, 1, 18},
                                       {2, 1, 70}, {4, 1, 16}, {7, 2, 10}, {7, 2, 3}};
    rng r = {13};
    for (int i = 0; i < 5 * COUNT_OF(kinds); i++) {
        const int64_t *kind = kinds[i / 5];
        const int64_t width = (11 + i % 5) * kind[1] - i % 2;
        conv_case c =
            square(kind[2], i % 3 ? 32 : 27, 9 * kind[1] + i % 4, width, kind[0], kind[1]);
        c.images = 1 + (i % 5 == 3);
        c.chain = i % 2 ? "bsbrz6" : "brt";
        c.poisoned = i % 5 == 4;
        check_case(&r, c);
    }
    check_case(&r, square(3, 32, 70, 75, 7, 2));
    check_case(&r, square(16, 32, 40, 41, 3, 1));
}

/* For 2 x 2 tiles the weights are transformed in registers. Many threads share one block's image,
 * and for many tiles each keeps all the weights. */
static void winograd_for_few_tiles_and_many_threads(void **state) {
    (void)state;
    rng r = {14};
    for (int i = 0; i < 12; i++) {
        conv_case c = square(37 + 5 * i, i % 3 ? 128 : 75, 7 + i % 2, 7 + i / 2 % 2, 3, 1);
        c.poisoned = i == 5;
        c.threads = i < 8 ? 1 + i % 3 : i - 2;
        check_case(&r, c);
    }
    for (int i = 0; i < 6; i++) {
        conv_case c = square(i % 2 ? 35 : 3, 70, 13 + 7 * i, 18, i % 2 ? 3 : 7, 2 - i % 2);
        c.threads = 4 + 2 * i;
        check_case(&r, c);
    }
}

static void nan_and_infinity_reach_their_own_windows_only(void **state) {
    (void)state;
    conv_case cases[] = {square(40, 35, 14, 15, 3, 1), square(40, 70, 8, 11, 3, 1),
                         square(5, 9, 9, 9, 3, 2), square(1, 1, 9, 16, 3, 1)};
    cases[3].groups = 20;
    rng r = {6};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        cases[i].poisoned = true;
        check_case(&r, cases[i]);
    }
}

static void every_dtype(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F16, RUSH_BF16, RUSH_F64};
    rng r = {7};
    for (int i = 0; i < 90; i++) {
        conv_case c = random_case(&r, i % 2);
        c.dtype = &dtypes[i % COUNT_OF(dtypes)];
        c.chain = NULL;
        check_case(&r, c);
    }
}

static void empty_sums_are_zero_and_are_finished(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F32, RUSH_F64};
    rng r = {8};
    for (int i = 0; i < 4; i++) {
        conv_case c = square(0, 5, 4, 4, 3, 1);
        c.transposed = i % 2;
        c.dtype = &dtypes[i / 2];
        check_case(&r, c);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_geometry),
        cmocka_unit_test(any_transposed_geometry),
        cmocka_unit_test(transposed_at_stride_one_flips_the_windows),
        cmocka_unit_test(transposed_depthwise_in_every_phase),
        cmocka_unit_test(weight_gradients_of_any_geometry),
        cmocka_unit_test(weight_gradients_in_many_blocks_parts_and_rounds),
        cmocka_unit_test(products_of_many_blocks),
        cmocka_unit_test(depthwise_windows_around_a_run_of_pixels),
        cmocka_unit_test(winograd_around_its_tiles_and_blocks),
        cmocka_unit_test(winograd_for_other_windows_and_strides),
        cmocka_unit_test(winograd_for_few_tiles_and_many_threads),
        cmocka_unit_test(nan_and_infinity_reach_their_own_windows_only),
        cmocka_unit_test(every_dtype),
        cmocka_unit_test(empty_sums_are_zero_and_are_finished),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
