/* Enclosing passages in regions, branches of different sizes, and copying one graph into another.
 */
#include "derivative_check.h"
#include "ir/enclose.h"
#include "ir/inline.h"
#include "passes/grad/emit.h"
#include "passes/grad/paths.h"

#include <string.h>

static value at(const graph *g, int id) {
    return g->nodes[id];
}

static status run_with_effects(const graph *g, value output, const sample *inputs, sample *result) {
    graph *part = NULL;
    TRY(graph_extract(g, g->inputs, g->input_count, &output, 1, true, &part));
    status outcome = run_graph(next_backend(NULL), 1, part, inputs, result);
    graph_destroy(part);
    return outcome;
}

static void expect_values(const graph *g, value output, sample *inputs, int count,
                          const double *expected) {
    sample result;
    assert_ok(run_with_effects(g, output, inputs, &result));
    assert_int_equal(sample_count(&result), count);
    assert_close(&result, expected, 0, 0, "the output");
    sample_free(&result);
    samples_free(inputs, g->input_count);
}

/* The first branch is nodes 2 to 6, among which lies an input. The second is node 7. */
static const char two_ways[] = "%flag = input bool[]\n"
                               "%x = input f32[2]\n"
                               "%w = input f32[2]\n"
                               "%zero = constant f32[] 0\n"
                               "%positive = lt(%zero, %x)\n"
                               "guard(%positive; 0)\n"
                               "%product = mul(%x, %w)\n"
                               "%negated = neg(%x)\n";

static value enclose_two_ways(graph *g) {
    const passage ways[] = {{2, 7, NULL, 0, (value[]){at(g, 6)}, 1},
                            {7, 8, NULL, 0, (value[]){at(g, 7)}, 1}};
    const operation what = {.op = OP_IF, .operand_count = 1, .operands = g->inputs};
    return emit_result(g, graph_enclose(g, &what, ways, NULL, 0), 0);
}

static void fill_two_ways(sample *inputs, double flag, double first) {
    inputs[0] = sample_from(RUSH_BOOL, SCALAR, &flag);
    inputs[1] = sample_from(RUSH_F32, SHAPE(2), (double[]){first, 2});
    inputs[2] = sample_from(RUSH_F32, SHAPE(2), (double[]){10, 100});
}

static void each_passage_runs_only_as_its_branch(void **state) {
    (void)state;
    graph *g = parse_graph(two_ways);
    value y = enclose_two_ways(g);
    assert_ok(graph_take_error(g));
    sample inputs[3];
    fill_two_ways(inputs, 1, 1);
    expect_values(g, y, inputs, 2, (double[]){10, 200});
    fill_two_ways(inputs, 0, -1);
    expect_values(g, y, inputs, 2, (double[]){1, -2});

    sample result;
    fill_two_ways(inputs, 1, -1);
    assert_fails(run_with_effects(g, y, inputs, &result), RUSH_GUARD_FAILED, "");
    samples_free(inputs, 3);
    graph_destroy(g);
}

static void a_loop_carries_its_parameters_and_hides_them(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[2]\n"
                           "%w = input f32[2]\n"
                           "%go = constant bool[] true\n"
                           "%iteration = constant i64[] 0\n"
                           "%carried = detach(%x)\n"
                           "%count = cast(%iteration; f32)\n"
                           "%product = mul(%carried, %w)\n"
                           "%next = add(%product, %count)\n");
    const passage body = {3, 8, (value[]){at(g, 3), at(g, 4)}, 2, (value[]){at(g, 2), at(g, 7)}, 2};
    const operation what = {OP_WHILE,         2,   3,  (value[]){at(g, 2), at(g, 0)},
                            (dim[]){1, 3, 3}, {0}, {0}};
    value y = emit_result(g, graph_enclose(g, &what, &body, NULL, 0), 0);
    assert_ok(graph_take_error(g));
    sample inputs[] = {sample_from(RUSH_F32, SHAPE(2), (double[]){1, 2}),
                       sample_from(RUSH_F32, SHAPE(2), (double[]){2, 3})};
    sample result;
    assert_fails(run_with_effects(g, at(g, 7), inputs, &result), RUSH_INVALID, "used outside");
    expect_values(g, y, inputs, 2, (double[]){12, 59});
    graph_destroy(g);
}

