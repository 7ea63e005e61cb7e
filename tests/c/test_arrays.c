/* Lazy arrays in the C interface: operators, evaluation, errors and ownership. */
#include "array_support.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

static rush_array one_to_six(rush_context *c) {
    return array_from(c, RUSH_F32, SHAPE(2, 3), VALUES(1, 2, 3, 4, 5, 6));
}

static rush_array seed(rush_context *c, int number) {
    return rush_scalar(c, RUSH_I64, number);
}

static void arrays_are_made_from_tensors_numbers_and_ranges(void **state) {
    rush_context *c = *state;
    int16_t elements[] = {1, 2, 3, 4, 5, 6};
    rush_tensor backwards = {elements + 2, RUSH_I16, 2, (int64_t[]){3, 2}, (int64_t[]){-1, 3}};
    rush_array x = rush_from_tensor(c, &backwards);
    elements[0] = 99;
    assert_array(x, SHAPE(3, 2), VALUES(3, 6, 2, 5, 1, 4), 0);
    assert_array(rush_full(c, RUSH_BF16, RUSH_SHAPE(1, 2), 1.5), SHAPE(1, 2), VALUES(1.5, 1.5), 0);
    assert_array(rush_full(c, RUSH_U8, 0, NULL, 200), SCALAR, VALUES(200), 0);
    assert_array(rush_full(c, RUSH_F32, RUSH_SHAPE(0, 2), 1), SHAPE(0, 2), VALUES(0), 0);
    assert_array(rush_iota(c, 3), SHAPE(3), VALUES(0, 1, 2), 0);
    assert_true(rush_array_item(rush_scalar(c, RUSH_I64, 0x1p53)) == 0x1p53);
}

static void draws_depend_only_on_their_seeds(void **state) {
    rush_context *c = *state;
    enum { COUNT = 4096 };
    const double *first = array_doubles(rush_normal(seed(c, 1), RUSH_F64, RUSH_SHAPE(COUNT)));
    const double *again = array_doubles(rush_normal(seed(c, 1), RUSH_F64, RUSH_SHAPE(COUNT)));
    const double *other = array_doubles(rush_normal(seed(c, 2), RUSH_F64, RUSH_SHAPE(COUNT)));
    assert_int_equal(compile_count(c), 1);
    const double *flat = array_doubles(rush_uniform(seed(c, 1), RUSH_F64, RUSH_SHAPE(COUNT)));
    assert_memory_equal(first, again, COUNT * sizeof *first);
    double variance = 0;
    double covariance = 0;
    double mean = 0;
    for (int i = 0; i < COUNT; i++) {
        variance += first[i] * first[i] / COUNT;
        covariance += first[i] * other[i] / COUNT;
        mean += flat[i] / COUNT;
        assert_true(flat[i] >= 0 && flat[i] < 1);
    }
    assert_true(fabs(variance - 1) < 0.1 && fabs(covariance) < 0.06 && fabs(mean - 0.5) < 0.02);
}

static void elementwise_operators_broadcast(void **state) {
    rush_context *c = *state;
    rush_array a = array_random(c, 1, SHAPE(2, 1, 4));
    rush_array b = array_random(c, 2, SHAPE(3, 1));
    rush_array ratio = rush_div(rush_mul(a, b), rush_add(b, rush_scalar(c, RUSH_F64, 3)));
    rush_array y = rush_where(rush_binary("lt", a, b), ratio, rush_unary("tanh", rush_sub(a, b)));
    double expected[24];
    for (int i = 0; i < 24; i++) {
        double p = array_doubles(a)[i / 12 * 4 + i % 4];
        double q = array_doubles(b)[i / 4 % 3];
        expected[i] = p < q ? p * q / (q + 3) : tanh(p - q);
    }
    assert_array(y, SHAPE(2, 3, 4), expected, 1e-14);
    assert_array(rush_cast(y, RUSH_F16), SHAPE(2, 3, 4), expected, 1e-3);
}

static void matmul_takes_vectors_and_stacks_as_numpy_does(void **state) {
    rush_context *c = *state;
    rush_array m = one_to_six(c);
    rush_array two = array_from(c, RUSH_F32, SHAPE(2), VALUES(1, 10));
    rush_array three = array_from(c, RUSH_F32, SHAPE(3), VALUES(1, 10, 100));
    rush_array stack = rush_reshape(m, RUSH_SHAPE(3, 2, 1));
    assert_array(rush_matmul(two, m), SHAPE(3), VALUES(41, 52, 63), 0);
    assert_array(rush_matmul(m, three), SHAPE(2), VALUES(321, 654), 0);
    assert_array(rush_matmul(three, three), SCALAR, VALUES(10101), 0);
    assert_array(rush_matmul(two, stack), SHAPE(3, 1), VALUES(21, 43, 65), 0);
    assert_array(rush_matmul(m, rush_transpose(m, 0, 1)), SHAPE(2, 2), VALUES(14, 32, 32, 77), 0);
}

