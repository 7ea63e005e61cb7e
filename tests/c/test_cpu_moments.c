/* The two halves of batch norm, against loops in doubles. */
#include "kernel_check.h"

#include <math.h>
#include <stdlib.h>

static const uint8_t channels_last[] = {0, 2, 3, 1};

static int64_t channel_of(const layout *l, int64_t position) {
    int64_t index[RANK_MAX];
    unravel(l, position, index);
    return index[1];
}

/* `deviation` is about that of the operands, whatever their means. */
static void check_moments(const sample *operands, int count, double deviation) {
    const layout *l = &operands[0].tensor.layout;
    const int64_t channels = l->shape[1];
    const int64_t elements = layout_count(l);
    const double share = (double)channels / (double)elements;
    double *x = sample_doubles(&operands[0]);
    double *y = sample_doubles(&operands[count - 1]);
    answer expected = answer_new(3 * channels);
    double *x_mean = expected.values;
    double *covariance = x_mean + channels;
    double *y_mean = covariance + channels;
    for (int64_t i = 0; i < elements; i++) {
        x_mean[channel_of(l, i)] += x[i] * share;
        y_mean[channel_of(l, i)] += y[i] * share;
    }
    for (int64_t i = 0; i < elements; i++) {
        const int64_t c = channel_of(l, i);
        covariance[c] += (x[i] - x_mean[c]) * (y[i] - y_mean[c]) * share;
    }
    expected.count = (1 + count) * channels;
    expected.relative = dtype_epsilon(l->dtype);
    expected.absolute = 16 * deviation * dtype_epsilon(l->dtype == RUSH_F64 ? RUSH_F64 : RUSH_F32);
    check_kernel(&(operation){.op = OP_CHANNEL_MOMENTS, .operand_count = count}, operands,
                 expected);
    free(x);
    free(y);
}

static sample image(rng *r, dtype t, const int64_t *shape, bool last, double center) {
    sample x = sample_random(r, t, 4, shape, last ? PLACE_UNALIGNED : any_placement(r), center - 1,
                             center + 1);
    if (last)
        x.tensor.layout = layout_dense(t, 4, shape, channels_last);
    return x;
}

static void moments_of_any_layout_and_dtype(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F32, RUSH_F32, RUSH_F32, RUSH_F64, RUSH_F16};
    rng r = {1};
    for (int i = 0; i < 4 * edge_length_count; i++) {
        const int64_t shape[] = {rng_int(&r, 1, 3), edge_lengths[i / 4], rng_int(&r, 1, 20),
                                 rng_int(&r, 1, 20)};
        const dtype t = dtypes[i % COUNT_OF(dtypes)];
        sample operands[] = {image(&r, t, shape, i % 2, 0), image(&r, t, shape, i / 2 % 2, 0)};
        check_moments(operands, 1, 1);
        check_moments(operands, 2, 1);
        samples_free(operands, COUNT_OF(operands));
    }
    sample matrix = sample_random(&r, RUSH_F32, SHAPE(600, 21), PLACE_STRIDED, -1, 1);
    check_moments(&matrix, 1, 1);
    sample_free(&matrix);
}

static void a_large_mean_costs_the_variance_no_digits(void **state) {
    (void)state;
    rng r = {2};
    for (int last = 0; last < 2; last++) {
        const int64_t shape[] = {2, 19, 30, 31};
        sample operands[] = {image(&r, RUSH_F32, shape, last, 0),
                             image(&r, RUSH_F32, shape, last, 1e5)};
        check_moments(&operands[1], 1, 1);
        check_moments(operands, 2, 1);
        samples_free(operands, COUNT_OF(operands));
    }
}

static void nan_and_infinity_stay_in_their_channels(void **state) {
    (void)state;
    rng r = {3};
    for (int last = 0; last < 2; last++) {
        sample x = image(&r, RUSH_F32, (int64_t[]){1, 10, 20, 20}, last, 0);
        sample_set(&x, 0, INFINITY);
        sample_set(&x, 1000, NAN);
        sample_set(&x, 3999, -INFINITY);
        check_moments(&x, 1, 1);
        sample_free(&x);
    }
}

static void the_moments_of_nothing_are_zero(void **state) {
    (void)state;
    sample x = sample_zeros(RUSH_F32, SHAPE(0, 3, 4), PLACE_DENSE);
    check_moments(&x, 1, 0);
    sample_free(&x);
}

static void an_affine_map_follows_the_second_axis(void **state) {
    (void)state;
    rng r = {4};
    const int64_t shape[] = {2, 5, 3, 5, 2};
    for (int rank = 2; rank <= COUNT_OF(shape); rank++) {
        sample x[4] = {sample_whole(&r, RUSH_F32, rank, shape, any_placement(&r), 9)};
        for (int i = 1; i < COUNT_OF(x); i++)
            x[i] = sample_whole(&r, RUSH_F32, 1, &shape[1], any_placement(&r), 9);
        answer expected = answer_new(sample_count(x));
        for (int64_t i = 0; i < expected.count; i++) {
            const int64_t c = channel_of(&x->tensor.layout, i);
            expected.values[i] = (sample_get(x, i) - sample_get(&x[1], c)) * sample_get(&x[2], c) +
                                 sample_get(&x[3], c);
        }
        check_kernel(&(operation){.op = OP_CHANNEL_AFFINE, .operand_count = 4}, x, expected);
        samples_free(x, COUNT_OF(x));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(moments_of_any_layout_and_dtype),
        cmocka_unit_test(a_large_mean_costs_the_variance_no_digits),
        cmocka_unit_test(nan_and_infinity_stay_in_their_channels),
        cmocka_unit_test(the_moments_of_nothing_are_zero),
        cmocka_unit_test(an_affine_map_follows_the_second_axis),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
