/* The operators that number, reduce, scan and sort the rows of segments. */
#include "derivative_check.h"
#include "kernel_check.h"

#include <math.h>
#include <stdio.h>

typedef struct lengths {
    int count;
    const int64_t *of;
} lengths;

/* No segment, empty ones at both ends, one that is cut into pieces, and many for each task. */
static const lengths cuts[] = {{0, NULL},
                               {SHAPE(0, 0)},
                               {SHAPE(0, 1, 5, 0, 0, 17, 2, 0)},
                               {SHAPE(3, 1100, 0, 513, 512, 40, 1)}};

static sample offsets_of(lengths cut, placement place) {
    sample offsets = sample_zeros(RUSH_I64, SHAPE(cut.count + 1), place);
    for (int s = 0; s < cut.count; s++)
        sample_set(&offsets, s + 1, sample_get(&offsets, s) + (double)cut.of[s]);
    return offsets;
}

static int64_t offset_at(const sample *offsets, int64_t s) {
    return (int64_t)sample_get(offsets, s);
}

/* The operands x [rows, width] and offsets. Factors are 1 or -1, so that products are exact. */
static void draw_operands(rng *r, dtype t, lengths cut, int64_t width, bool factors, sample *x) {
    x[1] = offsets_of(cut, any_placement(r));
    x[0] = sample_whole(r, t, SHAPE(offset_at(&x[1], cut.count), width), any_placement(r), 3);
    for (int64_t i = 0; factors && i < sample_count(x); i++)
        sample_set(x, i, t != RUSH_U8 && sample_get(x, i) < 0 ? -1 : 1);
}

static double combine(scatter_mode mode, double a, double b) {
    if (mode == SCATTER_ADD || mode == SCATTER_MUL)
        return mode == SCATTER_ADD ? a + b : a * b;
    return isnan(a) || (mode == SCATTER_MIN ? a < b : a > b) ? a : b;
}

static double identity_of(scatter_mode mode, dtype t) {
    if (mode == SCATTER_ADD || mode == SCATTER_MUL)
        return mode == SCATTER_MUL;
    if (t == RUSH_BOOL || t == RUSH_U8)
        return mode == SCATTER_MAX ? 0 : t == RUSH_BOOL ? 1 : 255;
    const double bound = dtype_is_float(t) ? INFINITY : ldexp(1, 8 * (int)dtype_size(t) - 1);
    return mode == SCATTER_MAX ? -bound : bound - 1;
}

static void check_reduce(rng *r, dtype t, lengths cut, int64_t width, scatter_mode mode) {
    sample x[2];
    draw_operands(r, t, cut, width, mode == SCATTER_MUL, x);
    if (dtype_is_float(t) && sample_count(x) > 0)
        sample_set(x, sample_count(x) / 2, NAN);
    answer expected = answer_new(cut.count * width);
    for (int64_t i = 0; i < expected.count; i++) {
        double total = identity_of(mode, t);
        const int64_t first = offset_at(&x[1], i / width);
        for (int64_t row = first; row < first + cut.of[i / width]; row++)
            total = combine(mode, total, sample_get(x, row * width + i % width));
        expected.values[i] = cut.of[i / width] > 0 ? held_as(t, total) : total;
    }
    check_kernel(OPERATION(OP_SEGMENT_REDUCE, 2, mode), x, expected);
    samples_free(x, 2);
}

static void reductions_match_a_loop_in_every_dtype(void **state) {
    (void)state;
    rng r = {1};
    for (scatter_mode mode = SCATTER_ADD; mode <= SCATTER_MAX; mode++) {
        for (dtype t = mode < SCATTER_MIN ? RUSH_BOOL + 1 : RUSH_BOOL; (int)t < DTYPE_COUNT; t++)
            for (int i = 0; i < COUNT_OF(cuts); i++)
                check_reduce(&r, t, cuts[i], 1 + (i + t) % 3, mode);
        check_reduce(&r, RUSH_F32, cuts[3], 43, mode);
        check_reduce(&r, RUSH_F32, (lengths){SHAPE(33, 0, 70, 32)}, 300, mode);
        check_reduce(&r, RUSH_F32, (lengths){SHAPE(5, 8193, 30000, 8192)}, 1, mode);
    }
}