static void reductions_drop_or_keep_their_axes(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    assert_array(rush_sum(x, 0), SHAPE(3), VALUES(5, 7, 9), 0);
    assert_array(rush_mean(x, -1), SHAPE(2), VALUES(2, 5), 0);
    assert_array(rush_mean(x, RUSH_ALL_AXES), SCALAR, VALUES(3.5), 0);
    assert_array(rush_reduce("prod", x, 1, RUSH_REDUCE_KEEP), SHAPE(2, 1), VALUES(6, 120), 0);
    assert_array(rush_sum(rush_scalar(c, RUSH_I8, 7), RUSH_ALL_AXES), SCALAR, VALUES(7), 0);
    rush_array peak = array_from(c, RUSH_F32, SHAPE(2, 3), VALUES(0, 9, 0, 0, 0, 0));
    rush_array place = rush_reduce("argmax", rush_transpose(peak, 0, 1), RUSH_ALL_AXES, 0);
    assert_array(place, SCALAR, VALUES(2), 0);
    rush_array large = rush_full(c, RUSH_F16, RUSH_SHAPE(100000), 3);
    assert_array(rush_mean(large, 0), SCALAR, VALUES(3), 0);
    assert_array(rush_mean(rush_slice(x, 0, 0, 0), 0), SHAPE(3), VALUES(NAN, NAN, NAN), 0);
}

static void elements_move_by_shape_position_and_index(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    rush_array indices = array_from(c, RUSH_I64, SHAPE(2), VALUES(2, 0));
    assert_array(rush_reshape(x, RUSH_SHAPE(-1, 2)), SHAPE(3, 2), VALUES(1, 2, 3, 4, 5, 6), 0);
    assert_array(rush_transpose(x, -1, 0), SHAPE(3, 2), VALUES(1, 4, 2, 5, 3, 6), 0);
    assert_array(rush_slice(x, 1, -2, 2), SHAPE(2, 2), VALUES(2, 3, 5, 6), 0);
    assert_array(rush_slice(x, 0, 0, 2), SHAPE(2, 3), VALUES(1, 2, 3, 4, 5, 6), 0);
    assert_array(rush_take(x, indices, -1), SHAPE(2, 2), VALUES(3, 1, 6, 4), 0);
    assert_array(rush_concat(ARRAYS(rush_slice(x, 1, 2, 1), x), -1), SHAPE(2, 4),
                 VALUES(3, 1, 2, 3, 6, 4, 5, 6), 0);
}

static void apply_takes_attributes_and_reals(void **state) {
    rush_context *c = *state;
    rush_array x = array_from(c, RUSH_F32, SHAPE(2), VALUES(3, 4));
    rush_array_operation norm = {"rms_norm", ARRAYS(x, x), .reals = VALUES(3.5), .real_count = 1};
    assert_array(rush_apply(c, &norm), SHAPE(2), VALUES(2.25, 4), 1e-6);
    rush_array_operation flip = {"slice", ARRAYS(x), (rush_size[]){0, 1, 2, -1}, 4, NULL, 0};
    assert_array(rush_apply(c, &flip), SHAPE(2), VALUES(4, 3), 0);

    rush_array zeros = rush_full(c, RUSH_F32, RUSH_SHAPE(5), 0);
    assert_ok(rush_evaluate(c, &zeros, 1));
    int64_t compiles = compile_count(c);
    for (int start = 0; start < 3; start++) {
        rush_array_operation put = {"update", ARRAYS(zeros, x), (rush_size[]){0, start, 2}, 3, NULL,
                                    0};
        double expected[5] = {0};
        expected[start] = 3;
        expected[start + 2] = 4;
        assert_array(rush_apply(c, &put), SHAPE(5), expected, 0);
    }
    assert_int_equal(compile_count(c), compiles + 1);
}

