/* The builder's errors, copying and extracting, and the verifier. */
#include "support.h"

#include "ir/rewrite.h"

#include <string.h>

static value emit_pair(graph *g, opcode op, value a, value b) {
    return graph_emit(g, &(operation){.op = op, .operand_count = 2, .operands = (value[]){a, b}});
}

static void assert_prints(const graph *g, const char *expected) {
    text out = {0};
    assert_ok(graph_verify(g));
    assert_ok(graph_print(g, false, &out));
    assert_string_equal(out.chars, expected);
    text_free(&out);
}

static void building_goes_on_after_an_error_is_taken(void **state) {
    (void)state;
    graph *g = graph_create(NULL);
    value x = graph_input(g, (type){RUSH_F32, SHAPE(2, 3)}, "x");
    graph_set_origin(g, "first.py:1");
    value wrong = emit_pair(g, OP_MATMUL, x, x);
    graph_set_origin(g, NULL);
    graph_output(g, emit_pair(g, OP_ADD, wrong, graph_real(graph_region(g), RUSH_F32, 1)));
    assert_true(graph_failed(g));
    assert_fails(graph_take_error(g), RUSH_INVALID, "f32[2, 3], f32[2, 3], in first.py:1");

    emit_pair(g, OP_ADD, x, wrong);
    assert_fails(graph_take_error(g), RUSH_INVALID, "another graph");
    graph_output(g, emit_pair(g, OP_ADD, x, graph_integer(g, RUSH_F32, 2)));
    assert_ok(graph_take_error(g));
    assert_prints(g, "%0 = input f32[2, 3] \"x\"\n"
                     "%1 = constant f32[] 2\n"
                     "%2 = add(%0, %1) : f32[2, 3]\n"
                     "output %2\n");
    graph_destroy(g);
}

static void a_region_is_closed_and_serves_one_node(void **state) {
    (void)state;
    graph *g = graph_create(NULL);
    value go = graph_integer(g, RUSH_BOOL, 1);
    operation branch = {.op = OP_IF, .operand_count = 1, .operands = &go};
    branch.regions[0] = graph_region(g);
    branch.regions[1] = graph_region(g);
    graph_output(branch.regions[0], go);
    assert_fails(graph_take_error(g), RUSH_INVALID, "another graph or region");
    graph_emit(g, &branch);
    assert_ok(graph_take_error(g));
    graph_emit(g, &branch);
    assert_fails(graph_take_error(g), RUSH_INVALID, "a new one");
    graph_real(branch.regions[0], RUSH_F32, 0);
    assert_fails(graph_take_error(g), RUSH_INVALID, "cannot change");
    graph_destroy(g);
}

static void a_constant_must_lie_within_its_blob(void **state) {
    (void)state;
    const struct {
        size_t offset;
        int64_t count, stride;
        bool fits;
    } cases[] = {{0, 4, 1, true},  {4, 4, 1, false},  {12, 4, -1, true},        {8, 4, -1, false},
                 {2, 1, 1, false}, {12, 99, 0, true}, {0, 3, INT64_MAX, false}, {16, 0, 1, true}};
    const float elements[4] = {0};
    graph *g = graph_create(NULL);
    constant c = {0};
    assert_ok(blob_borrow(elements, sizeof elements, &c.blob));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        c.offset = cases[i].offset;
        c.layout = (layout){RUSH_F32, 1, {cases[i].count}, {cases[i].stride}};
        graph_constant(g, &c);
        assert_int_equal(graph_take_error(g), cases[i].fits ? RUSH_OK : RUSH_INVALID);
    }
    blob_release(c.blob);
    graph_destroy(g);
}

static void copying_updates_sizes_but_keeps_what_binds_symbols(void **state) {
    (void)state;
    graph *g = parse_graph("symbol a\nsymbol b\nsymbol u runtime\n"
                           "%0 = input f32[a]\n"
                           "%1 = input f32[b]\n"
                           "%2 = neg(%1) at \"here\"\n"
                           "%3 = host(%2; 0) : (f32[u])\n"
                           "%4 = result(%3; 0)\n"
                           "%5 = add(%0, %2) at \"there\"\n"
                           "require u == 3 at \"last\"\n");
    graph *copy = graph_create(g->sizes);
    graph_copy_all(copy, g);
    assert_ok(graph_take_error(copy));
    graph_destroy(g);
    assert_prints(copy, "symbol a\nsymbol b\nsymbol u runtime\n"
                        "%0 = input f32[a]\n"
                        "%1 = input f32[b]\n"
                        "require a == b at \"there\"\n"
                        "require u == 3 at \"last\"\n"
                        "%2 = neg(%1) : f32[a] at \"here\"\n"
                        "%3 = host(%2; 0) : (f32[u])\n"
                        "%4 = result(%3; 0) : f32[3]\n"
                        "%5 = add(%0, %2) : f32[a] at \"there\"\n");
    graph_destroy(copy);
}

