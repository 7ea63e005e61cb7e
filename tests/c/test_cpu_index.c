/* The operators that move elements by position, against loops over single elements. */
#include "kernel_check.h"

#include <math.h>

typedef void axis_case(rng *r, dtype t, const int64_t *shape, int axis);

/* Every dtype on each axis of a small shape, and f32 at sizes that take several tasks. */
static void for_each_axis_case(axis_case *check) {
    rng r = {1};
    for (int axis = 0; axis < 3; axis++) {
        for (dtype t = 0; (int)t < DTYPE_COUNT; t++)
            check(&r, t, (int64_t[]){3, 4, 9}, axis);
        for (int i = 0; i < edge_length_count; i++)
            check(&r, RUSH_F32, (int64_t[]){2, 1 + i % 3, edge_lengths[i]}, axis);
        check(&r, RUSH_F32, (int64_t[]){12, 30, 129}, axis);
    }
}

static sample resized_sample(rng *r, dtype t, const int64_t *shape, int axis, int64_t length) {
    int64_t resized[3] = {shape[0], shape[1], shape[2]};
    resized[axis] = length;
    return sample_whole(r, t, 3, resized, any_placement(r), 100);
}

/* Writes `part` into the answer, moved by `starts` and spread along one axis by `every`. */
static void place_part(answer *expected, const layout *whole, const sample *part,
                       const int64_t *starts, int axis, int64_t every) {
    for (int64_t i = 0; i < sample_count(part); i++) {
        int64_t index[3];
        unravel(&part->tensor.layout, i, index);
        for (int k = 0; k < 3; k++)
            index[k] = starts[k] + index[k] * (k == axis ? every : 1);
        expected->values[ravel(whole, index)] = sample_get(part, i);
    }
}

static const int64_t origin[3] = {0};

static void check_concat(rng *r, dtype t, const int64_t *shape, int axis) {
    const int64_t lengths[] = {shape[axis], 0, 1, 5};
    layout whole = layout_dense(t, 3, shape, NULL);
    whole.shape[axis] += 6;
    answer expected = answer_new(layout_count(&whole));
    sample parts[4];
    int64_t starts[3] = {0};
    for (int i = 0; i < 4; i++) {
        parts[i] = resized_sample(r, t, shape, axis, lengths[i]);
        place_part(&expected, &whole, &parts[i], starts, axis, 1);
        starts[axis] += lengths[i];
    }
    check_kernel(OPERATION(OP_CONCAT, 4, axis), parts, expected);
    samples_free(parts, 4);
}

static void concat_joins_parts_of_any_length(void **state) {
    (void)state;
    for_each_axis_case(check_concat);
}

static void check_pad(rng *r, dtype t, const int64_t *shape, int axis) {
    sample x[] = {resized_sample(r, t, shape, axis, t == RUSH_I8 ? 0 : shape[axis]),
                  sample_from(t, SCALAR, (double[]){1})};
    layout whole = x[0].tensor.layout;
    int64_t before[3];
    int64_t after[3];
    for (int k = 0; k < 3; k++) {
        before[k] = rng_int(r, 0, 2);
        after[k] = rng_int(r, 0, 2);
        whole.shape[k] += before[k] + after[k];
    }
    answer expected = answer_new(layout_count(&whole));
    for (int64_t i = 0; i < expected.count; i++)
        expected.values[i] = 1;
    place_part(&expected, &whole, &x[0], before, axis, 1);
    check_kernel(
        OPERATION(OP_PAD, 2, before[0], after[0], before[1], after[1], before[2], after[2]), x,
        expected);
    samples_free(x, 2);
}

static void pad_fills_every_border(void **state) {
    (void)state;
    for_each_axis_case(check_pad);
}

static void check_update(rng *r, dtype t, const int64_t *shape, int axis) {
    int64_t starts[3] = {0};
    starts[axis] = rng_int(r, 0, shape[axis] / 2);
    int64_t every = rng_int(r, 1, 3);
    int64_t length = (shape[axis] - starts[axis]) / every;
    sample x[] = {resized_sample(r, t, shape, axis, shape[axis]),
                  resized_sample(r, t, shape, axis, length)};
    answer expected = answer_new(sample_count(&x[0]));
    place_part(&expected, &x[0].tensor.layout, &x[0], origin, axis, 1);
    place_part(&expected, &x[0].tensor.layout, &x[1], starts, axis, every);
    check_kernel(OPERATION(OP_UPDATE, 2, axis, starts[axis], every), x, expected);
    samples_free(x, 2);
}

static void update_replaces_a_strided_slice(void **state) {
    (void)state;
    for_each_axis_case(check_update);
}