/* More of them than are remembered, so that some take each other's places. */
static void calls_that_differ_in_one_detail_stay_apart(void **state) {
    rush_context *c = *state;
    rush_array x = array_from(c, RUSH_F64, SHAPE(1), VALUES(3));
    rush_array y = array_from(c, RUSH_F64, SHAPE(1), VALUES(5));
    assert_array(rush_concat(ARRAYS(rush_sub(x, x), rush_sub(x, y), rush_sub(y, x)), 0), SHAPE(3),
                 VALUES(0, -2, 2), 0);
    for (int i = 0; i < 2; i++) {
        rush_array_operation norm = {"rms_norm", ARRAYS(x, y), NULL, 0, VALUES(16.0 * i), 1};
        assert_array(rush_apply(c, &norm), SHAPE(1), VALUES(5 - 2 * i), 1e-14);
    }
    uint64_t mark = rush_context_mark(c);
    for (int i = 0; i < 3000; i++) {
        rush_array range = rush_iota(c, i % 1500);
        assert_int_equal(rush_array_spec(rush_add(range, range)).shape[0], i % 1500);
        rush_context_release(c, mark, NULL, 0);
    }
}

static void nothing_runs_until_a_value_is_needed(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    rush_array y = rush_sum(rush_unary("sqrt", rush_mul(x, x)), 1);
    rush_take(x, seed(c, 99), 0);
    rush_spec spec = rush_array_spec(y);
    assert_true(spec.dtype == RUSH_F32 && spec.rank == 1 && spec.shape[0] == 2);

    char *printed = NULL;
    assert_ok(rush_print_pending(c, &y, 1, 0, &printed));
    assert_true(strstr(printed, "sqrt(") && !strstr(printed, "take("));
    rush_text_destroy(printed);
    assert_ok(rush_print_pending(c, &y, 1, RUSH_PRINT_DOT, &printed));
    assert_non_null(strstr(printed, "digraph"));
    rush_text_destroy(printed);
    assert_int_equal(rush_context_counter(c, "runs"), 0);

    assert_array(y, SHAPE(2), VALUES(6, 15), 0);
    assert_array(y, SHAPE(2), VALUES(6, 15), 0);
    assert_int_equal(rush_context_counter(c, "runs"), 1);
}

static void a_loop_that_never_evaluates_is_flushed(void **state) {
    rush_context *c = *state;
    enum { STEPS = 20000 };
    rush_array x = rush_scalar(c, RUSH_F64, 0);
    uint64_t mark = rush_context_mark(c);
    for (int turn = 0; turn < STEPS; turn++) {
        x = rush_add(x, rush_scalar(c, RUSH_F64, turn));
        rush_context_release(c, mark, &x, 1);
    }
    assert_true(rush_context_counter(c, "runs") > 0);
    assert_true(rush_array_item(x) == STEPS * (STEPS - 1.0) / 2);
}

static void a_wrong_call_fails_at_once_and_says_why(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    rush_array integers = rush_iota(c, 3);
    assert_refused(c, rush_matmul(x, x), RUSH_INVALID, "f32[2, 3], f32[2, 3]");
    assert_refused(c, rush_matmul(rush_scalar(c, RUSH_F32, 1), x), RUSH_INVALID, "matmul");
    assert_refused(c, rush_add(x, integers), RUSH_INVALID, "add: the dtypes differ");
    assert_refused(c, rush_sum(x, 2), RUSH_INVALID, "sum: f32[2, 3] has no axis 2");
    assert_refused(c, rush_transpose(x, 0, -3), RUSH_INVALID, "has no axis -3");
    assert_refused(c, rush_mean(integers, 0), RUSH_INVALID, "not defined for i64");
    assert_refused(c, rush_reduce("add", x, 0, 0), RUSH_INVALID, "no reduction is named 'add'");
    assert_refused(c, rush_reduce("sum", x, 0, 2), RUSH_UNSUPPORTED, "flags");
    assert_refused(c, rush_reshape(x, RUSH_SHAPE(4, -1)), RUSH_INVALID, "6 elements");
    assert_refused(c, rush_reshape(x, RUSH_SHAPE(-1, -1)), RUSH_INVALID, "beside a size of -1");
    assert_refused(c, rush_reshape(x, 13, NULL), RUSH_INVALID, "the rank is 13");
    assert_refused(c, rush_slice(x, 1, 2, 2), RUSH_INVALID, "do not fit a size of 3");
    assert_refused(c, rush_slice(x, 1, -4, 1), RUSH_INVALID, "do not fit a size of 3");
    assert_refused(c, rush_full(c, RUSH_F32, RUSH_SHAPE(-2), 0), RUSH_INVALID, "-2");
    assert_refused(c, rush_full(c, RUSH_F32, 1, NULL, 0), RUSH_INVALID, "the shape is NULL");
    assert_refused(c, rush_scalar(c, (rush_dtype)77, 0), RUSH_INVALID, "77 is no dtype");
    assert_refused(c, rush_normal(x, RUSH_F32, 0, NULL), RUSH_INVALID, "the seed");
    assert_refused(c, rush_unary("tangent", x), RUSH_INVALID, "no operator is named 'tangent'");
    assert_refused(c, rush_unary(NULL, x), RUSH_INVALID, "NULL");
    assert_refused(c, rush_unary("add", x), RUSH_INVALID, "it takes 2 operands, not 1");
    assert_refused(c, rush_unary("while", x), RUSH_UNSUPPORTED, "not of arrays");
    assert_refused(c, rush_binary("rms_norm", x, x), RUSH_INVALID, "it takes 1 real, not 0");
    assert_refused(c, rush_from_tensor(c, NULL), RUSH_INVALID, "NULL");
    assert_refused(c, rush_add((rush_array){0}, x), RUSH_INVALID, "operand 0 has not been set");
    assert_refused(c, rush_add(x, rush_concat(NULL, 0, 0)), RUSH_INVALID, "operand 1");
    assert_true(isnan(rush_array_item(x)));
    assert_fails(rush_context_take_error(c), RUSH_INVALID, "6 elements, and must have one");
}

