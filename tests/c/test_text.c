/* The text form: exact constants, the ways that people write it, and its errors. */
#include "support.h"

#include <string.h>

static graph *printed_and_parsed(const graph *g) {
    text out = {0};
    assert_ok(graph_print(g, false, &out));
    graph *again = parse_graph(out.chars);
    text_free(&out);
    return again;
}

static void constants_come_back_bit_for_bit(void **state) {
    (void)state;
    /* Zeros, infinities, NaNs and the extremes, at the top of whatever width the dtype has. */
    const uint16_t special[] = {0, 0x8000, 0x7c00, 0x7f80, 0x7ff0, 0xfff8, 0x7fc0, 0x7e00, 0xffff};
    rng r = {3};
    for (dtype t = RUSH_BOOL; t <= RUSH_F64; t++) {
        size_t size = dtype_size(t);
        sample s = sample_random(&r, t, SHAPE(50, 40), PLACE_PERMUTED, 0, 1);
        s.constant = true;
        for (int i = 0; t != RUSH_BOOL && i < sample_count(&s); i++) {
            uint64_t bits = i < COUNT_OF(special) ? (uint64_t)special[i] << 48 : rng_next(&r);
            bits = i == COUNT_OF(special) ? 1 : bits >> (64 - 8 * size);
            memcpy(sample_at(&s, i), &bits, size);
        }
        graph *g = graph_create(NULL);
        add_sample(g, &s);
        graph *again = printed_and_parsed(g);
        blob *b = again->nodes[0]->constant->blob;
        assert_ok(blob_pin(b));
        for (int64_t i = 0; i < sample_count(&s); i++)
            assert_memory_equal((const char *)blob_data(b) + (size_t)i * size, sample_at(&s, i),
                                size);
        blob_unpin(b);
        graph_destroy(again);
        graph_destroy(g);
        sample_free(&s);
    }
}

static void any_spelling_of_a_graph_reads_the_same(void **state) {
    (void)state;
    const char *const spellings[] = {
        "symbol n min 1\n%0 = input f32[n, 2] \"x\"\n%1 = constant f32[2] [0.5, -1]\n"
        "%2 = add(%0, %1) : f32[n, 2]\noutput %2\n",
        "\xef\xbb\xbfsymbol n min 1\r\n\r\n%x = input f32[n,2]\r\n%c = constant f32[2] [.5,\r\n"
        " -1.0,]\r\n%y = add(%x,%c)\r\noutput %y",
        "# caf\xc3\xa9\rsymbol\tn\xc2\xa0min +1 \r  %x=input f32[ n , 1+1 ] # note\r"
        "%c = constant f32[2] [5E-1, -1e0]\r%y = add(\r%x,\r%c\r)\routput %y\r\r",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        graph *g = parse_graph(spellings[i]);
        text out = {0};
        assert_ok(graph_print(g, false, &out));
        assert_string_equal(out.chars, spellings[0]);
        text_free(&out);
        graph_destroy(g);
    }
}

static void symbols_with_awkward_names_stay_apart(void **state) {
    (void)state;
    const char *const names[] = {"s1", NULL, "x.shape[0]", "x.shape[0]", "9", "min", ""};
    graph *g = graph_create(NULL);
    dim shape[COUNT_OF(names)];
    for (int i = 0; i < COUNT_OF(names); i++)
        shape[i] = size_symbol(g->sizes, (symbol){names[i], i, 9, i + 1, false});
    graph_input(g, (type){RUSH_U8, COUNT_OF(names), shape}, NULL);
    graph *again = printed_and_parsed(g);
    for (int i = 0; i < COUNT_OF(names); i++) {
        const symbol *s = sizes_symbol(again->sizes, i);
        assert_int_equal(size_symbol_index(again->sizes, again->inputs[0]->type.shape[i]), i);
        assert_true(s->min == i && s->max == 9 && s->hint == i + 1);
    }
    graph_destroy(again);
    graph_destroy(g);
}