static void check_take(rng *r, dtype t, const int64_t *shape, int axis) {
    int64_t rows = rng_int(r, 1, 9);
    sample x[] = {
        resized_sample(r, t, shape, axis, shape[axis]),
        sample_random(r, RUSH_I64, SHAPE(rows, 5), any_placement(r), 0, (double)shape[axis] - 1)};
    layout result = x[0].tensor.layout;
    result.shape[axis] = rows * 5;
    answer expected = answer_new(layout_count(&result));
    for (int64_t i = 0; i < expected.count; i++) {
        int64_t index[3];
        unravel(&result, i, index);
        index[axis] = (int64_t)sample_get(&x[1], index[axis]);
        expected.values[i] = sample_get(&x[0], ravel(&x[0].tensor.layout, index));
    }
    check_kernel(OPERATION(OP_TAKE, 2, axis), x, expected);
    samples_free(x, 2);
}

static void take_copies_whole_slices(void **state) {
    (void)state;
    for_each_axis_case(check_take);
}

/* Sometimes the same along every other axis, as index_add's are. */
static sample indices_for(rng *r, const int64_t *shape, int axis) {
    int64_t resized[3] = {shape[0], shape[1], shape[2]};
    resized[axis] = shape[axis] + 2;
    sample indices =
        sample_random(r, RUSH_I64, 3, resized, any_placement(r), 0, (double)shape[axis] - 1);
    bool expanded = rng_int(r, 0, 2) == 0;
    for (int k = 0; k < 3; k++)
        if (expanded && k != axis)
            indices.tensor.layout.strides[k] = 0;
    return indices;
}

/* The position in `x` that the index at position `i` names. */
static int64_t indexed(const sample *x, const sample *indices, int64_t i, int axis) {
    int64_t index[3];
    unravel(&indices->tensor.layout, i, index);
    index[axis] = (int64_t)sample_get(indices, i);
    return ravel(&x->tensor.layout, index);
}

static void check_gather(rng *r, dtype t, const int64_t *shape, int axis) {
    sample x[] = {resized_sample(r, t, shape, axis, shape[axis]), indices_for(r, shape, axis)};
    answer expected = answer_new(sample_count(&x[1]));
    for (int64_t i = 0; i < expected.count; i++)
        expected.values[i] = sample_get(&x[0], indexed(&x[0], &x[1], i, axis));
    check_kernel(OPERATION(OP_GATHER, 2, axis), x, expected);
    samples_free(x, 2);
}

static void gather_follows_each_index(void **state) {
    (void)state;
    for_each_axis_case(check_gather);
}

static void check_scatter(rng *r, dtype t, const int64_t *shape, int axis) {
    sample x[] = {resized_sample(r, t, shape, axis, shape[axis]),
                  indices_for(r, shape, axis),
                  {.block = NULL}};
    x[2] = sample_whole(r, t, 3, x[1].tensor.layout.shape, any_placement(r), 2);
    for (scatter_mode mode = SCATTER_SET; mode <= SCATTER_MAX; mode++) {
        if (t == RUSH_BOOL && (mode == SCATTER_ADD || mode == SCATTER_MUL))
            continue;
        answer expected = answer_new(sample_count(&x[0]));
        place_part(&expected, &x[0].tensor.layout, &x[0], origin, axis, 1);
        for (int64_t i = 0; i < sample_count(&x[1]); i++) {
            double *to = &expected.values[indexed(&x[0], &x[1], i, axis)];
            double update = sample_get(&x[2], i);
            const double results[] = {update, *to + update, *to * update, fmin(*to, update),
                                      fmax(*to, update)};
            *to = held_as(t, results[mode]);
        }
        check_kernel(OPERATION(OP_SCATTER, 3, axis, mode), x, expected);
    }
    samples_free(x, 3);
}

static void scatter_applies_updates_in_index_order(void **state) {
    (void)state;
    for_each_axis_case(check_scatter);
}

static void whole_rows_are_added_where_their_one_index_says(void **state) {
    (void)state;
    enum { ROWS = 11, UPDATES = 700 };
    static const int64_t widths[] = {15, 16, 100, 300};
    rng r = {12};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        const int64_t width = widths[i];
        sample x[] = {sample_whole(&r, RUSH_F32, SHAPE(ROWS, width), PLACE_DENSE, 9),
                      sample_random(&r, RUSH_I64, SHAPE(UPDATES, 1), PLACE_DENSE, 0, ROWS - 1),
                      sample_whole(&r, RUSH_F32, SHAPE(UPDATES, width), PLACE_UNALIGNED, 9)};
        x[1].tensor.layout = layout_broadcast(&x[1].tensor.layout, SHAPE(UPDATES, width));
        answer expected = answer_new(ROWS * width);
        place_part(&expected, &x[0].tensor.layout, &x[0], origin, 0, 1);
        for (int64_t k = 0; k < UPDATES * width; k++)
            expected.values[indexed(&x[0], &x[1], k, 0)] += sample_get(&x[2], k);
        check_kernel(OPERATION(OP_SCATTER, 3, 0, SCATTER_ADD), x, expected);
        samples_free(x, 3);
    }
}

