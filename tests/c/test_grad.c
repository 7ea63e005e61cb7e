/* The walk of graph_gradients, and the rules of the operators that have no region or layer. */
#include "derivative_check.h"
#include "passes/grad/grad.h"
#include "passes/grad/rule.h"

#include <string.h>

static void every_operator_has_a_rule_or_is_marked_as_having_none(void **state) {
    (void)state;
    for (opcode op = 0; op < OP_COUNT; op++)
        if (!gradient_rule_for(op).apply && !gradient_rule_for(op).deferred)
            fail_msg("%s is missing from the table of gradient rules", op_table[op].name);
}

/* Checks three derivatives of %y, on those of these inputs that `statements` mention. */
static void check_statements(const char *statements) {
    static const struct {
        const char *label, *definition;
    } values[] = {
        {"%x", "input f64[n, 4]"},
        {"%z", "input f64[n, 4]"},
        {"%row", "input f64[4]"},
        {"%column", "input f64[n, 1]"},
        {"%number", "input f64[]"},
        {"%positive", "input f64[n, 4]"},
        {"%sparse", "input f64[n, 4, 3]"},
        {"%block", "input f64[n, 4, 3]"},
        {"%two", "constant f64[] 2"},
        {"%table", "constant i64[2, 3] [3, 0, 0, 1, 3, 3]"},
        {"%repeats", "constant i64[4] [2, 0, 2, 2]"},
        {"%shuffle", "constant i64[4] [2, 0, 3, 1]"},
    };
    text source = {0};
    text_append(&source, "symbol n hint 5\n");
    for (int i = 0; i < COUNT_OF(values); i++)
        if (strstr(statements, values[i].label))
            text_append(&source, "%s = %s\n", values[i].label, values[i].definition);
    /* The sine keeps the higher derivatives of a linear operator from vanishing. */
    text_append(&source, "%s\n%%bent = sin(%%y)\noutput %%bent\n", statements);
    check_derivatives(text_chars(&source), 3);
    text_free(&source);
}

static void check_each(const char *const *cases, int count) {
    for (int i = 0; i < count; i++)
        check_statements(cases[i]);
}

static void elementwise_operators_match_finite_differences(void **state) {
    (void)state;
    for (opcode op = 0; op < OP_COUNT; op++) {
        const op_info *info = &op_table[op];
        if (info->family != FAMILY_ELEMENTWISE || gradient_rule_for(op).apply == grad_none ||
            op == OP_CAST || op == OP_DETACH || op == OP_WHERE || op == OP_LOG_GAMMA)
            continue;
        bool half_line = op == OP_SQRT || op == OP_LOG || op == OP_LOG1P || op == OP_POW;
        const char *operands = half_line ? "%positive" : "%x";
        if (info->fewest_operands == 2)
            operands = half_line ? "%positive, %row" : "%column, %positive";
        text statement = {0};
        text_append(&statement, "%%y = %s(%s)", info->name, operands);
        check_statements(text_chars(&statement));
        text_free(&statement);
    }
    static const char *const cases[] = {
        "%y = cast(%x; f64)",
        "%y = pow(%x, %two)",
        "%zero = constant f64[] 0\n%y = log_gamma(%positive, %zero)",
        "%y = pow(%two, %x)",
        "%y = mul(%x, %x)",
        "%y = sub(%column, %row)",
        "%y = mul(%number, %x)",
        "%less = lt(%x, %row)\n%y = where(%less, %column, %row)",
    };
    check_each(cases, COUNT_OF(cases));
    check_statements("%y = fused(%x, %row) {\n%a = input f64[n, 4]\n%b = input f64[4]\n"
                     "%c = mul(%a, %b)\n%d = tanh(%c)\noutput %d\n}");
    check_statements("%f = fused(%x, %row) {\n%a = input f64[n, 4]\n%b = input f64[4]\n"
                     "%c = mul(%a, %b)\n%d = tanh(%c)\noutput %c, %d\n}\n%y = byproduct(%f; 1)");
}

static void reductions_and_scans_match_finite_differences_even_at_zeros(void **state) {
    (void)state;
    static const char *const cases[] = {
        "%y = sum(%block; 0, 2)",   "%y = sum(%x)",
        "%y = prod(%sparse; 1)",    "%y = prod(%sparse; 2)",
        "%y = prod(%positive; 0)",  "%s = slice(%sparse; 1, 0, 2, 1)\n%y = prod(%s; 1, 2)",
        "%y = amax(%block; 1, 2)",  "%y = amin(%x; 1)",
        "%y = cumsum(%x; 0)",       "%y = cumprod(%sparse; 0)",
        "%y = cumprod(%sparse; 1)", "%y = cumprod(%row; 0)",
    };
    check_each(cases, COUNT_OF(cases));
}

