/* Reductions, scans and sorting, against loops in doubles. */
#include "kernel_check.h"

#include <math.h>
#include <stdlib.h>

static double combine(opcode op, double a, double b) {
    if (op == OP_SUM || op == OP_CUMSUM)
        return a + b;
    if (op == OP_PROD || op == OP_CUMPROD)
        return a * b;
    if (isnan(a) || isnan(b))
        return NAN;
    return op == OP_AMAX ? fmax(a, b) : fmin(a, b);
}

static double identity(opcode op, dtype t) {
    static const double least[] = {0, 0, INT8_MIN, INT16_MIN, INT32_MIN, -0x1p63};
    static const double greatest[] = {1, UINT8_MAX, INT8_MAX, INT16_MAX, INT32_MAX, 0x1p63};
    if (op == OP_AMAX)
        return dtype_is_float(t) ? -INFINITY : least[t];
    if (op == OP_AMIN)
        return dtype_is_float(t) ? INFINITY : greatest[t];
    return op == OP_PROD;
}

/* Reduces the axes whose bits are set. */
static void check_reduction(opcode op, const sample *x, unsigned chosen, double relative) {
    layout kept = x->tensor.layout;
    dim axes[RANK_MAX];
    int count = 0;
    for (int axis = 0; axis < kept.rank; axis++) {
        if (chosen >> axis & 1U) {
            axes[count++] = axis;
            kept.shape[axis] = 1;
        }
    }
    answer expected = answer_new(layout_count(&kept));
    expected.relative = relative;
    for (int64_t i = 0; i < expected.count; i++)
        expected.values[i] = identity(op, kept.dtype);
    for (int64_t i = 0; i < sample_count(x); i++) {
        int64_t index[RANK_MAX];
        unravel(&x->tensor.layout, i, index);
        double *total = &expected.values[ravel(&kept, index)];
        *total = combine(op, *total, sample_get(x, i));
    }
    for (int64_t i = 0; i < expected.count && (op == OP_SUM || op == OP_PROD); i++)
        expected.values[i] = held_as(kept.dtype, expected.values[i]);
    check_kernel(&(operation){.op = op, .operand_count = 1, .attr_count = count, .attrs = axes}, x,
                 expected);
}

/* Values whose sums and products are exact in any order. */
static sample exact_sample(rng *r, opcode op, dtype t, int rank, const int64_t *shape) {
    sample x = sample_whole(r, t, rank, shape, any_placement(r), 100);
    int64_t count = sample_count(&x);
    for (int64_t i = 0; (op == OP_PROD || op == OP_CUMPROD) && i < count; i++)
        sample_set(&x, i, rng_int(r, 0, count) < 6 ? 2 : t != RUSH_U8 && rng_int(r, 0, 1) ? -1 : 1);
    return x;
}

static void reductions_take_any_axes_and_dtype(void **state) {
    (void)state;
    rng r = {1};
    for (opcode op = OP_SUM; op <= OP_AMIN; op++) {
        for (dtype t = op >= OP_AMAX ? RUSH_BOOL : RUSH_U8; (int)t < DTYPE_COUNT; t++) {
            for (unsigned chosen = 1; chosen < 16; chosen++) {
                sample x =
                    exact_sample(&r, op, t, SHAPE(3, rng_int(&r, 1, 2), 5, rng_int(&r, 1, 9)));
                check_reduction(op, &x, chosen, 0);
                sample_free(&x);
            }
        }
    }
}

static void reductions_are_right_around_vector_and_piece_sizes(void **state) {
    (void)state;
    static const int64_t large[][2] = {{513, 33}, {2, 8193}, {40, 513}, {1, 70000}};
    rng r = {2};
    for (opcode op = OP_SUM; op <= OP_AMIN; op++) {
        for (int i = 0; i < edge_length_count + COUNT_OF(large); i++) {
            bool edge = i < edge_length_count;
            const int64_t small[] = {15 + i % 3, edge ? edge_lengths[i] : 0};
            sample x =
                exact_sample(&r, op, RUSH_F32, 2, edge ? small : large[i - edge_length_count]);
            for (unsigned chosen = 1; chosen < 4; chosen++)
                check_reduction(op, &x, chosen, 0);
            sample_free(&x);
        }
    }
}