static void the_first_error_sticks_until_it_is_taken(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    rush_array pending = rush_sum(x, 1);
    rush_array bad = rush_matmul(x, x);
    rush_array later = rush_sum(rush_add(rush_unary("no such", x), bad), 7);
    assert_int_equal(rush_add(x, x).id, 0);
    assert_int_equal(rush_array_spec(later).shape[1], 0);
    assert_true(isnan(rush_array_item(later)));
    assert_fails(rush_evaluate(c, &pending, 1), RUSH_INVALID, "matmul");
    assert_fails(rush_context_take_error(c), RUSH_INVALID, "matmul");

    assert_array(pending, SHAPE(2), VALUES(6, 15), 0);
    assert_refused(c, rush_add(x, bad), RUSH_INVALID, "operand 1 comes from a call that failed");
}

static void a_failed_run_spoils_only_what_depends_on_it(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    rush_array bad = rush_sum(rush_take(x, seed(c, 2), 0), 0);
    rush_array good = rush_sum(x, 1);
    assert_fails(rush_evaluate(c, ARRAYS(bad, good)), RUSH_INDEX_ERROR, "take");
    assert_fails(rush_context_take_error(c), RUSH_INDEX_ERROR, "take");
    assert_array(good, SHAPE(2), VALUES(6, 15), 0);
    assert_true(isnan(rush_array_item(bad)));
    assert_fails(rush_context_take_error(c), RUSH_INDEX_ERROR, "take");
}

static void calls_with_no_context_are_harmless(void **state) {
    (void)state;
    rush_tensor shown;
    rush_array nothing = rush_sum(rush_add(rush_iota(NULL, 2), rush_scalar(NULL, RUSH_I64, 1)), 0);
    rush_function none = rush_function_grad(rush_function_create(NULL, NULL, NULL, 1, 1), 0, 1);
    assert_fails(rush_array_read(nothing, &shown), RUSH_INVALID, "context");
    assert_fails(rush_call(none, &nothing, 1, &nothing, 1), RUSH_INVALID, "context");
    assert_fails(rush_context_take_error(NULL), RUSH_INVALID, "context");
    assert_int_equal(rush_array_spec(nothing).rank, 0);
    rush_context_release(NULL, rush_context_mark(NULL), &nothing, 1);
    rush_context_destroy(NULL);
}

static void release_frees_all_since_the_mark_but_what_is_kept(void **state) {
    rush_context *c = *state;
    rush_array x = one_to_six(c);
    uint64_t mark = rush_context_mark(c);
    rush_array doubled = rush_add(x, x);
    rush_array total = rush_sum(doubled, RUSH_ALL_AXES);
    rush_context_release(c, mark, ARRAYS(total, total, x));
    assert_refused(c, rush_sum(doubled, 0), RUSH_INVALID, "operand 0 has been released");
    assert_true(rush_array_item(total) == 42);
    rush_context_release(c, mark, NULL, 0);
    assert_refused(c, rush_add(x, total), RUSH_INVALID, "operand 1 has been released");

    rush_context *other = NULL;
    assert_ok(rush_context_create(NULL, &other));
    assert_refused(c, rush_add(x, one_to_six(other)), RUSH_INVALID, "belongs to another context");
    rush_context_destroy(other);
}

