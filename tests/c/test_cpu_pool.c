/* Pooling, resizing and their gradients, against two-dimensional loops in doubles. */
#include "kernel_check.h"

#include <math.h>
#include <string.h>

/* One channel of one image. */
typedef struct plane {
    const sample *x;
    int64_t first, height, width;
} plane;

static double pixel(const plane *p, int64_t y, int64_t x) {
    return sample_get(p->x, p->first + y * p->width + x);
}

static double window_reference(const operation *what, const plane *p, int64_t y, int64_t x) {
    const dim *a = what->attrs;
    bool averages = what->op == OP_AVG_POOL;
    double best = -INFINITY;
    double best_at = -1;
    double sum = 0;
    double inside = 0;
    double padded = 0;
    for (int64_t k = 0; k < a[POOL_WINDOW] * a[POOL_WINDOW + 1]; k++) {
        int64_t row = y * a[POOL_STRIDE] - a[POOL_PADDING] +
                      k / a[POOL_WINDOW + 1] * (averages ? 1 : a[POOL_DILATION]);
        int64_t column = x * a[POOL_STRIDE + 1] - a[POOL_PADDING + 1] +
                         k % a[POOL_WINDOW + 1] * (averages ? 1 : a[POOL_DILATION + 1]);
        padded += row < p->height + a[POOL_PADDING] && column < p->width + a[POOL_PADDING + 1];
        if (row < 0 || row >= p->height || column < 0 || column >= p->width)
            continue;
        double v = pixel(p, row, column);
        if (v > best || isnan(v) || best_at < 0) {
            best = v;
            best_at = (double)(row * p->width + column);
        }
        sum += v;
        inside++;
    }
    if (!averages)
        return what->op == OP_MAX_POOL ? best : best_at;
    return sum / (a[POOL_DIVISOR]         ? (double)a[POOL_DIVISOR]
                  : a[POOL_COUNT_PADDING] ? padded
                                          : inside);
}

static double adaptive_reference(const operation *what, const plane *p, int64_t y, int64_t x) {
    double sum = 0;
    double count = 0;
    const dim *out = what->attrs;
    for (int64_t row = y * p->height / out[0]; row * out[0] < (y + 1) * p->height; row++) {
        for (int64_t column = x * p->width / out[1]; column * out[1] < (x + 1) * p->width;
             column++) {
            sum += pixel(p, row, column);
            count++;
        }
    }
    return sum / count;
}

/* The weight of an input, which may lie beyond the edge, in an output. */
static double resize_weight(const operation *what, int side, int64_t size, int64_t output,
                            int64_t input) {
    double outputs = (double)what->attrs[side];
    double ratio = what->reals[side] > 0 ? 1 / what->reals[side] : (double)size / outputs;
    dim mode = what->attrs[RESIZE_MODE];
    if (mode == RESIZE_NEAREST || mode == RESIZE_NEAREST_EXACT)
        return floorf(((float)output + (mode == RESIZE_NEAREST ? 0 : 0.5F)) * (float)ratio) ==
               (float)input;
    double position = ((double)output + 0.5) * ratio - 0.5;
    if (what->attrs[RESIZE_ALIGN_CORNERS])
        position = (double)output * (double)(size - 1) / fmax(outputs - 1, 1);
    double d = fabs(position - (double)input);
    if (mode == RESIZE_LINEAR)
        return fmax(1 - d, 0);
    return d <= 1  ? 1 - 2.25 * d * d + 1.25 * d * d * d
           : d < 2 ? -0.75 * (d - 1) * (d - 2) * (d - 2)
                   : 0;
}

static int64_t clamped(int64_t i, int64_t size) {
    return i < 0 ? 0 : i < size ? i : size - 1;
}

static double resize_reference(const operation *what, const plane *p, int64_t y, int64_t x) {
    double sum = 0;
    for (int64_t row = -2; row < p->height + 2; row++) {
        double down = resize_weight(what, 0, p->height, y, row);
        for (int64_t column = -2; down != 0 && column < p->width + 2; column++) {
            double across = resize_weight(what, 1, p->width, x, column);
            if (across != 0)
                sum += down * across * pixel(p, clamped(row, p->height), clamped(column, p->width));
        }
    }
    return sum;
}

static double pool_reference(const operation *what, const plane *p, int64_t position) {
    const int64_t width = what->attrs[1];
    if (what->op == OP_RESIZE)
        return resize_reference(what, p, position / width, position % width);
    if (what->op == OP_ADAPTIVE_POOL)
        return adaptive_reference(what, p, position / width, position % width);
    return window_reference(what, p, position / width, position % width);
}