static void the_first_bad_index_is_named_with_its_size(void **state) {
    (void)state;
    enum { COUNT = 9000 };
    sample x[] = {sample_zeros(RUSH_F32, SHAPE(7), PLACE_DENSE),
                  sample_zeros(RUSH_I64, SHAPE(COUNT), PLACE_DENSE),
                  sample_zeros(RUSH_F32, SHAPE(COUNT), PLACE_DENSE)};
    const char *const messages[] = {"index 7 is out of range for size 7",
                                    "index -8 is out of range for size 7"};
    sample_set(&x[1], COUNT - 1, 99);
    for (int i = 0; i < 2; i++) {
        sample_set(&x[1], COUNT / 3, i == 0 ? 7 : -8);
        check_kernel_fails(OPERATION(OP_TAKE, 2, 0), x, RUSH_INDEX_ERROR, messages[i]);
        check_kernel_fails(OPERATION(OP_GATHER, 2, 0), x, RUSH_INDEX_ERROR, messages[i]);
        check_kernel_fails(OPERATION(OP_SCATTER, 3, 0, SCATTER_ADD), x, RUSH_INDEX_ERROR,
                           messages[i]);
        check_kernel_fails(OPERATION(OP_WRAP_INDEX, 1, 7), &x[1], RUSH_INDEX_ERROR, messages[i]);
    }
    sample_free(&x[0]);
    x[0] = sample_zeros(RUSH_F32, SHAPE(0), PLACE_DENSE);
    check_kernel_fails(OPERATION(OP_TAKE, 2, 0), x, RUSH_INDEX_ERROR, "for size 0");
    samples_free(x, 3);
}

static void negative_indices_wrap(void **state) {
    (void)state;
    rng r = {2};
    for (placement place = 0; place < PLACE_COUNT; place++) {
        sample x = sample_random(&r, RUSH_I64, SHAPE(90, 101), place, -7, 6);
        answer expected = answer_new(sample_count(&x));
        for (int64_t i = 0; i < expected.count; i++)
            expected.values[i] = fmod(sample_get(&x, i) + 7, 7);
        check_kernel(OPERATION(OP_WRAP_INDEX, 1, 7), &x, expected);
        sample_free(&x);
    }
}

static void each_row_of_indices_is_held_to_its_own_size(void **state) {
    (void)state;
    sample x[] = {sample_from(RUSH_I64, SHAPE(2, 2), (double[]){1, -2, -1, 4}),
                  sample_from(RUSH_I64, SHAPE(2), (double[]){2, 5})};
    sample y;
    assert_ok(run_operation(next_backend(NULL), 1, OPERATION(OP_CHECK_INDEX, 2, 1), x, &y));
    assert_close(&y, ((double[]){1, 0, 4, 4}), 0, 0, "wrapped");
    sample_free(&y);
    check_kernel_fails(OPERATION(OP_CHECK_INDEX, 2, 0), x, RUSH_INDEX_ERROR,
                       "index -2 is out of range for size 2");
    sample_set(&x[0], 0, 2);
    check_kernel_fails(OPERATION(OP_CHECK_INDEX, 2, 1), x, RUSH_INDEX_ERROR,
                       "index 2 is out of range for size 2");
    samples_free(x, 2);
}

static void nonzero_lists_positions_and_then_zeros(void **state) {
    (void)state;
    rng r = {3};
    for (int trial = 0; trial < 24; trial++) {
        sample x = sample_whole(&r, RUSH_BOOL, SHAPE(trial % 6, 11), any_placement(&r), 1);
        answer expected = answer_new(rng_int(&r, 1, 30));
        int64_t found = 0;
        for (int64_t i = 0; i < sample_count(&x) && found < expected.count; i++)
            if (sample_get(&x, i) != 0)
                expected.values[found++] = (double)i;
        check_kernel(OPERATION(OP_NONZERO, 1, expected.count), &x, expected);
        sample_free(&x);
    }
}

static void iota_counts_by_its_step(void **state) {
    (void)state;
    static const int64_t lengths[] = {0, 1, 20001};
    for (int k = 0; k < COUNT_OF(lengths); k++) {
        answer expected = answer_new(lengths[k]);
        for (int64_t i = 0; i < expected.count; i++)
            expected.values[i] = 5 - 3 * (double)i;
        check_kernel(OPERATION(OP_IOTA, 0, lengths[k], 5, -3), NULL, expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(concat_joins_parts_of_any_length),
        cmocka_unit_test(pad_fills_every_border),
        cmocka_unit_test(update_replaces_a_strided_slice),
        cmocka_unit_test(take_copies_whole_slices),
        cmocka_unit_test(gather_follows_each_index),
        cmocka_unit_test(scatter_applies_updates_in_index_order),
        cmocka_unit_test(whole_rows_are_added_where_their_one_index_says),
        cmocka_unit_test(the_first_bad_index_is_named_with_its_size),
        cmocka_unit_test(negative_indices_wrap),
        cmocka_unit_test(each_row_of_indices_is_held_to_its_own_size),
        cmocka_unit_test(nonzero_lists_positions_and_then_zeros),
        cmocka_unit_test(iota_counts_by_its_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
