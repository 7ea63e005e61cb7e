/* The `while` whose carried and stacked values change size between iterations. */
#include "derivative_check.h"

/* Each iteration appends the squares of what it has, and stacks what it began with. */
#define DOUBLING(attrs)                                                             \
    "symbol n hint 2\nsymbol steps hint 3\n"                                        \
    "symbol now runtime\nsymbol last runtime\nsymbol all runtime\n"                 \
    "%x = input f64[n, 1]\n%clock = input f64[steps]\n%go = constant bool[] true\n" \
    "%loop = while(%go, %x; 1, steps, steps, " attrs ") {\n"                        \
    "    %time = input i64[]\n%grown = input f64[now, 1]\n"                         \
    "    %squares = mul(%grown, %grown)\n%next = concat(%grown, %squares; 0)\n"     \
    "    %again = constant bool[] true\n"                                           \
    "    output %again, %next, %grown\n"                                            \
    "}\n"                                                                           \
    "%final = result(%loop; 0)\n%history = result(%loop; 1)\n"                      \
    "output %final, %history\n"

static const char doubling[] = DOUBLING("0, now, last, 1, now, all");

static status run_doubling(const char *source, int64_t steps, sample *outputs) {
    const backend *be = NULL;
    assert_ok(cpu_backend(&be));
    sample inputs[] = {sample_from(RUSH_F64, SHAPE(1, 1), (double[]){2}),
                       sample_zeros(RUSH_F64, SHAPE(steps), PLACE_DENSE)};
    status outcome = run_text(be, 1, source, inputs, outputs);
    samples_free(inputs, 2);
    return outcome;
}

static void a_carried_value_grows_and_stacks_lie_end_to_end(void **state) {
    (void)state;
    sample outputs[2];
    assert_ok(run_doubling(doubling, 3, outputs));
    assert_int_equal(sample_count(&outputs[0]), 8);
    assert_close(&outputs[0], ((double[]){2, 4, 4, 16, 4, 16, 16, 256}), 0, 0, "the last");
    assert_int_equal(sample_count(&outputs[1]), 7);
    assert_close(&outputs[1], ((double[]){2, 2, 4, 2, 4, 4, 16}), 0, 0, "the history");
    samples_free(outputs, 2);
}

static void with_no_trips_the_operand_comes_back_and_the_stack_is_empty(void **state) {
    (void)state;
    sample outputs[2];
    assert_ok(run_doubling(doubling, 0, outputs));
    assert_int_equal(sample_count(&outputs[0]), 1);
    assert_close(&outputs[0], (double[]){2}, 0, 0, "the last");
    assert_int_equal(sample_count(&outputs[1]), 0);
    samples_free(outputs, 2);
}

static void a_final_size_that_is_no_free_symbol_is_checked(void **state) {
    (void)state;
    const char *source = DOUBLING("0, now, last, 1, now, last - n");
    sample outputs[2];
    assert_ok(run_doubling(source, 3, outputs));
    samples_free(outputs, 2);
    assert_fails(run_doubling(DOUBLING("0, now, 4, 1, now, all"), 3, outputs), RUSH_GUARD_FAILED,
                 "gave a size of 8 where the graph has 4");
}

static void the_text_reads_back(void **state) {
    (void)state;
    text printed[2] = {0};
    graph *g = parse_graph(doubling);
    assert_ok(graph_print(g, false, &printed[0]));
    graph *again = parse_graph(text_chars(&printed[0]));
    assert_ok(graph_print(again, false, &printed[1]));
    assert_string_equal(text_chars(&printed[0]), text_chars(&printed[1]));
    text_free(&printed[0]);
    text_free(&printed[1]);
    graph_destroy(again);
    graph_destroy(g);
}

static void assert_refused(const char *source, size_t length, const char *words) {
    graph *g = NULL;
    status outcome = graph_parse(source, length, &g);
    assert_fails(outcome == RUSH_OK ? graph_verify(g) : outcome, RUSH_INVALID, words);
    graph_destroy(g);
}

#define REFUSED(source, words) assert_refused(source, sizeof(source) - 1, words)

static void malformed_lists_are_refused(void **state) {
    (void)state;
    REFUSED(DOUBLING("0, now"), "3 more for each result that varies");
    REFUSED(DOUBLING("0, n, last, 1, now, all"), "is not a run-time symbol");
    REFUSED(DOUBLING("1, now, all, 0, now, last"), "the result is 0");
    REFUSED(DOUBLING("0, now, last, 2, now, all"), "the result is 2");
    REFUSED(DOUBLING("0, now, last, 1, now + 1, all"), "the region's output 2");
    REFUSED(DOUBLING("0, now, last"), "now has no value");
    REFUSED("symbol now runtime\n%x = input f64[2]\n%go = input bool[]\n%size = input i64[]\n"
            "bind(%size; now)\n"
            "%loop = while(%go, %x; 1, 1, 1, 0, now, 2) {\n"
            "    %time = input i64[]\n%v = input f64[now]\n%stop = constant bool[] false\n"
            "    output %stop, %v\n"
            "}\n",
            "is bound a second time");
}