static void check_pool(const operation *what, const sample *x) {
    const layout *l = &x->tensor.layout;
    int64_t area = what->attrs[0] * what->attrs[1];
    answer expected = answer_new(l->shape[0] * l->shape[1] * area);
    for (int64_t i = 0; i < expected.count; i++) {
        plane p = {x, i / area * l->shape[2] * l->shape[3], l->shape[2], l->shape[3]};
        expected.values[i] = pool_reference(what, &p, i % area);
    }
    /* An interpolation's position, and so its weights, err in proportion to the image's size. */
    double roundings = what->op == OP_RESIZE ? 4.0 * (double)(l->shape[2] + l->shape[3]) : 8;
    if (what->op != OP_MAX_POOL && what->op != OP_ARGMAX_POOL) {
        expected.relative = dtype_epsilon(l->dtype);
        expected.absolute =
            roundings * dtype_epsilon(l->dtype == RUSH_F64 ? RUSH_F64 : RUSH_F32) * 4;
    }
    check_kernel(what, x, expected);
}

enum { IMAGE_COUNT = 48 };

/* Each layout, with channels and widths around the vector sizes, and every dtype from `first`. */
static sample image_number(rng *r, int number, dtype first) {
    bool channels_last = number % 2;
    int64_t edge = edge_lengths[number / 2 % edge_length_count];
    dtype t =
        number < 2 * edge_length_count ? RUSH_F32 : first + number / 2 % (DTYPE_COUNT - first);
    int64_t shape[] = {rng_int(r, 1, 2), channels_last ? edge : 2 + 7 * (number % 8 == 0),
                       rng_int(r, 5, 8), channels_last ? rng_int(r, 5, 8) : 4 + edge};
    sample x = sample_whole(r, t, 4, shape, channels_last ? PLACE_UNALIGNED : any_placement(r), 4);
    if (channels_last)
        x.tensor.layout = layout_dense(t, 4, shape, (const uint8_t[]){0, 2, 3, 1});
    return x;
}

/* Windows that may hang over the far edge, as they do when sizes are rounded up. */
static void choose_windows(rng *r, const sample *x, bool dilated, dim *attrs) {
    for (int side = 0; side < 2; side++) {
        int64_t size = x->tensor.layout.shape[2 + side];
        dim window = attrs[POOL_WINDOW + side] = rng_int(r, 1, 3);
        dim stride = attrs[POOL_STRIDE + side] = rng_int(r, 1, 3);
        dim padding = attrs[POOL_PADDING + side] = rng_int(r, 0, window / 2);
        dim dilation = attrs[POOL_DILATION + side] = dilated ? rng_int(r, 1, 2) : 1;
        int64_t room = size + 2 * padding - (window - 1) * dilation - 1;
        int64_t outputs = (room + rng_int(r, 0, 1) * (stride - 1)) / stride + 1;
        attrs[POOL_OUTPUT + side] = outputs - ((outputs - 1) * stride >= size + padding);
    }
}

static void maxima_and_their_positions_keep_nan(void **state) {
    (void)state;
    rng r = {1};
    for (int number = 0; number < IMAGE_COUNT + 6; number++) {
        sample x = image_number(&r, number, RUSH_U8);
        for (int i = 0; dtype_is_float(x.tensor.layout.dtype) && i < 8; i++)
            sample_set(&x, rng_int(&r, 0, sample_count(&x) - 1), i % 2 ? NAN : -INFINITY);
        dim attrs[10];
        choose_windows(&r, &x, true, attrs);
        const int64_t *shape = x.tensor.layout.shape;
        for (opcode op = OP_MAX_POOL; op <= OP_ARGMAX_POOL; op++) {
            check_pool(&(operation){.op = op, .operand_count = 1, .attr_count = 10, .attrs = attrs},
                       &x);
            check_pool(OPERATION(op, 1, 1, 1, shape[2], shape[3], 1, 1, 0, 0, 1, 1), &x);
        }
        sample_free(&x);
    }
}