static void views_and_indexing_match_finite_differences(void **state) {
    (void)state;
    static const char *const cases[] = {
        "%y = reshape(%x; 2, 2 * n)",
        "%y = permute(%block; 2, 0, 1)",
        "%y = expand(%column; 2, n, 3)",
        "%y = slice(%x; 1, 1, 2, 1)",
        "%y = slice(%x; 1, 3, 2, -2)",
        "%y = slice(%x; 0, n - 1, n, -1)",
        "%y = slice(%x; 0, 0, (n + 1) // 2, 2)",
        "%y = slice(%x; 0, min(n, 2), max(n - 2, 0), 1)",
        "%y = slice(%x; 0, 0, n // 2, 1)",
        "%y = concat(%x, %z, %x; 0)",
        "%y = concat(%x, %column; 1)",
        "%y = pad(%x, %number; 1, n, 0, 2)",
        "%y = update(%x, %column; 1, 2, 1)",
        "%part = slice(%z; 1, 0, 2, 1)\n%y = update(%x, %part; 1, 1, 2)",
        "%y = take(%block, %table; 1)",
        "%y = take(%row, %table; 0)",
        "%i = expand(%repeats; n, 4)\n%y = gather(%x, %i; 1)",
        "%i = expand(%shuffle; n, 4)\n%y = scatter(%x, %i, %z; 1, set)",
        "%i = expand(%repeats; n, 4)\n%y = scatter(%x, %i, %z; 1, add)",
        "%i = expand(%repeats; n, 4)\n%y = scatter(%x, %i, %z; 1, mul)",
        "%i = expand(%repeats; n, 4)\n%y = scatter(%x, %i, %z; 1, min)",
        "%i = expand(%repeats; n, 4)\n%y = scatter(%x, %i, %z; 1, max)",
    };
    check_each(cases, COUNT_OF(cases));
}

static void a_product_scatter_has_two_derivatives_at_zeros(void **state) {
    (void)state;
    check_derivatives("%sparse = input f64[20, 3]\n"
                      "%sparse_updates = input f64[20, 4]\n"
                      "%repeats = constant i64[4] [2, 0, 2, 2]\n"
                      "%i = expand(%repeats; 20, 4)\n"
                      "%y = scatter(%sparse, %i, %sparse_updates; 1, mul)\n"
                      "output %y\n",
                      2);
}

/* The sum of windows of `length` at every `hop`, and perhaps the windows too. */
static text sliding_windows(int count, int length, int hop, bool as_outputs) {
    text source = {0};
    text_append(&source, "%%x = input f64[3, %d]\n%%sum0 = constant f64[] 0\n",
                count * hop + length);
    for (int i = 0; i < count; i++) {
        text_append(&source, "%%window%d = slice(%%x; 1, %d, %d, 1)\n", i, i * hop, length);
        text_append(&source, "%%sum%d = add(%%sum%d, %%window%d)\n", i + 1, i, i);
        if (as_outputs)
            text_append(&source, "output %%window%d\n", i);
    }
    text_append(&source, "output %%sum%d\n", count);
    return source;
}

static void slices_of_one_tensor_may_abut_leave_gaps_or_overlap(void **state) {
    (void)state;
    for (int count = 2; count <= 6; count += 4) {
        for (int hop = 0; hop <= 3; hop++) {
            text source = sliding_windows(count, 2, hop, true);
            check_derivatives(text_chars(&source), 2);
            text_free(&source);
        }
    }
    check_statements("%a = slice(%x; 0, 0, n // 2, 1)\n%b = slice(%x; 0, n // 2, n - n // 2, 1)\n"
                     "%c = slice(%x; 1, 1, 1, 1)\n%d = concat(%b, %a; 0)\n%y = mul(%c, %d)");
}

static void the_gradient_of_many_slices_takes_linear_work(void **state) {
    (void)state;
    enum { COUNT = 500, LENGTH = 4 };
    for (int hop = 1; hop <= LENGTH; hop += LENGTH - 1) {
        text source = sliding_windows(COUNT, LENGTH, hop, false);
        graph *g = parse_graph(text_chars(&source));
        graph *gradient = gradient_graph(g, NULL);
        int64_t elements = 0;
        for (int id = 0; id < gradient->node_count; id++)
            elements += size_product(gradient, gradient->nodes[id]->type.shape,
                                     gradient->nodes[id]->type.rank);
        assert_true(elements < (int64_t)10 * 3 * COUNT * LENGTH);
        graph_destroy(gradient);
        graph_destroy(g);
        text_free(&source);
    }
}