static void a_long_sum_keeps_its_digits(void **state) {
    (void)state;
    enum { ROWS = 1 << 18 };
    sample x[] = {sample_zeros(RUSH_F32, SHAPE(ROWS, 2), PLACE_DENSE),
                  offsets_of((lengths){SHAPE(ROWS)}, PLACE_DENSE)};
    float *data = x[0].tensor.data;
    for (int i = 0; i < 2 * ROWS; i++)
        data[i] = 0.1F;
    answer expected = answer_new(2);
    expected.values[0] = expected.values[1] = ROWS * (double)0.1F;
    expected.relative = 8 * dtype_epsilon(RUSH_F32);
    check_kernel(OPERATION(OP_SEGMENT_REDUCE, 2, SCATTER_ADD), x, expected);
    samples_free(x, 2);
}

static void check_scan(rng *r, dtype t, lengths cut, int64_t width, scatter_mode mode,
                       bool reverse) {
    sample x[2];
    draw_operands(r, t, cut, width, mode == SCATTER_MUL, x);
    answer expected = answer_new(sample_count(x));
    for (int64_t i = 0; i < cut.count * width; i++) {
        const int64_t length = cut.of[i / width];
        double total = identity_of(mode, t);
        for (int64_t k = 0; k < length; k++) {
            const int64_t row = offset_at(&x[1], i / width) + (reverse ? length - 1 - k : k);
            total = combine(mode, total, sample_get(x, row * width + i % width));
            expected.values[row * width + i % width] = held_as(t, total);
        }
    }
    check_kernel(OPERATION(OP_SEGMENT_SCAN, 2, mode, reverse), x, expected);
    samples_free(x, 2);
}

static void scans_start_again_in_each_segment(void **state) {
    (void)state;
    rng r = {2};
    for (int kind = 0; kind < 4; kind++) {
        const scatter_mode mode = kind < 2 ? SCATTER_ADD : SCATTER_MUL;
        for (dtype t = RUSH_BOOL + 1; (int)t < DTYPE_COUNT; t++)
            check_scan(&r, t, cuts[2], 1 + (kind + t) % 3, mode, kind % 2);
        check_scan(&r, RUSH_F32, cuts[3], 5, mode, kind % 2);
        check_scan(&r, RUSH_F32, cuts[2], 270, mode, kind % 2);
    }
}

/* NaN is the largest. */
static bool is_less(double a, double b) {
    return !isnan(a) && (isnan(b) || a < b);
}

static void check_sort(rng *r, dtype t, lengths cut, int64_t width, bool descending) {
    sample x[2];
    draw_operands(r, t, cut, width, false, x);
    for (int64_t i = 0; dtype_is_float(t) && i < sample_count(x); i += 7)
        sample_set(x, i, NAN);
    answer expected = answer_new(sample_count(x));
    for (int64_t i = 0; i < cut.count * width; i++) {
        const int64_t first = offset_at(&x[1], i / width) * width + i % width;
        for (int64_t own = 0; own < cut.of[i / width]; own++) {
            int64_t before = 0;
            for (int64_t other = 0; other < cut.of[i / width]; other++) {
                const double a = sample_get(x, first + (descending ? own : other) * width);
                const double b = sample_get(x, first + (descending ? other : own) * width);
                before += is_less(a, b) || (!is_less(b, a) && other < own);
            }
            expected.values[first + before * width] = (double)own;
        }
    }
    check_kernel(OPERATION(OP_SEGMENT_ARGSORT, 2, descending), x, expected);
    samples_free(x, 2);
}