static void an_empty_reduction_gives_the_identity(void **state) {
    (void)state;
    for (opcode op = OP_SUM; op <= OP_AMIN; op++) {
        for (dtype t = op >= OP_AMAX ? RUSH_BOOL : RUSH_U8; (int)t < DTYPE_COUNT; t++) {
            sample x = sample_zeros(t, SHAPE(3, 0), PLACE_DENSE);
            check_reduction(op, &x, 2, 0);
            sample_free(&x);
        }
    }
}

static void long_sums_do_not_drift(void **state) {
    (void)state;
    sample x = sample_zeros(RUSH_F32, SHAPE(200000, 2), PLACE_DENSE);
    for (int64_t i = 0; i < 400000; i++)
        sample_set(&x, i, 0.1);
    check_reduction(OP_SUM, &x, 1, 1e-6);
    check_reduction(OP_SUM, &x, 3, 1e-6);
    sample_free(&x);
}

static void check_arg_reduction(opcode op, const sample *x, int axis) {
    layout kept = x->tensor.layout;
    kept.shape[axis] = 1;
    answer expected = answer_new(layout_count(&kept));
    for (int64_t i = 0; i < expected.count; i++) {
        int64_t index[RANK_MAX];
        unravel(&kept, i, index);
        double best = sample_get(x, ravel(&x->tensor.layout, index));
        while (++index[axis] < x->tensor.layout.shape[axis] && !isnan(best)) {
            double next = sample_get(x, ravel(&x->tensor.layout, index));
            if (isnan(next) || (op == OP_ARGMAX ? next > best : next < best)) {
                best = next;
                expected.values[i] = (double)index[axis];
            }
        }
    }
    check_kernel(OPERATION(op, 1, axis), x, expected);
}

static void sprinkle_specials(rng *r, const sample *x) {
    static const double special[] = {NAN, NAN, -NAN, INFINITY, -INFINITY, -0.0};
    for (int i = 0; dtype_is_float(x->tensor.layout.dtype) && i < COUNT_OF(special); i++)
        sample_set(x, rng_int(r, 0, sample_count(x) - 1), special[i]);
}

static void nan_wins_and_ties_go_to_the_first(void **state) {
    (void)state;
    rng r = {3};
    for (int trial = 0; trial < edge_length_count + DTYPE_COUNT; trial++) {
        bool edge = trial < edge_length_count;
        dtype t = edge ? RUSH_F32 : (dtype)(trial - edge_length_count);
        sample x =
            sample_whole(&r, t, SHAPE(9, edge ? edge_lengths[trial] : 1500), any_placement(&r), 20);
        sprinkle_specials(&r, &x);
        for (int axis = 0; axis < 2; axis++) {
            check_arg_reduction(OP_ARGMAX, &x, axis);
            check_arg_reduction(OP_ARGMIN, &x, axis);
            for (opcode op = edge ? OP_SUM : OP_AMAX; op <= OP_AMIN; op++)
                if (op != OP_PROD)
                    check_reduction(op, &x, 1U << axis, 0);
        }
        sample_free(&x);
    }
}

static void check_scan(opcode op, const sample *x, int axis) {
    const layout *l = &x->tensor.layout;
    answer expected = answer_new(sample_count(x));
    for (int64_t i = 0; i < expected.count; i++) {
        int64_t index[RANK_MAX];
        unravel(l, i, index);
        expected.values[i] = sample_get(x, i);
        if (index[axis]-- > 0)
            expected.values[i] = combine(op, expected.values[ravel(l, index)], expected.values[i]);
    }
    for (int64_t i = 0; i < expected.count; i++)
        expected.values[i] = held_as(l->dtype, expected.values[i]);
    check_kernel(OPERATION(op, 1, axis), x, expected);
}

static void scans_take_any_axis_and_dtype(void **state) {
    (void)state;
    rng r = {4};
    for (opcode op = OP_CUMSUM; op <= OP_CUMPROD; op++) {
        for (dtype t = RUSH_U8; (int)t < DTYPE_COUNT; t++) {
            for (int axis = 0; axis < 3; axis++) {
                sample x = exact_sample(&r, op, t, SHAPE(4, 7, t == RUSH_F32 ? 257 : 5));
                check_scan(op, &x, axis);
                sample_free(&x);
            }
        }
    }
}

static void float_scans_accumulate_in_doubles(void **state) {
    (void)state;
    rng r = {5};
    sample x = sample_random(&r, RUSH_F32, SHAPE(20000), PLACE_UNALIGNED, 0, 1);
    check_scan(OP_CUMSUM, &x, 0);
    sample_free(&x);
}

