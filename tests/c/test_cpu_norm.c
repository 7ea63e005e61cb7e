/* Softmax and the norms, against loops in doubles. */
#include "kernel_check.h"

#include <math.h>
#include <stdlib.h>

static const double epsilon = 1e-5;

static void softmax_reference(opcode op, double *x, int64_t length) {
    double largest = -INFINITY;
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        largest = fmax(largest, x[i]);
    for (int64_t i = 0; i < length; i++)
        sum += exp(x[i] - largest);
    for (int64_t i = 0; i < length; i++)
        x[i] = op == OP_SOFTMAX ? exp(x[i] - largest) / sum : x[i] - largest - log(sum);
}

static void standardize(double *x, int64_t length, bool centered) {
    long double mean = 0;
    long double squares = 0;
    for (int64_t i = 0; centered && i < length; i++)
        mean += x[i];
    mean /= length;
    for (int64_t i = 0; i < length; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    for (int64_t i = 0; i < length; i++)
        x[i] = (double)((x[i] - mean) / sqrtl(squares / length + epsilon));
}

/* Frees `x`. `groups` is for group norm. */
static void check_norm(rng *r, opcode op, sample x, dim groups) {
    const layout *l = &x.tensor.layout;
    int axis = op == OP_GROUP_NORM ? 1 : l->rank - 1;
    int count = op_table[op].fewest_operands;
    sample operands[3] = {x};
    for (int i = 1; i < count; i++)
        operands[i] = sample_random(r, l->dtype, SHAPE(l->shape[axis]), any_placement(r), -2, 2);

    answer expected = {sample_doubles(&x), sample_count(&x), 0, 0};
    int64_t length = op == OP_GROUP_NORM ? expected.count / l->shape[0] / groups : l->shape[axis];
    for (int64_t first = 0; first < expected.count; first += length) {
        if (count == 1)
            softmax_reference(op, expected.values + first, length);
        else
            standardize(expected.values + first, length, op != OP_RMS_NORM);
    }
    for (int64_t i = 0; count > 1 && i < expected.count; i++) {
        int64_t index[RANK_MAX];
        unravel(l, i, index);
        expected.values[i] *= sample_get(&operands[1], index[axis]);
        expected.values[i] += count > 2 ? sample_get(&operands[2], index[axis]) : 0;
    }
    expected.relative = (dtype_size(l->dtype) == 2 ? 1 : 16) * dtype_epsilon(l->dtype);
    expected.absolute = op != OP_SOFTMAX       ? expected.relative
                        : l->dtype == RUSH_F16 ? 0x1p-24
                                               : 1e-37;
    operation what = {.op = op,
                      .operand_count = count,
                      .attr_count = op == OP_GROUP_NORM,
                      .attrs = &groups,
                      .reals = {count > 1 ? epsilon : 0}};
    check_kernel(&what, operands, expected);
    samples_free(operands, count);
}

static void rows_of_every_length_and_dtype_are_normalized(void **state) {
    (void)state;
    static const int64_t large[][2] = {{70, 257}, {5, 1025}, {3, 4100}, {0, 5}};
    rng r = {1};
    for (opcode op = OP_SOFTMAX; op <= OP_RMS_NORM; op++) {
        for (int i = 0; i < edge_length_count; i++)
            check_norm(&r, op,
                       sample_random(&r, RUSH_F32, SHAPE(7 + i % 3, edge_lengths[i]),
                                     any_placement(&r), -4, 4),
                       0);
        for (int i = 0; i < COUNT_OF(large); i++)
            check_norm(&r, op, sample_random(&r, RUSH_F32, 2, large[i], any_placement(&r), -4, 4),
                       0);
        for (dtype t = RUSH_F16; t <= RUSH_F64; t++)
            for (placement place = 0; place < PLACE_COUNT; place++)
                check_norm(&r, op, sample_random(&r, t, SHAPE(2, 3, 37), place, -4, 4), 0);
    }
}

static sample image(rng *r, dtype t, const int64_t *shape, bool channels_last, double mean) {
    sample x = sample_random(r, t, 4, shape, channels_last ? PLACE_UNALIGNED : any_placement(r),
                             mean - 4, mean + 4);
    if (channels_last)
        x.tensor.layout = layout_dense(t, 4, shape, (const uint8_t[]){0, 2, 3, 1});
    return x;
}

static void groups_are_normalized_in_either_layout(void **state) {
    (void)state;
    rng r = {2};
    for (int last = 0; last < 2; last++) {
        for (int i = 0; i < edge_length_count; i++) {
            int64_t channels = edge_lengths[i];
            const int64_t shape[] = {2, channels, 1 + i % 4, 5};
            check_norm(&r, OP_GROUP_NORM, image(&r, RUSH_F32, shape, last, 0),
                       channels % 3 ? channels : 3);
        }
        for (int64_t width = 127; width <= 129; width++)
            check_norm(&r, OP_GROUP_NORM,
                       image(&r, RUSH_F32, (int64_t[]){2, 72, 2, width}, last, 0), 4);
        for (dtype t = RUSH_F16; t <= RUSH_F64; t++)
            check_norm(&r, OP_GROUP_NORM, image(&r, t, (int64_t[]){3, 6, 5, 4}, last, 0), 2);
    }
    check_norm(&r, OP_GROUP_NORM, sample_random(&r, RUSH_F32, SHAPE(3, 12), PLACE_DENSE, -1, 1), 2);
}

static void a_large_mean_costs_no_accuracy(void **state) {
    (void)state;
    rng r = {3};
    for (opcode op = OP_SOFTMAX; op <= OP_LAYER_NORM; op++)
        check_norm(&r, op,
                   sample_random(&r, RUSH_F32, SHAPE(4, 771), PLACE_DENSE, 1e6 - 4, 1e6 + 4), 0);
    for (int last = 0; last < 2; last++)
        check_norm(&r, OP_GROUP_NORM, image(&r, RUSH_F32, (int64_t[]){1, 8, 30, 30}, last, 1e6), 2);
}

static void nan_and_infinities_stay_in_their_rows(void **state) {
    (void)state;
    enum { LENGTH = 37 };
    static const double special[] = {NAN, INFINITY, -INFINITY};
    rng r = {4};
    for (opcode op = OP_SOFTMAX; op <= OP_RMS_NORM; op++) {
        for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
            sample x = sample_random(&r, t, SHAPE(11, LENGTH), PLACE_DENSE, -4, 4);
            for (int64_t row = 0; row < 9; row++)
                sample_set(&x, row * LENGTH + row / 3 * 18, special[row % 3]);
            for (int64_t i = 0; i < LENGTH; i++)
                sample_set(&x, 9 * LENGTH + i, -INFINITY);
            check_norm(&r, op, x, 0);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_of_every_length_and_dtype_are_normalized),
        cmocka_unit_test(groups_are_normalized_in_either_layout),
        cmocka_unit_test(a_large_mean_costs_no_accuracy),
        cmocka_unit_test(nan_and_infinities_stay_in_their_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