static const char with_effects[] = "symbol u runtime\n"
                                   "%0 = input i64[]\n"
                                   "%1 = input bool[]\n"
                                   "bind(%0; u)\n"
                                   "%3 = if(%1, %1) {\n"
                                   "    %0 = input bool[]\n"
                                   "    guard(%0; 1)\n"
                                   "} else {\n"
                                   "    %0 = input bool[]\n"
                                   "}\n"
                                   "%4 = iota(u, 0, 1)\n"
                                   "%5 = neg(%4)\n"
                                   "%6 = abs(%4)\n"
                                   "output %5, %6\n";

static void extracting_keeps_only_what_is_needed(void **state) {
    (void)state;
    graph *g = parse_graph(with_effects);
    value middle = g->nodes[4];
    graph *part = NULL;
    assert_ok(graph_extract(g, &middle, 1, g->outputs, 1, false, &part));
    assert_prints(part, "symbol u\n%0 = input i64[u]\n%1 = neg(%0) : i64[u]\noutput %1\n");
    graph_destroy(part);

    assert_ok(graph_extract(g, g->inputs, 2, g->outputs, 1, true, &part));
    assert_int_equal(part->node_count, g->node_count - 1);
    assert_true(sizes_symbol(part->sizes, 0)->at_run_time);
    graph_destroy(part);

    assert_fails(graph_extract(g, g->inputs, 1, g->outputs, 1, true, &part), RUSH_INVALID,
                 "not among the inputs");
    graph_destroy(g);
}

static void the_verifier_finds_damage(void **state) {
    (void)state;
    graph *g = parse_graph(with_effects);
    const struct {
        int id;
        node damaged;
        const char *message;
    } cases[] = {
        {5,
         {.is = {.op = OP_NEG, .operand_count = 1, .operands = &g->outputs[1]}, .id = 5},
         "does not come before it"},
        {5, {.is = g->nodes[5]->is, .id = 6}, "wrong id"},
        {5, {.is = g->nodes[5]->is, .id = 5, .type = {RUSH_I64, SHAPE(2, 2)}}, "not have the type"},
        {5,
         {.is = {.op = OP_EXP, .operand_count = 1, .operands = g->nodes[5]->is.operands}, .id = 5},
         "not defined for i64"},
        {5, {.is.op = OP_CONSTANT, .id = 5}, "must hold bytes"},
        {5, {.is.op = OP_INPUT, .id = 5}, "list of inputs"},
        {2,
         {.is = {.op = OP_COPY, .operand_count = 1, .operands = g->inputs},
          .id = 2,
          .type.dtype = RUSH_I64},
         "u has no value"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        node sound = *g->nodes[cases[i].id];
        *g->nodes[cases[i].id] = cases[i].damaged;
        assert_fails(graph_verify(g), RUSH_INVALID, cases[i].message);
        *g->nodes[cases[i].id] = sound;
    }
    assert_ok(graph_verify(g));
    graph_destroy(g);
}

static status parse_extract_verify_print(void *context) {
    const char *source = context;
    graph *g = NULL;
    graph *part = NULL;
    text out = {0};
    TRY(graph_parse(source, strlen(source), &g));
    status code = graph_extract(g, g->inputs, g->input_count, g->outputs, 1, true, &part);
    if (code == RUSH_OK)
        code = graph_verify(part);
    if (code == RUSH_OK)
        code = graph_print(part, false, &out);
    text_free(&out);
    graph_destroy(part);
    graph_destroy(g);
    return code;
}

static void running_out_of_memory_anywhere_is_reported_and_leaks_nothing(void **state) {
    (void)state;
    fail_each_allocation(parse_extract_verify_print, (void *)with_effects);
    fail_each_allocation(parse_extract_verify_print,
                         "symbol a min 1\nsymbol b min 1\nsymbol c\n"
                         "require c == a*b && a % 4 == 0 && min(b, 9) == b\n"
                         "%x = input f32[a, b] at \"line\"\n"
                         "%w = constant f32[3] [1, 2, 3]\n"
                         "%t = host(%w; 0) \"name\" : (f32[c])\n"
                         "%y = reshape(%x; a // 4, 4*c // a) order(1, 0)\n"
                         "%z = slice(%y; 1, 0, (4*b + 2) // 3, 3)\n"
                         "output %z\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(building_goes_on_after_an_error_is_taken),
        cmocka_unit_test(a_region_is_closed_and_serves_one_node),
        cmocka_unit_test(a_constant_must_lie_within_its_blob),
        cmocka_unit_test(copying_updates_sizes_but_keeps_what_binds_symbols),
        cmocka_unit_test(extracting_keeps_only_what_is_needed),
        cmocka_unit_test(the_verifier_finds_damage),
        cmocka_unit_test(running_out_of_memory_anywhere_is_reported_and_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