static void a_shared_effect_stays_outside(void **state) {
    (void)state;
    graph *g = parse_graph(two_ways);
    graph_withdraw(g, &(passage){.first = 2, .end = 7}, (value[]){at(g, 5)}, 1);
    assert_true(node_has_effect(g, at(g, 5)));
    graph_withdraw(g, &(passage){.first = 2, .end = 7}, NULL, 0);
    assert_false(node_has_effect(g, at(g, 5)));
    graph_withdraw(g, &(passage){.first = 2, .end = 9}, NULL, 0);
    assert_fails(graph_take_error(g), RUSH_INVALID, "within its graph");
    graph_destroy(g);
}

/* At the hint it gives the larger half of x, and at the minimum x twice over. */
static const char uneven[] = "symbol n min 1 hint 4\n"
                             "symbol u runtime\n"
                             "%x = input f64[n]\n"
                             "%sizes = iota(1, n, 1)\n"
                             "%size = reshape(%sizes)\n"
                             "%one = constant i64[] 1\n"
                             "%long = lt(%one, %size)\n"
                             "%choice = if(%long, %x; 0, 0, u) {\n"
                             "    %a = input f64[n]\n"
                             "    %half = slice(%a; 0, n // 2, n - n // 2, 1)\n"
                             "    %square = mul(%half, %half)\n"
                             "    output %square\n"
                             "} else {\n"
                             "    %a = input f64[n]\n"
                             "    %twice = concat(%a, %a; 0)\n"
                             "    output %twice\n"
                             "}\n"
                             "%chosen = result(%choice; 0) : f64[u]\n"
                             "%y = mul(%chosen, %chosen)\n"
                             "output %y\n";

static void branches_may_differ_in_a_listed_size(void **state) {
    (void)state;
    graph *g = parse_graph(uneven);
    text printed = {0};
    assert_ok(graph_print(g, false, &printed));
    graph_destroy(g);
    g = parse_graph(text_chars(&printed));
    text_free(&printed);
    sample x = sample_from(RUSH_F64, SHAPE(5), (double[]){5, 4, 3, 2, 1});
    expect_values(g, g->outputs[0], &x, 3, (double[]){81, 16, 1});
    x = sample_from(RUSH_F64, SHAPE(1), (double[]){3});
    expect_values(g, g->outputs[0], &x, 2, (double[]){9, 9});
    graph_destroy(g);
}

static void uneven_branches_match_finite_differences(void **state) {
    (void)state;
    char source[sizeof uneven + 64] = "";
    size_t kept = (size_t)(strstr(uneven, "output %y") - uneven);
    memcpy(source, uneven, kept);
    static const char ending[] = "%total = sum(%y; 0)\noutput %total\n";
    memcpy(source + kept, ending, sizeof ending);
    check_derivatives(source, 3);
}

static void a_free_axis_must_exist(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"0, 0   ", "in threes"}, {"1, 0, u", "the result"}, {"0, 1, u", "the axis"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char source[sizeof uneven];
        memcpy(source, uneven, sizeof uneven);
        memcpy(strstr(source, "0, 0, u"), cases[i][0], strlen("0, 0, u"));
        graph *g = NULL;
        assert_fails(graph_parse(source, strlen(source), &g), RUSH_INVALID, cases[i][1]);
    }
}

static status call_once(graph *g, const graph *callee, const value *operands, value *result) {
    return graph_inline(g, &(inlining){.callee = callee, .operands = operands}, result);
}

static void each_copy_of_a_graph_has_sizes_of_its_own(void **state) {
    (void)state;
    graph *callee = parse_graph(uneven);
    graph *g = parse_graph("symbol m min 1\n%x = input f64[m]\n");
    value y = NULL;
    assert_ok(call_once(g, callee, g->inputs, &y));
    assert_ok(call_once(g, callee, (value[]){y}, &y));
    graph_destroy(callee);
    sample x = sample_from(RUSH_F64, SHAPE(2), (double[]){5, 2});
    expect_values(g, y, &x, 2, (double[]){256, 256});
    graph_destroy(g);
}

static const char choosy[] = "symbol n min 2 max 6\n"
                             "require n % 2 == 0\n"
                             "%x = input f32[2*n + 1] \"x\"\n"
                             "%y = iota(n, 0, 1)\n"
                             "output %y\n";

