/* Random draws: their generator, their distributions, and what they depend on. */
#include "kernel_check.h"

#include <math.h>
#include <stdlib.h>

enum { DRAWS = 40000 };

static double *draw(opcode op, dtype t, double seed, dim stream, dim count) {
    sample key = sample_from(RUSH_I64, SCALAR, &seed);
    sample y;
    assert_ok(run_operation(cpu_backend_for(ISA_PORTABLE), 1, OPERATION(op, 1, stream, t, count),
                            &key, &y));
    double *values = sample_doubles(&y);
    sample_free(&y);
    sample_free(&key);
    return values;
}

static void the_generator_is_philox(void **state) {
    (void)state;
    /* The published words for a counter and a key of zeros. */
    static const uint32_t words[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
    double *values = draw(OP_UNIFORM, RUSH_F32, 0, 0, 256);
    for (int i = 0; i < 4; i++)
        assert_int_equal((uint32_t)ldexp(values[64 * i], 24), words[i] >> 8);
    free(values);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Kolmogorov's test, at a significance of one in a thousand. */
static void draws_follow_their_distributions(void **state) {
    (void)state;
    for (opcode op = OP_UNIFORM; op <= OP_NORMAL; op++) {
        for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
            double *values = draw(op, t, 11, 2, DRAWS);
            qsort(values, DRAWS, sizeof *values, compare_doubles);
            for (int i = 0; i < DRAWS; i++) {
                double below = op == OP_UNIFORM ? values[i] : erfc(-values[i] / sqrt(2)) / 2;
                assert_true(below >= 0 && below < 1);
                assert_true(fabs(below - (double)i / DRAWS) < 1.95 / sqrt(DRAWS));
            }
            free(values);
        }
    }
}

static void assert_uncorrelated(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    assert_true(fabs(sum) < 4 * sqrt(count));
}

static void seeds_streams_and_positions_are_independent(void **state) {
    (void)state;
    for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
        double *first = draw(OP_NORMAL, t, 1, 0, DRAWS);
        double *others[] = {draw(OP_NORMAL, t, 2, 0, DRAWS), draw(OP_NORMAL, t, 1, 1, DRAWS),
                            draw(OP_NORMAL, t, 1 + 0x1p32, 0, DRAWS)};
        for (int i = 0; i < COUNT_OF(others); i++) {
            assert_uncorrelated(first, others[i], DRAWS);
            free(others[i]);
        }
        for (int lag = 1; lag <= 256; lag *= 2)
            assert_uncorrelated(first, first + lag, DRAWS - lag);
        free(first);
    }
}

static void a_draw_does_not_depend_on_shape_threads_or_instruction_set(void **state) {
    (void)state;
    static const dim columns[] = {1, 85, 86, 9001};
    sample seed = sample_from(RUSH_I64, SCALAR, (double[]){5});
    for (opcode op = OP_UNIFORM; op <= OP_NORMAL; op++) {
        for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
            for (int i = 0; i < COUNT_OF(columns); i++) {
                answer expected = {draw(op, t, 5, 3, DRAWS), 3 * columns[i], 0, 0};
                expected.relative = op == OP_NORMAL ? 8 * dtype_epsilon(t) : 0;
                check_kernel(OPERATION(op, 1, 3, t, 3, columns[i]), &seed, expected);
            }
        }
    }
    sample_free(&seed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_generator_is_philox),
        cmocka_unit_test(draws_follow_their_distributions),
        cmocka_unit_test(seeds_streams_and_positions_are_independent),
        cmocka_unit_test(a_draw_does_not_depend_on_shape_threads_or_instruction_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
