/* Helpers for the tests of lazy arrays. */
#include "array_support.h"

#include "api/arguments.h"

static size_t bytes_before;

int open_context(void **state) {
    bytes_before = data_bytes_in_use();
    assert_ok(rush_context_create(NULL, (rush_context **)state));
    return 0;
}

int close_context(void **state) {
    assert_ok(rush_context_take_error(*state));
    rush_context_destroy(*state);
    assert_int_equal(data_bytes_in_use(), bytes_before);
    return 0;
}

static rush_array array_of_sample(rush_context *c, sample s) {
    const rush_tensor shown = export_tensor(&s.tensor);
    rush_array x = rush_from_tensor(c, &shown);
    sample_free(&s);
    return x;
}

rush_array array_from(rush_context *c, dtype t, int rank, const int64_t *shape,
                      const double *values) {
    return array_of_sample(c, sample_from(t, rank, shape, values));
}

rush_array array_random(rush_context *c, uint64_t seed, int rank, const int64_t *shape) {
    rng r = {seed};
    return array_of_sample(c, sample_random(&r, RUSH_F64, rank, shape, PLACE_STRIDED, -1, 1));
}

const double *array_doubles(rush_array x) {
    rush_tensor shown;
    assert_ok(rush_array_read(x, &shown));
    assert_int_equal(shown.dtype, RUSH_F64);
    return shown.data;
}

int64_t compile_count(const rush_context *c) {
    return rush_context_counter(c, "compiles");
}

void expect_array(const char *file, int line, rush_array x, int rank, const int64_t *shape,
                  const double *expected, double tolerance) {
    rush_tensor shown;
    sample s = {0};
    expect_status(rush_array_read(x, &shown), RUSH_OK, NULL, file, line);
    assert_ok(import_tensor(&shown, "array", 0, &s.tensor));
    const layout wanted = layout_dense(shown.dtype, rank, shape, NULL);
    if (!layout_same_type(&s.tensor.layout, &wanted) || !layout_is_dense(&s.tensor.layout, NULL))
        fail_test(file, line, "the array has another shape, or is not row-major");
    expect_close(&s, expected, tolerance, tolerance, file, line, "the array");
}