static void errors_give_the_line_and_the_column(void **state) {
    (void)state;
    const char *const cases[][2] = {
        {"%x = input f32[2]\r\n%y = bend(%x)", "line 2, column 6: no operator is named 'bend'"},
        {"%y = neg(%x)", "line 1, column 10: %x is not defined"},
        {"%x = input f32[] \"\xc3\xa9\" oops", "column 22: expected the end of the line"},
        {"%x = input f32[]\n%x = neg(%x)", "line 2, column 2: 'x' is already defined"},
        {"%x = input i8[]\n\n  exp(%x)", "line 3, column 3: exp: it is not defined for i8"},
        {"input float[2]", "expected a type such as f32[2, 3], found 'float'"},
        {"input f32[n]", "no symbol is named 'n'"},
        {"input f32[2", "expected ']', found the end of the text"},
        {"input f32[4 / 2]", "divided by //"},
        {"input f32[1 // 0]", "divided by zero"},
        {"input f32[99999999999999999999]", "not a 64-bit integer"},
        {"input \xe2\x80\x9c", "found the byte 0xe2"},
        {"", "the text is empty"},
        {"input f32[] \"open\n", "not closed"},
        {"input f32[] \"\\q\"", "its escapes are"},
        {"%x = input f32[]\ncast(%x; half)", "expected a dtype, found 'half'"},
        {"constant u8[] 256", "'256' is not a value of u8"},
        {"constant i32[] 1.5", "not a value of i32"},
        {"constant f16[] 1e5", "not a value of f16"},
        {"constant f32[] 1,5", "expected the end of the line"},
        {"constant f32[2] [1, 2, 3]", "needs 2 elements, and has 3"},
        {"constant f32[1000000000000] [1]", "needs 1000000000000 elements, and has 1"},
        {"constant f32[9] [...]", "were left out"},
        {"symbol n min 3 max 2", "0 <= min <= max"},
        {"symbol n hint 2\nrequire n > 5", "line 2, column 9: require:"},
        {"symbol n\nrequire 1 <= n <= 8", "do not chain"},
        {"%x = input f32[]\nfused() {\nneg(%x)\n}", "sees only its own inputs"},
        {"fused() {\n", "expected '}'"},
        {"\xff\xfe%", "UTF-16"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        graph *g = NULL;
        if (graph_parse(cases[i][0], strlen(cases[i][0]), &g) == RUSH_OK ||
            !strstr(status_message(), cases[i][1]))
            fail_msg("%s: %s", cases[i][0], g ? "accepted" : status_message());
    }
}

static void nesting_is_limited(void **state) {
    (void)state;
    const char *const cases[][2] = {{"require ", "("}, {"require ", "-"}, {"", "fused() {\n"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        text source = {0};
        text_append(&source, "%s", cases[i][0]);
        for (int depth = 0; depth < 100000; depth++)
            text_append(&source, "%s", cases[i][1]);
        graph *g = NULL;
        assert_fails(graph_parse(source.chars, source.length, &g), RUSH_UNSUPPORTED, "deep");
        text_free(&source);
    }
}

static void damaged_text_is_refused_or_gives_a_sound_graph(void **state) {
    (void)state;
    static const char source[] =
        "symbol n min 1 hint 4\nsymbol u runtime\nrequire n % 2 == 0 || !(n < 9)\n"
        "%x = input f32[n, 2] \"a\\x41\"\n%g = constant bool[] true\n"
        "%c = constant f16[2] [1, nan_0x7e01]\n%s = slice(%x; 0, 1, max(n // 2, 1), 1) order(1, "
        "0)\n"
        "%t = while(%g, %s; 0, 9, u) at \"b\" {\n%i = input i64[]\n%s = input f32[n // 2, 2]\n"
        "%g = lt(%i, %i)\noutput %g, %s\n}\n%r = result(%t; 0)\noutput %r\n";
    graph_destroy(parse_graph(source));
    rng r = {4};
    int accepted = 0;
    for (int round = 0; round < 10000; round++) {
        int64_t length = round < (int)sizeof source ? round : (int)sizeof source - 1;
        sample bytes = sample_zeros(RUSH_U8, 1, &length, PLACE_DENSE);
        char *damaged = memcpy(bytes.block, source, (size_t)length);
        for (int i = 0; round > length && i <= round % 2; i++)
            damaged[rng_int(&r, 0, length - 1)] = source[rng_int(&r, 0, length)];
        graph *g = NULL;
        if (graph_parse(damaged, (size_t)length, &g) == RUSH_OK) {
            accepted++;
            assert_ok(graph_verify(g));
            graph_destroy(printed_and_parsed(g));
        }
        graph_destroy(g);
        sample_free(&bytes);
    }
    assert_in_range(accepted, 100, 5000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(constants_come_back_bit_for_bit),
        cmocka_unit_test(any_spelling_of_a_graph_reads_the_same),
        cmocka_unit_test(symbols_with_awkward_names_stay_apart),
        cmocka_unit_test(errors_give_the_line_and_the_column),
        cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(damaged_text_is_refused_or_gives_a_sound_graph),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
