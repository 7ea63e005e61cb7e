/* The dot form: what a picture holds, and that names stay text in it. */
#include "support.h"

#include "ir/text/dot.h"

#include <string.h>

static const char branching[] = "symbol n\n"
                                "%x = input f32[n, 3]\n"
                                "%flag = input bool[]\n"
                                "%half = constant f32[] 0.5\n"
                                "%less = sub(%x, %half) at \"forward (model.py:7)\"\n"
                                "%call = host(%less; 0) \"aten::erfinv\" : (f32[n, 3])\n"
                                "%y = result(%call; 0)\n"
                                "%choice = if(%flag, %y) {\n"
                                "    %a = input f32[n, 3]\n"
                                "    output %a\n"
                                "} else {\n"
                                "    %b = input f32[n, 3]\n"
                                "    %c = cumsum(%b; 1)\n"
                                "    output %c\n"
                                "}\n"
                                "%z = result(%choice; 0)\n"
                                "output %z\n";

static int occurrences(const char *chars, const char *words) {
    int count = 0;
    for (const char *c = strstr(chars, words); c; c = strstr(c + 1, words))
        count++;
    return count;
}

static void each_operand_is_an_edge_and_each_region_a_cluster(void **state) {
    (void)state;
    graph *g = parse_graph(branching);
    char *chars = NULL;
    assert_ok(rush_graph_print((rush_graph *)g, RUSH_PRINT_DOT, &chars));
    const char *const expected[] = {"digraph ",
                                    "\"x\\nf32[n, 3]\\n\"",
                                    "\"constant\\n0.5\\nf32[]\\n\"",
                                    "\"cumsum\\n1\\nf32[n, 3]\\n\"",
                                    "\"aten::erfinv\\n\"",
                                    "forward (model.py:7)",
                                    "n0_2 -> n0_3 [headlabel=1]",
                                    "n2_0 -> n2_1;",
                                    "label=\"else\""};
    for (int i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(occurrences(chars, expected[i]), 1);
    enum { OPERANDS = 8, OUTPUTS = 3, REGIONS = 2 };
    assert_int_equal(occurrences(chars, " -> "), OPERANDS + OUTPUTS + REGIONS);
    assert_int_equal(occurrences(chars, "subgraph "), REGIONS);
    assert_int_equal(occurrences(chars, "{"), occurrences(chars, "}"));
    rush_text_destroy(chars);
    graph_destroy(g);
}

static status draw_parts(const graph *g, text *out) {
    dot_notes notes = {
        .output_names = (const char *const[]){"logits"},
        .homes = (const int[]){-1, -1, -1, 0, 1, 1, 2, 2},
        .parts = (const dot_part[]){{"first", false}, {"second", true}, {"third", false}}};
    return graph_print_dot(g, &notes, out);
}

static void parts_are_clusters_around_their_nodes(void **state) {
    (void)state;
    graph *g = parse_graph(branching);
    text out = {0};
    assert_ok(draw_parts(g, &out));
    const char *const in_order[] = {"n0_2 [",   "\"first\"", "n0_3 [", "}",         "\"second\"",
                                    "n0_4 [",   "n0_5 [",    "}",      "\"third\"", "n0_6 [",
                                    "\"then\"", "n0_7 [",    "}",      "\"logits\""};
    const char *place = out.chars;
    for (int i = 0; i < COUNT_OF(in_order); i++) {
        place = strstr(place, in_order[i]);
        assert_non_null(place);
    }
    assert_int_equal(occurrences(out.chars, "{"), occurrences(out.chars, "}"));
    text_free(&out);
    graph_destroy(g);
}

static void names_stay_text(void **state) {
    (void)state;
    const char *const cases[][2] = {
        {"a\"]; b [", "\"a\\\"]; b [\\n"},
        {"\\N\\", "\"\\\\N\\\\\\n"},
        {"<b>&lt;", "\"<b>&amp;lt;\\n"},
        {"one\ntwo", "\"one\\\\x0atwo\\n"},
        {"caf\xc3\xa9 \xf0\x9f\x94\xa5", "\"caf\xc3\xa9 \xf0\x9f\x94\xa5\\n"},
        {"caf\xe9", "\"caf\\\\xe9\\n"},
        {"\xc0\xa2\xed\xa0\x80", "\"\\\\xc0\\\\xa2\\\\xed\\\\xa0\\\\x80\\n"},
        {"\xef\xbf\xbf", "\"\\\\xef\\\\xbf\\\\xbf\\n"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        graph *g = graph_create(NULL);
        graph_input(g, (type){RUSH_F32, 0, NULL}, cases[i][0]);
        text out = {0};
        assert_ok(graph_print_dot(g, NULL, &out));
        assert_int_equal(occurrences(out.chars, cases[i][1]), 1);
        text_free(&out);
        graph_destroy(g);
    }
}

static status attempt_drawing(void *context) {
    text out = {0};
    status code = draw_parts(context, &out);
    text_free(&out);
    return code;
}

static void running_out_of_memory_is_reported(void **state) {
    (void)state;
    graph *g = parse_graph(branching);
    fail_each_allocation(attempt_drawing, g);
    graph_destroy(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_operand_is_an_edge_and_each_region_a_cluster),
        cmocka_unit_test(parts_are_clusters_around_their_nodes),
        cmocka_unit_test(names_stay_text),
        cmocka_unit_test(running_out_of_memory_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