static void detach_stops_a_gradient_or_sends_it_elsewhere(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[2]\n%w = input f32[2]\n%still = detach(%w)\n"
                           "%rounded = floor(%x)\n%through = detach(%rounded, %x)\n"
                           "%y = mul(%through, %still)\noutput %y\n");
    sample inputs[] = {sample_from(RUSH_F32, SHAPE(2), (double[]){1.5, -1.5}),
                       sample_from(RUSH_F32, SHAPE(2), (double[]){3, 5}),
                       sample_from(RUSH_F32, SHAPE(2), (double[]){10, 100})};
    sample output;
    program *p = NULL;
    assert_ok(program_create_unoptimized(g, next_backend(NULL), &p));
    assert_ok(run_program(p, 1, inputs, &output));
    assert_close(&output, ((double[]){3, -10}), 0, 0, "the values");
    sample_free(&output);
    program_destroy(p);

    bool reached[2];
    graph *gradient = gradient_graph(g, reached);
    assert_true(reached[0] && !reached[1]);
    assert_ok(run_graph(next_backend(NULL), 1, gradient, inputs, &output));
    assert_close(&output, ((double[]){30, 500}), 0, 0, "the gradient");
    sample_free(&output);
    samples_free(inputs, COUNT_OF(inputs));
    graph_destroy(gradient);
    graph_destroy(g);
}

static void only_floats_that_are_used_get_gradients(void **state) {
    (void)state;
    graph *g =
        parse_graph("%stepped = input f32[2]\n%unused = input f32[2]\n"
                    "%whole = input i32[2]\n%truncated = input f32[2]\n"
                    "%hosted = input f32[2]\n%narrow = input bf16[2]\n"
                    "%a = floor(%stepped)\n%b = cast(%whole; f32)\n"
                    "%c = cast(%truncated; i32)\n%d = cast(%c; f32)\n"
                    "%t = host(%hosted; 0) : (f32[2])\n%e = result(%t; 0)\n"
                    "%f = tanh(%narrow)\n%g = cast(%f; f32)\noutput %a, %b, %c, %d, %e, %g\n");
    bool reached[6];
    graph *gradient = gradient_graph(g, reached);
    assert_memory_equal(reached, ((bool[]){true, false, false, false, false, true}),
                        sizeof reached);
    assert_int_equal(gradient->outputs[1]->type.dtype, RUSH_BF16);
    graph_destroy(gradient);
    graph_destroy(g);
}

static void any_value_can_be_an_input_and_nodes_keep_their_origin(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[]\n%seed = input f32[]\n"
                           "%a = mul(%x, %x) at \"first\"\n%y = mul(%a, %x) at \"second\"\n");
    value gradients[2];
    graph_set_origin(g, "caller");
    assert_ok(graph_gradients(g, (value[]){g->nodes[3]}, &g->inputs[1], 1,
                              (value[]){g->nodes[2], g->inputs[0]}, 2, gradients));
    assert_string_equal(gradients[0]->origin, "second");
    assert_string_equal(gradients[1]->origin, "first");
    assert_string_equal(graph_origin(g), "caller");

    graph_output(g, gradients[0]);
    graph_output(g, gradients[1]);
    sample inputs[] = {sample_from(RUSH_F32, SCALAR, &(double){3}),
                       sample_from(RUSH_F32, SCALAR, &(double){2})};
    sample outputs[2];
    assert_ok(run_graph(next_backend(NULL), 1, g, inputs, outputs));
    assert_close(&outputs[0], &(double){6}, 0, 0, "by the square");
    assert_close(&outputs[1], &(double){54}, 0, 0, "by x");
    samples_free(outputs, 2);
    samples_free(inputs, 2);
    graph_destroy(g);
}

static void wrong_seeds_and_foreign_values_are_refused(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[2]\n%long = input f32[3]\n");
    graph *other = parse_graph("%x = input f32[2]\n");
    value gradient = NULL;
    assert_fails(graph_gradients(g, g->inputs, g->inputs + 1, 1, g->inputs, 1, &gradient),
                 RUSH_INVALID, "seed 0 is f32[3], and its output is f32[2]");
    assert_fails(graph_gradients(g, g->inputs, g->inputs, 1, other->inputs, 1, &gradient),
                 RUSH_INVALID, "input 0 is no tensor of the graph");
    assert_ok(graph_gradients(g, g->inputs, g->inputs, 1, g->inputs, 1, &gradient));
    assert_ptr_equal(gradient, g->inputs[0]);
    graph_destroy(other);
    graph_destroy(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operator_has_a_rule_or_is_marked_as_having_none),
        cmocka_unit_test(elementwise_operators_match_finite_differences),
        cmocka_unit_test(reductions_and_scans_match_finite_differences_even_at_zeros),
        cmocka_unit_test(views_and_indexing_match_finite_differences),
        cmocka_unit_test(a_product_scatter_has_two_derivatives_at_zeros),
        cmocka_unit_test(slices_of_one_tensor_may_abut_leave_gaps_or_overlap),
        cmocka_unit_test(the_gradient_of_many_slices_takes_linear_work),
        cmocka_unit_test(detach_stops_a_gradient_or_sends_it_elsewhere),
        cmocka_unit_test(only_floats_that_are_used_get_gradients),
        cmocka_unit_test(any_value_can_be_an_input_and_nodes_keep_their_origin),
        cmocka_unit_test(wrong_seeds_and_foreign_values_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
