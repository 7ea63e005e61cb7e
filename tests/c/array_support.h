/* What the tests of lazy arrays share: a context for each test, seeded arrays, and comparisons. */
#ifndef RUSH_TESTS_ARRAY_SUPPORT_H
#define RUSH_TESTS_ARRAY_SUPPORT_H

#include "support.h"

/* A test whose state is a new context, which must end with no error and leave no data behind. */
#define array_test(test) cmocka_unit_test_setup_teardown(test, open_context, close_context)
int open_context(void **state);
int close_context(void **state);

#define VALUES(...) ((const double[]){__VA_ARGS__})

/* Two arguments, a list and its count. */
#define ARRAYS(...)                      \
    ((const rush_array[]){__VA_ARGS__}), \
        sizeof((const rush_array[]){__VA_ARGS__}) / sizeof(rush_array)

rush_array array_from(rush_context *c, dtype t, int rank, const int64_t *shape,
                      const double *values);

/* f64, and uniform in [-1, 1]. */
rush_array array_random(rush_context *c, uint64_t seed, int rank, const int64_t *shape);

/* The elements of an f64 array. */
const double *array_doubles(rush_array x);

int64_t compile_count(const rush_context *c);

/* The shape, and then the elements to within `tolerance`, relative or absolute. */
#define assert_array(x, ...) expect_array(__FILE__, __LINE__, (x), __VA_ARGS__)
void expect_array(const char *file, int line, rush_array x, int rank, const int64_t *shape,
                  const double *expected, double tolerance);

/* That the call itself failed, and that the context holds this error, which is then forgotten. */
#define assert_refused(c, call, code, words)                     \
    do {                                                         \
        assert_int_equal((call).id, 0);                          \
        assert_fails(rush_context_take_error(c), code, (words)); \
    } while (0)

#endif