static void averages_take_each_kind_of_divisor(void **state) {
    (void)state;
    rng r = {2};
    for (int number = 0; number < IMAGE_COUNT; number++) {
        sample x = image_number(&r, number, RUSH_F16);
        dim attrs[10];
        choose_windows(&r, &x, false, attrs);
        attrs[POOL_COUNT_PADDING] = number % 3 == 0;
        attrs[POOL_DIVISOR] = number % 3 == 1 ? 5 : 0;
        check_pool(
            &(operation){.op = OP_AVG_POOL, .operand_count = 1, .attr_count = 10, .attrs = attrs},
            &x);
        check_pool(OPERATION(OP_ADAPTIVE_POOL, 1, 1, 1), &x);
        check_pool(OPERATION(OP_ADAPTIVE_POOL, 1, 1 + number % 9, 1 + number % 7), &x);
        sample_free(&x);
    }
}

static void resizing_follows_each_mode(void **state) {
    (void)state;
    rng r = {3};
    for (int number = 0; number < IMAGE_COUNT; number++) {
        sample x = image_number(&r, number, RUSH_F16);
        const int64_t *shape = x.tensor.layout.shape;
        for (resize_mode mode = RESIZE_NEAREST; mode <= RESIZE_CUBIC; mode++) {

            bool aligned = mode >= RESIZE_LINEAR && rng_int(&r, 0, 1);
            dim attrs[] = {rng_int(&r, 1, 10), rng_int(&r, 1, 12), mode, aligned};
            operation what = {.op = OP_RESIZE, .operand_count = 1, .attr_count = 4, .attrs = attrs};
            for (int side = 0; side < 2 && number % 5 == 0; side++) {
                what.reals[side] = side ? 1.7 : 0.6;
                attrs[side] = (dim)((double)shape[2 + side] * what.reals[side]);
            }
            check_pool(&what, &x);
        }
        sample_free(&x);
    }
}

static void nearest_ignores_the_scale_where_a_small_image_doubles(void **state) {
    (void)state;
    sample x = sample_from(RUSH_F32, SHAPE(1, 1, 2, 3), (double[]){0, 1, 2, 3, 4, 5});
    operation *what = OPERATION(OP_RESIZE, 1, 2, 6, RESIZE_NEAREST, 0);
    what->reals[0] = 1.2;
    what->reals[1] = 2.2;
    answer expected = answer_new(12);
    for (int i = 0; i < 12; i++)
        expected.values[i] = i >> 1;
    check_kernel(what, &x, expected);
    sample_free(&x);
}

static void large_images_are_shared_between_threads(void **state) {
    (void)state;
    rng r = {4};
    const int64_t shape[] = {8, 6, 31, 33};
    sample x = sample_random(&r, RUSH_F32, 4, shape, PLACE_DENSE, -4, 4);
    for (int last = 0; last < 2; last++) {
        x.tensor.layout =
            layout_dense(RUSH_F32, 4, shape, last ? (const uint8_t[]){0, 2, 3, 1} : NULL);
        check_pool(OPERATION(OP_MAX_POOL, 1, 16, 17, 3, 3, 2, 2, 1, 1, 1, 1), &x);
        check_pool(OPERATION(OP_ARGMAX_POOL, 1, 16, 17, 3, 3, 2, 2, 1, 1, 1, 1), &x);
        check_pool(OPERATION(OP_ADAPTIVE_POOL, 1, 1, 1), &x);
    }
    sample_free(&x);
}

static void check_max_pool_grad(rng *r, const dim *attrs, sample x) {
    const layout *l = &x.tensor.layout;
    operation what = {.op = OP_ARGMAX_POOL, .operand_count = 2, .attr_count = 10, .attrs = attrs};
    sample operands[] = {x, sample_whole(r, l->dtype,
                                         SHAPE(l->shape[0], l->shape[1], attrs[0], attrs[1]),
                                         any_placement(r), 4)};
    const int64_t area = attrs[0] * attrs[1];
    answer expected = answer_new(sample_count(&x));
    for (int64_t i = 0; i < sample_count(&operands[1]); i++) {
        plane p = {&x, i / area * l->shape[2] * l->shape[3], l->shape[2], l->shape[3]};
        expected.values[p.first + (int64_t)pool_reference(&what, &p, i % area)] +=
            sample_get(&operands[1], i);
    }
    what.op = OP_MAX_POOL_GRAD;
    check_kernel(&what, operands, expected);
    samples_free(operands, COUNT_OF(operands));
}