static void sorts_are_stable_within_each_segment(void **state) {
    (void)state;
    rng r = {3};
    for (int descending = 0; descending < 2; descending++) {
        for (dtype t = RUSH_BOOL; (int)t < DTYPE_COUNT; t++)
            check_sort(&r, t, cuts[2], 1 + t % 3, descending);
        check_sort(&r, RUSH_F32, (lengths){SHAPE(90, 0, 1, 130, 60, 9)}, 2, descending);
    }
}

static void each_row_gets_the_number_of_its_segment(void **state) {
    (void)state;
    const lengths cut = {SHAPE(0, 2, 0, 0, 30000, 1, 9000, 0)};
    sample offsets = offsets_of(cut, PLACE_STRIDED);
    answer expected = answer_new(offset_at(&offsets, cut.count));
    for (int s = 0; s < cut.count; s++)
        for (int64_t row = 0; row < cut.of[s]; row++)
            expected.values[offset_at(&offsets, s) + row] = s;
    check_kernel(OPERATION(OP_SEGMENT_IDS, 1, expected.count), &offsets, expected);
    sample_free(&offsets);
}

static void bad_offsets_fail_the_run(void **state) {
    (void)state;
    static const struct {
        double offsets[4];
        const char *words;
    } cases[] = {{{1, 2, 3, 6}, "offset 0 is 1"},
                 {{-1, 2, 3, 6}, "offset 0 is -1"},
                 {{0, 4, 3, 6}, "offset 2 is 3"},
                 {{0, 0x1p62, -0x1p63, 6}, "offset 2 is -9"},
                 {{0, 2, 3, 5}, "from 0 to 6, but offset 3 is 5"},
                 {{0, 2, 3, 1e12}, "offset 3 is 1000000000000"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        sample x[] = {sample_zeros(RUSH_F32, SHAPE(6, 2), PLACE_DENSE),
                      sample_from(RUSH_I64, SHAPE(4), cases[i].offsets)};
        const char *words = cases[i].words;
        check_kernel_fails(OPERATION(OP_SEGMENT_IDS, 1, 6), &x[1], RUSH_INDEX_ERROR, words);
        check_kernel_fails(OPERATION(OP_SEGMENT_REDUCE, 2, SCATTER_MAX), x, RUSH_INDEX_ERROR,
                           words);
        check_kernel_fails(OPERATION(OP_SEGMENT_SCAN, 2, SCATTER_ADD, 1), x, RUSH_INDEX_ERROR,
                           words);
        check_kernel_fails(OPERATION(OP_SEGMENT_ARGSORT, 2, 0), x, RUSH_INDEX_ERROR, words);
        samples_free(x, 2);
    }
}

static void three_orders_of_gradients_match_finite_differences(void **state) {
    (void)state;
    static const char *const calls[] = {
        "reduce(%x, %offsets; add)",       "reduce(%sparse, %offsets; mul)",
        "scan(%x, %offsets; add, 0)",      "scan(%x, %offsets; add, 1)",
        "scan(%sparse, %offsets; mul, 0)", "scan(%sparse, %offsets; mul, 1)",
        "reduce(%x, %offsets; min)",       "reduce(%x, %offsets; max)"};
    for (int i = 0; i < COUNT_OF(calls); i++) {
        char source[512];
        /* The sigmoid makes an empty segment's infinity finite, and keeps every order from zero. */
        (void)snprintf(source, sizeof source,
                       "%%x = input f64[8, 2]\n%%sparse = input f64[8, 2]\n"
                       "%%offsets = constant i64[6] [0, 3, 3, 4, 8, 8]\n"
                       "%%y = segment_%s\n%%z = sigmoid(%%y)\noutput %%z\n",
                       calls[i]);
        check_derivatives(source, 3);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reductions_match_a_loop_in_every_dtype),
        cmocka_unit_test(a_long_sum_keeps_its_digits),
        cmocka_unit_test(scans_start_again_in_each_segment),
        cmocka_unit_test(sorts_are_stable_within_each_segment),
        cmocka_unit_test(each_row_gets_the_number_of_its_segment),
        cmocka_unit_test(bad_offsets_fail_the_run),
        cmocka_unit_test(three_orders_of_gradients_match_finite_differences),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