static void a_copy_keeps_its_ranges_and_conditions(void **state) {
    (void)state;
    graph *callee = parse_graph(choosy);
    graph *g = parse_graph("symbol m\n%x = input f32[m]\n");
    value y = NULL;
    assert_ok(call_once(g, callee, g->inputs, &y));
    sample x = sample_zeros(RUSH_F32, SHAPE(9), PLACE_DENSE);
    expect_values(g, y, &x, 4, (double[]){0, 1, 2, 3});
    static const int64_t refused[] = {1, 7, 8, 17};
    for (int i = 0; i < COUNT_OF(refused); i++) {
        sample result;
        x = sample_zeros(RUSH_F32, 1, &refused[i], PLACE_DENSE);
        assert_fails(run_with_effects(g, y, &x, &result), RUSH_GUARD_FAILED, "");
        sample_free(&x);
    }
    graph_destroy(g);
    graph_destroy(callee);
}

static void operands_that_cannot_fit_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"%x = input f64[9]", "x should be f32[2*n + 1], but is f64[9]"},
        {"%x = input f32[8]", "x should be f32[2*n + 1], but is f32[8]"},
        {"%x = input f32[17]", "n of x is 8, outside its range of 2 to 6"},
        {"%x = input f32[7]", "break the condition n % 2 == 0"}};
    graph *callee = parse_graph(choosy);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        graph *g = parse_graph(cases[i][0]);
        value y = NULL;
        assert_fails(call_once(g, callee, g->inputs, &y), RUSH_INVALID, cases[i][1]);
        graph_destroy(g);
    }
    graph_destroy(callee);
}

static const char effects[] = "symbol u runtime\n"
                              "%x = input f32[2]\n"
                              "%call = host(%x; 1) \"f\" : (f32[u], bool[])\n"
                              "%y = result(%call; 0)\n"
                              "%fine = result(%call; 1)\n"
                              "guard(%fine; 7)\n"
                              "output %y\n";

static void hosts_and_guards_are_renumbered(void **state) {
    (void)state;
    graph *callee = parse_graph(effects);
    graph *g = parse_graph("%x = input f32[2]\n");
    inlining plan = {callee, g->inputs, (int64_t[]){5}, NULL, 10, 20, 0};
    value y = NULL;
    assert_ok(graph_inline(g, &plan, &y));
    int64_t hint = 0;
    assert_true(size_hint(g->sizes, y->type.shape[0], &hint));
    assert_int_equal(hint, 5);
    assert_int_equal(at(g, 1)->is.attrs[0], 11);
    assert_int_equal(at(g, 4)->is.attrs[0], 20);
    assert_int_equal(plan.next_guard, 21);
    assert_ok(graph_verify(g));
    graph_destroy(g);
    graph_destroy(callee);
}

static void gradients_pass_a_host_only_when_asked(void **state) {
    (void)state;
    graph *g = parse_graph(effects);
    for (int through = 0; through < 2; through++) {
        bool marked[5] = {true};
        mark_gradient_sources(g, through, marked);
        assert_true(marked[2] == through && marked[3] == through);
    }
    bool marked[5] = {[2] = true};
    mark_gradient_targets(g, marked);
    assert_true(marked[1] && !marked[0]);
    graph_destroy(g);
}

static status enclose_and_copy(void *context) {
    graph *g = NULL;
    TRY(graph_parse(two_ways, strlen(two_ways), &g));
    value y = emit_cast(g, enclose_two_ways(g), RUSH_F64);
    status outcome = graph_take_error(g);
    if (outcome == RUSH_OK)
        outcome = call_once(g, context, (value[]){y}, &y);
    graph_destroy(g);
    return outcome;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    graph *callee = parse_graph(uneven);
    fail_each_allocation(enclose_and_copy, callee);
    graph_destroy(callee);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_passage_runs_only_as_its_branch),
        cmocka_unit_test(a_loop_carries_its_parameters_and_hides_them),
        cmocka_unit_test(a_shared_effect_stays_outside),
        cmocka_unit_test(branches_may_differ_in_a_listed_size),
        cmocka_unit_test(uneven_branches_match_finite_differences),
        cmocka_unit_test(a_free_axis_must_exist),
        cmocka_unit_test(each_copy_of_a_graph_has_sizes_of_its_own),
        cmocka_unit_test(a_copy_keeps_its_ranges_and_conditions),
        cmocka_unit_test(operands_that_cannot_fit_are_named),
        cmocka_unit_test(hosts_and_guards_are_renumbered),
        cmocka_unit_test(gradients_pass_a_host_only_when_asked),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
