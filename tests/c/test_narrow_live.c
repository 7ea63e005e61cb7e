/* Products that narrow their live weights themselves, against the nodes that they replace. */
#include "outline.h"

#include "passes/grad/emit.h"

#include <math.h>
#include <stdlib.h>

static const dtype narrow_dtypes[] = {RUSH_F16, RUSH_BF16, RUSH_I8};

enum { KINDS = 3 };

static tensor_use second_is_weight(const void *context, value leaf, int input) {
    (void)context;
    (void)leaf;
    return input == 1 ? USE_PARAMETER : USE_DATA;
}

/* x w, or x w^T, at a precision; and the same of x + 1 too, if the weight `is_shared`. */
static graph *layer(const backend *be, dtype t, const sample *inputs, bool transposes,
                    bool is_shared) {
    graph *plain = graph_create(NULL);
    value x = add_sample(plain, &inputs[0]);
    value w = add_sample(plain, &inputs[1]);
    w = transposes ? emit_transpose(plain, w, 0, 1) : w;
    graph_output(plain, emit_matmul(plain, x, w));
    if (is_shared)
        graph_output(plain, emit_matmul(plain, emit_offset(plain, x, 1), w));
    const program_target machine = program_target_for(be);
    graph *narrow = NULL;
    assert_ok(graph_with_precision(plain, &(precision){.weights = t, .use_of = second_is_weight},
                                   &machine.target, &narrow, NULL));
    graph_destroy(plain);
    return narrow;
}

static int count_narrowing_products(const graph *g) {
    int count = 0;
    for (int id = 0; id < g->node_count; id++) {
        const operation *is = &node_main(g->nodes[id])->is;
        count += is->op == OP_MATMUL && is->attr_count == 1;
    }
    return count;
}

/* One weight that is rounded otherwise would be off by far more than the tolerance. */
static void check_layer(dtype t, const sample *inputs, bool transposes, int threads) {
    FOR_BACKENDS(be, true) {
        graph *g = layer(be, t, inputs, transposes, false);
        program *programs[2];
        assert_ok(program_create_unoptimized(g, be, &programs[0]));
        assert_ok(program_create(g, be, &programs[1]));
        assert_int_equal(count_narrowing_products(program_graph(programs[1])), 1);
        sample results[2];
        for (int i = 0; i < 2; i++) {
            assert_ok(run_program(programs[i], threads, inputs, &results[i]));
            program_destroy(programs[i]);
        }
        double *expected = sample_doubles(&results[0]);
        assert_close(&results[1], expected, 2e-6, t == RUSH_I8 ? 0 : 3e-5, "%s on %s",
                     dtype_name(t), be->name);
        free(expected);
        samples_free(results, 2);
        graph_destroy(g);
    }
}

static void weights_are_rounded_as_the_nodes_would_round_them(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{1, 8, 2},    {2, 67, 15},   {7, 128, 16}, {1, 301, 83},
                                        {3, 790, 33}, {34, 70, 150}, {270, 64, 17}};
    rng r = {1};
    for (int i = 0; i < 2 * KINDS * COUNT_OF(shapes); i++) {
        const int64_t *s = shapes[i / (2 * KINDS)];
        const bool transposes = i % 2;
        const placement place = i % 5 == 4 ? PLACE_STRIDED : PLACE_UNALIGNED;
        sample inputs[] = {
            sample_random(&r, RUSH_F32, SHAPE(s[0], s[1]), PLACE_DENSE, -1, 1),
            sample_random(&r, RUSH_F32, SHAPE(s[1 + transposes], s[2 - transposes]), place, -1, 1)};
        check_layer(narrow_dtypes[i / 2 % KINDS], inputs, transposes, (int)rng_int(&r, 1, 3));
        samples_free(inputs, 2);
    }
}

static void a_column_keeps_its_own_scale_and_its_own_nan(void **state) {
    (void)state;
    enum { SIDE = 81 };
    static const double factors[] = {1, 0, 1e-30, 1e30, NAN};
    rng r = {2};
    for (int transposes = 0; transposes < 2; transposes++) {
        sample inputs[] = {sample_random(&r, RUSH_F32, SHAPE(2, SIDE), PLACE_DENSE, -1, 1),
                           sample_random(&r, RUSH_F32, SHAPE(SIDE, SIDE), PLACE_DENSE, -1, 1)};
        for (int i = 0; i < SIDE * SIDE; i++) {
            const double factor = factors[(transposes ? i / SIDE : i % SIDE) % COUNT_OF(factors)];
            if (!isnan(factor) || i / SIDE == i % SIDE)
                sample_set(&inputs[1], i, sample_get(&inputs[1], i) * factor);
        }
        check_layer(RUSH_I8, inputs, transposes, 1);
        samples_free(inputs, 2);
    }
}

static void a_weight_with_two_readers_is_narrowed_once(void **state) {
    (void)state;
    sample inputs[] = {sample_zeros(RUSH_F32, SHAPE(3, 16), PLACE_DENSE),
                       sample_zeros(RUSH_F32, SHAPE(16, 16), PLACE_DENSE)};
    for (int i = 0; i < 2 * KINDS; i++) {
        graph *g = layer(best_backend(), narrow_dtypes[i / 2], inputs, i % 2, true);
        program *p = NULL;
        assert_ok(program_create(g, best_backend(), &p));
        assert_int_equal(count_narrowing_products(program_graph(p)), 0);
        program_destroy(p);
        graph_destroy(g);
    }
    samples_free(inputs, 2);
}

static void other_scales_than_the_usual_are_left_to_their_nodes(void **state) {
    (void)state;
    assert_outline(narrow_in_products,
                   "%x = input f32[2, 9]\n%w = input f32[9, 3]\n%s = constant f32[1, 3] [1, 2, 3]\n"
                   "%d = div(%w, %s)\n%r = round(%d)\n%q = cast(%r; i8)\n"
                   "%p = matmul(%x, %q)\n%y = mul(%p, %s)\noutput %y",
                   "div round cast matmul mul");
}

static status multiply_narrowing(dtype weights, const dim *attrs, int count) {
    sample operands[] = {sample_zeros(RUSH_F32, SHAPE(2, 2), PLACE_DENSE),
                         sample_zeros(weights, SHAPE(2, 2), PLACE_DENSE)};
    const operation what = {OP_MATMUL, 2, count, NULL, attrs, {0}, {0}};
    sample y;
    const status outcome = run_operation(best_backend(), 1, &what, operands, &y);
    sample_free(&y);
    samples_free(operands, 2);
    return outcome;
}

static void only_f32_is_narrowed_and_only_to_a_narrow_dtype(void **state) {
    (void)state;
    const dim attrs[] = {RUSH_I8, RUSH_I32};
    assert_ok(multiply_narrowing(RUSH_F32, attrs, 1));
    assert_fails(multiply_narrowing(RUSH_BF16, attrs, 1), RUSH_INVALID, "must be f32");
    assert_fails(multiply_narrowing(RUSH_F32, attrs + 1, 1), RUSH_INVALID, "f16, bf16 or i8");
    assert_fails(multiply_narrowing(RUSH_F32, attrs, 2), RUSH_INVALID, "at most one attribute");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_are_rounded_as_the_nodes_would_round_them),
        cmocka_unit_test(a_column_keeps_its_own_scale_and_its_own_nan),
        cmocka_unit_test(a_weight_with_two_readers_is_narrowed_once),
        cmocka_unit_test(other_scales_than_the_usual_are_left_to_their_nodes),
        cmocka_unit_test(only_f32_is_narrowed_and_only_to_a_narrow_dtype),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