static void gradients_go_to_the_first_maximum_or_the_last_nan(void **state) {
    (void)state;
    rng r = {5};
    for (int number = 0; number < IMAGE_COUNT; number++) {
        sample x = image_number(&r, number, RUSH_F16);
        for (int i = 0; i < 8; i++)
            sample_set(&x, rng_int(&r, 0, sample_count(&x) - 1), i % 2 ? NAN : -INFINITY);
        dim attrs[10];
        choose_windows(&r, &x, true, attrs);
        check_max_pool_grad(&r, attrs, x);
    }
    check_max_pool_grad(&r, (dim[]){16, 17, 3, 3, 2, 2, 1, 1, 1, 1},
                        sample_whole(&r, RUSH_F32, SHAPE(3, 40, 31, 33), PLACE_DENSE, 4));
}

/* Each column of the pool's matrix is what it makes of a picture with one pixel set. */
static void check_transpose(rng *r, operation pool, linear_pool kind, const layout *image) {
    const int64_t *shape = image->shape;
    const int64_t area = pool.attrs[0] * pool.attrs[1];
    const int64_t pixels = shape[2] * shape[3];
    sample dy =
        sample_random(r, image->dtype, SHAPE(shape[0], shape[1], pool.attrs[0], pool.attrs[1]),
                      any_placement(r), -1, 1);
    sample unit = sample_zeros(RUSH_F64, 1, &pixels, PLACE_DENSE);
    answer expected = answer_new(layout_count(image));
    for (int64_t source = 0; source < pixels; source++) {
        sample_set(&unit, source, 1);
        for (int64_t i = 0; i < area; i++) {
            double weight = pool_reference(&pool, &(plane){&unit, 0, shape[2], shape[3]}, i);
            for (int64_t k = 0; weight != 0 && k < shape[0] * shape[1]; k++)
                expected.values[k * pixels + source] += weight * sample_get(&dy, k * area + i);
        }
        sample_set(&unit, source, 0);
    }
    expected.relative = dtype_epsilon(image->dtype);
    expected.absolute = 128 * dtype_epsilon(image->dtype == RUSH_F64 ? RUSH_F64 : RUSH_F32);

    dim attrs[TRANSPOSE_ATTRS] = {[TRANSPOSE_KIND] = kind, shape[2], shape[3]};
    memcpy(attrs, pool.attrs, (size_t)pool.attr_count * sizeof(dim));
    pool.op = OP_POOL_TRANSPOSE;
    pool.attrs = attrs;
    pool.attr_count = TRANSPOSE_ATTRS;
    check_kernel(&pool, &dy, expected);
    sample_free(&unit);
    sample_free(&dy);
}

static void transposes_are_those_of_the_pools_matrices(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F32, RUSH_F64, RUSH_F32, RUSH_BF16, RUSH_F32};
    rng r = {6};
    for (int number = 0; number < 40; number++) {
        sample x = sample_zeros(
            dtypes[number % COUNT_OF(dtypes)],
            SHAPE(2, edge_lengths[number % edge_length_count], 5, 3 + number % 3), PLACE_DENSE);
        const layout *image = &x.tensor.layout;
        dim attrs[10];
        choose_windows(&r, &x, false, attrs);
        attrs[POOL_COUNT_PADDING] = number % 3 == 0;
        attrs[POOL_DIVISOR] = number % 3 == 1 ? 5 : 0;
        check_transpose(
            &r,
            (operation){.op = OP_AVG_POOL, .operand_count = 1, .attr_count = 10, .attrs = attrs},
            LINEAR_AVG_POOL, image);
        check_transpose(&r, *OPERATION(OP_ADAPTIVE_POOL, 1, number % 9, 1 + number % 7),
                        LINEAR_ADAPTIVE_POOL, image);
        const dim mode = number % 4;
        const dim resize[] = {rng_int(&r, 1, 9), rng_int(&r, 1, 7), mode,
                              mode >= RESIZE_LINEAR && number % 8 < 4};
        check_transpose(
            &r, (operation){.op = OP_RESIZE, .operand_count = 1, .attr_count = 4, .attrs = resize},
            LINEAR_RESIZE, image);
        sample_free(&x);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(maxima_and_their_positions_keep_nan),
        cmocka_unit_test(averages_take_each_kind_of_divisor),
        cmocka_unit_test(resizing_follows_each_mode),
        cmocka_unit_test(nearest_ignores_the_scale_where_a_small_image_doubles),
        cmocka_unit_test(large_images_are_shared_between_threads),
        cmocka_unit_test(gradients_go_to_the_first_maximum_or_the_last_nan),
        cmocka_unit_test(transposes_are_those_of_the_pools_matrices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