/* Each step has a new scalar, offset and seed. */
static rush_array run_steps(rush_context *c, rush_array x, int first, int count) {
    uint64_t mark = rush_context_mark(c);
    rush_array total = rush_scalar(c, RUSH_F64, 0);
    for (int turn = first; turn < first + count; turn++) {
        rush_array noise = rush_uniform(seed(c, turn), RUSH_F64, RUSH_SHAPE(100));
        rush_array part = rush_add(rush_slice(x, 0, turn, 100), rush_unary("floor", noise));
        total = rush_add(total, rush_mul(rush_sum(part, 0), rush_scalar(c, RUSH_F64, turn)));
        rush_context_release(c, mark, &total, 1);
        rush_evaluate(c, &total, 1);
    }
    return total;
}

static double expected_total(const double *x, int first, int count) {
    double total = 0;
    for (int turn = first; turn < first + count; turn++)
        for (int i = 0; i < 100; i++)
            total += turn * x[turn + i];
    return total;
}

static void a_loop_compiles_once_with_flat_memory(void **state) {
    rush_context *c = *state;
    rush_array x = array_random(c, 3, SHAPE(400));
    uint64_t mark = rush_context_mark(c);
    size_t bytes[2];
    for (int round = 0; round < 2; round++) {
        double expected = expected_total(array_doubles(x), 150 * round, 151);
        assert_array(run_steps(c, x, 150 * round, 151), SCALAR, &expected, 1e-10);
        rush_context_release(c, mark, NULL, 0);
        bytes[round] = data_bytes_in_use();
    }
    assert_int_equal(bytes[0], bytes[1]);
    assert_int_equal(compile_count(c), 1);
}

typedef struct job {
    rush_array x;
    double total;
} job;

static void *run_job(void *context) {
    job *j = context;
    j->total = rush_array_item(run_steps(j->x.context, j->x, 0, 50));
    return NULL;
}

static void contexts_run_side_by_side_on_other_threads(void **state) {
    (void)state;
    enum { THREADS = 3 };
    job jobs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        rush_context *c = NULL;
        assert_ok(
            rush_context_create(&(rush_context_options){sizeof(rush_context_options), 1}, &c));
        jobs[i].x = array_random(c, (uint64_t)i, SHAPE(200));
        assert_int_equal(pthread_create(&threads[i], NULL, run_job, &jobs[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        assert_true(fabs(jobs[i].total - expected_total(array_doubles(jobs[i].x), 0, 50)) < 1e-9);
        rush_context_destroy(jobs[i].x.context);
    }
}

static status combine_and_evaluate(void *context) {
    (void)context;
    rush_context *c = NULL;
    char *printed = NULL;
    TRY(rush_context_create(NULL, &c));
    rush_array x = rush_slice(one_to_six(c), 1, 1, 2);
    rush_array y = rush_matmul(x, rush_full(c, RUSH_F32, RUSH_SHAPE(2), 2));
    y = rush_mean(y, (int32_t)rush_context_size(c, RUSH_SIZE_SUB, 1, 1));
    rush_print_pending(c, &y, 1, 0, &printed);
    double mean = rush_array_item(y);
    status code = rush_context_take_error(c);
    assert_true(code == RUSH_OK ? mean == 16 : isnan(mean));
    rush_text_destroy(printed);
    rush_context_destroy(c);
    return code;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    fail_each_allocation(combine_and_evaluate, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        array_test(arrays_are_made_from_tensors_numbers_and_ranges),
        array_test(draws_depend_only_on_their_seeds),
        array_test(elementwise_operators_broadcast),
        array_test(matmul_takes_vectors_and_stacks_as_numpy_does),
        array_test(reductions_drop_or_keep_their_axes),
        array_test(elements_move_by_shape_position_and_index),
        array_test(apply_takes_attributes_and_reals),
        array_test(calls_that_differ_in_one_detail_stay_apart),
        array_test(nothing_runs_until_a_value_is_needed),
        array_test(a_loop_that_never_evaluates_is_flushed),
        array_test(a_wrong_call_fails_at_once_and_says_why),
        array_test(the_first_error_sticks_until_it_is_taken),
        array_test(a_failed_run_spoils_only_what_depends_on_it),
        cmocka_unit_test(calls_with_no_context_are_harmless),
        array_test(release_frees_all_since_the_mark_but_what_is_kept),
        array_test(a_loop_compiles_once_with_flat_memory),
        cmocka_unit_test(contexts_run_side_by_side_on_other_threads),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