static void growth_matches_finite_differences(void **state) {
    (void)state;
    check_derivatives("symbol n hint 2\nsymbol steps hint 3\n"
                      "symbol now runtime\nsymbol last runtime\nsymbol all runtime\n"
                      "%x = input f64[n, 2]\n%signal = input f64[steps, 1, 2]\n"
                      "%go = constant bool[] true\n"
                      "%loop = while(%go, %x, %signal; 1, steps, steps,\n"
                      "              0, now, n + steps, 1, now + 1, all) {\n"
                      "    %time = input i64[]\n%grown = input f64[now, 2]\n"
                      "    %rows = input f64[steps, 1, 2]\n"
                      "    %row = take(%rows, %time; 0)\n%total = sum(%grown; 0)\n"
                      "    %new = mul(%total, %row)\n%joined = concat(%grown, %new; 0)\n"
                      "    %next = sin(%joined)\n%again = constant bool[] true\n"
                      "    output %again, %next, %joined, %total\n"
                      "}\n"
                      "%final = result(%loop; 0)\n%history = result(%loop; 1)\n"
                      "%totals = result(%loop; 2)\n"
                      "%shown = sum(%history; 0)\n"
                      "output %final, %shown, %totals\n",
                      3);
}

/* Row r of the state leaves after r + 1 steps. Each step reads rows of a table, and multiplies by
 * a weight. */
static const char shrinking[] =
    "symbol n hint 3\nsymbol now runtime\nsymbol staying runtime\nsymbol trips runtime\n"
    "%start = input f64[n, 2]\n%table = input f64[n + 5, 2]\n%weight = input f64[2, 2]\n"
    "%ids = iota(n, 0, 1)\n%go = constant bool[] true\n"
    "%loop = while(%go, %start, %ids, %table, %weight; 2, n, trips,\n"
    "              0, now, 0, 1, now, 0, 2, now - staying, n) {\n"
    "    %time = input i64[]\n%state = input f64[now, 2]\n%id = input i64[now]\n"
    "    %rows = input f64[n + 5, 2]\n%w = input f64[2, 2]\n"
    "    %read = take(%rows, %id; 0)\n%mixed = matmul(%state, %w)\n"
    "    %sum = add(%mixed, %read)\n%next = tanh(%sum)\n"
    "    %stays = lt(%time, %id)\n%ones = cast(%stays; i64)\n%counted = sum(%ones; 0)\n"
    "    %count = reshape(%counted)\nbind(%count; staying)\n"
    "    %inside = nonzero(%stays; staying)\n%leaves = not(%stays)\n"
    "    %outside = nonzero(%leaves; now - staying)\n"
    "    %kept = take(%next, %inside; 0)\n%kept_ids = take(%id, %inside; 0)\n"
    "    %left = take(%next, %outside; 0)\n%again = constant bool[] true\n"
    "    output %again, %kept, %kept_ids, %left\n"
    "}\n"
    "%final = result(%loop; 2)\noutput %final\n";

static void shrinking_matches_finite_differences(void **state) {
    (void)state;
    check_derivatives(shrinking, 3);
}

static void no_step_of_the_gradient_is_as_large_as_a_fixed_operand(void **state) {
    (void)state;
    graph *g = parse_graph(shrinking);
    graph *gradient = gradient_graph(g, NULL);
    int loops = 0;
    for (int id = 0; id < gradient->node_count; id++) {
        value loop = gradient->nodes[id];
        loops += loop->is.op == OP_WHILE;
        for (int i = 0; loop->is.op == OP_WHILE && i < loop->is.attrs[WHILE_CARRIED]; i++)
            assert_true(loop_varying(&loop->is, i) || loop->results[i].rank == 0);
    }
    assert_int_equal(loops, 3);
    graph_destroy(gradient);
    graph_destroy(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_carried_value_grows_and_stacks_lie_end_to_end),
        cmocka_unit_test(with_no_trips_the_operand_comes_back_and_the_stack_is_empty),
        cmocka_unit_test(a_final_size_that_is_no_free_symbol_is_checked),
        cmocka_unit_test(the_text_reads_back),
        cmocka_unit_test(malformed_lists_are_refused),
        cmocka_unit_test(growth_matches_finite_differences),
        cmocka_unit_test(shrinking_matches_finite_differences),
        cmocka_unit_test(no_step_of_the_gradient_is_as_large_as_a_fixed_operand),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