static bool sorts_before(double a, double b, bool descending) {
    double low = descending ? b : a;
    double high = descending ? a : b;
    return low < high || (isnan(high) && !isnan(low));
}

/* An element's place is the count of those that must come before it. */
static void check_argsort(const sample *x, int64_t kept, bool descending) {
    int64_t rows = x->tensor.layout.shape[0];
    int64_t length = x->tensor.layout.shape[1];
    double *values = sample_doubles(x);
    answer expected = answer_new(rows * kept);
    for (int64_t row = 0; row < rows; row++) {
        const double *v = values + row * length;
        for (int64_t i = 0; i < length; i++) {
            int64_t place = 0;
            for (int64_t j = 0; j < length; j++)
                place += j < i ? !sorts_before(v[i], v[j], descending)
                               : sorts_before(v[j], v[i], descending);
            if (place < kept)
                expected.values[row * kept + place] = (double)i;
        }
    }
    check_kernel(OPERATION(OP_ARGSORT, 1, kept, descending), x, expected);
    free(values);
}

static void sorting_is_stable_and_puts_nan_last(void **state) {
    (void)state;
    rng r = {6};
    for (int trial = 0; trial < edge_length_count + DTYPE_COUNT; trial++) {
        bool edge = trial < edge_length_count;
        dtype t = edge ? RUSH_F32 : (dtype)(trial - edge_length_count);
        int64_t length = edge ? edge_lengths[trial] : 260;
        sample x = sample_whole(&r, t, SHAPE(6, length), any_placement(&r), 20);
        sprinkle_specials(&r, &x);
        const int64_t kept[] = {1, length / 8, length / 8 + 1, length};
        for (int i = 0; i < 2 * COUNT_OF(kept); i++)
            check_argsort(&x, kept[i / 2], i % 2);
        sample_free(&x);
    }
}

static double covered(const double *box) {
    return fmax(box[2] - box[0], 0) * fmax(box[3] - box[1], 0);
}

/* With whole coordinates this is exact, so an overlap of just a quarter does not suppress. */
static bool overlaps_by_over_a_quarter(const double *a, const double *b) {
    double both[] = {fmax(a[0], b[0]), fmax(a[1], b[1]), fmin(a[2], b[2]), fmin(a[3], b[3])};
    return 4 * covered(both) > covered(a) + covered(b) - covered(both);
}

static void check_nms(rng *r, dtype t, int64_t count, bool grouped) {
    sample operands[] = {sample_whole(r, t, SHAPE(count, 4), any_placement(r), 9),
                         sample_whole(r, RUSH_I64, SHAPE(count), any_placement(r), 1)};
    double *boxes = sample_doubles(&operands[0]);
    double *groups = sample_doubles(&operands[1]);
    answer expected = answer_new(count);
    for (int64_t i = 0; i < count; i++) {
        bool kept = true;
        for (int64_t j = i - 1; j >= 0 && (!grouped || groups[j] == groups[i]); j--)
            if (expected.values[j] && overlaps_by_over_a_quarter(&boxes[4 * i], &boxes[4 * j]))
                kept = false;
        expected.values[i] = kept;
    }
    check_kernel(&(operation){.op = OP_NMS, .operand_count = 1 + grouped, .reals = {0.25}},
                 operands, expected);
    free(boxes);
    free(groups);
    sample_free(&operands[0]);
    sample_free(&operands[1]);
}

static void a_box_is_suppressed_only_by_kept_ones_of_its_group(void **state) {
    (void)state;
    rng r = {7};
    const dtype dtypes[] = {RUSH_F32, RUSH_F64, RUSH_BF16};
    for (int i = 0; i < edge_length_count; i++)
        for (int k = 0; k < 2 * COUNT_OF(dtypes); k++)
            check_nms(&r, dtypes[k / 2], edge_lengths[i], k % 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reductions_take_any_axes_and_dtype),
        cmocka_unit_test(reductions_are_right_around_vector_and_piece_sizes),
        cmocka_unit_test(an_empty_reduction_gives_the_identity),
        cmocka_unit_test(long_sums_do_not_drift),
        cmocka_unit_test(nan_wins_and_ties_go_to_the_first),
        cmocka_unit_test(scans_take_any_axis_and_dtype),
        cmocka_unit_test(float_scans_accumulate_in_doubles),
        cmocka_unit_test(sorting_is_stable_and_puts_nan_last),
        cmocka_unit_test(a_box_is_suppressed_only_by_kept_ones_of_its_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
