/* Each batching rule gives what the original graph gives on each example, and so do its gradients.
 */
#include "batch_oracle.h"

#include "passes/batch/rule.h"

#include <stdio.h>
#include <string.h>

static const char symbols[] = "symbol n\nsymbol m\nsymbol k min 1\nsymbol u runtime\n";

/* A case gets those of these inputs that it mentions. */
static const char *const inputs[] = {
    "%one = input f32[]",           "%row = input f32[3]",         "%grid = input f32[4, 3]",
    "%x = input f32[n, 3]",         "%column = input f32[n, 1]",   "%other = input f32[m, 3]",
    "%line = input f32[m]",         "%signal = input f32[2, n]",   "%heads = input f32[2, n, 4]",
    "%pairs = input f32[n, m]",     "%image = input f32[2, n, m]", "%mixed = input f32[n, 2, m]",
    "%square = input f32[n, n]",    "%half = input f16[n, 3]",     "%boxes = input f32[n, 4]",
    "%some = input f32[n, k]",      "%at = input i64[]",           "%few = input i64[2]",
    "%ids = input i64[m]",          "%own = input i64[n]",         "%each = input i64[m, 3]",
    "%beside = input i64[n, 2]",    "%picks = input i64[n, m]",    "%flags = input bool[n]",
    "%marks = input bool[2, n, m]", "%fixed = input bool[5]",      "%w_row = input f32[3]",
    "%w_one = input f32[]",         "%w_table = input f32[6, 3]",  "%w_wide = input f32[1, 3, 6]",
    "%w_ids = input i64[2]",        "%w_at = input i64[]",         "%w_some = input f32[k]",
};

typedef struct rule_case {
    const char *body; /* gives %y */
    int binds;
} rule_case;

static bool mentions(const char *body, const char *declaration) {
    size_t length = strcspn(declaration, " ");
    for (const char *at = strchr(body, '%'); at; at = strchr(at + 1, '%'))
        if (strncmp(at, declaration, length) == 0 && !is_name_character(at[length]))
            return true;
    return false;
}

static void append_body(text *source, const char *body) {
    for (int i = 0; i < COUNT_OF(inputs); i++)
        if (mentions(body, inputs[i]))
            text_append(source, "%s\n", inputs[i]);
    text_append(source, "%s\noutput %%y\n", body);
}

static batch_report check_source(text *source) {
    batch_report report = check_batched_text(text_chars(source));
    text_free(source);
    return report;
}

static batch_report check_body(const char *body) {
    text source = {0};
    text_append(&source, "%s", symbols);
    append_body(&source, body);
    return check_source(&source);
}

/* As both branches of an `if`, where the rules meet selections of the examples. */
static void check_in_branches(const char *body) {
    text source = {0};
    text operands = {0};
    text_append(&source, "%s%%which = input bool[]\n", symbols);
    for (int i = 0; i < COUNT_OF(inputs); i++) {
        if (!mentions(body, inputs[i]))
            continue;
        text_append(&source, "%s\n", inputs[i]);
        text_append(&operands, ", %.*s", (int)strcspn(inputs[i], " "), inputs[i]);
    }
    text_append(&source, "%%both = if(%%which%s) {\n", text_chars(&operands));
    append_body(&source, body);
    text_append(&source, "} else {\n");
    append_body(&source, body);
    text_append(&source, "}\n%%y = result(%%both; 0)\noutput %%y\n");
    text_free(&operands);
    assert_int_equal(check_source(&source).notes, 0);
}

static void check_cases(const rule_case *cases, int count) {
    for (int i = 0; i < count; i++) {
        const char *body = cases[i].body;
        batch_report report = check_body(body);
        if (report.notes > 0 || report.binds != cases[i].binds)
            fail_msg("%s\nit has %d notes and %d binds", body, report.notes, report.binds);
        if (!strstr(body, "bind") && !strstr(body, "input") && !strstr(body, "require"))
            check_in_branches(body);
    }
}

static void every_operator_has_a_rule(void **state) {
    (void)state;
    for (int op = 0; op < OP_COUNT; op++)
        if (!batch_rule_for((opcode)op))
            fail_msg("%s has no batching rule", op_table[op].name);
}

static void elementwise_operands_broadcast_within_each_example(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = tanh(%x)", 0},
        {"%y = cast(%x; i32)", 0},
        {"%y = mul(%x, %w_row)", 0},
        {"%y = mul(%w_one, %image)", 0},
        {"%y = mul(%one, %w_table)", 0},
        {"%y = sub(%row, %x)", 0},
        {"%y = mul(%x, %column)", 0},
        {"%y = mul(%some, %w_some)", 0},
        {"%y = mul(%pairs, %image)", 0},
        {"%y = mul(%image, %line)", 0},
        {"%y = mul(%column, %pairs)", 0},
        {"%y = mul(%column, %line)", 1},
        {"%y = mul(%column, %square)", 0},
        {"%y = where(%flags, %signal, %one)", 0},
        {"%a = reshape(%w_row; 3, 1)\n%y = mul(%a, %line)", 0},
        {"%a = reshape(%x; n, 1, 3)\n%y = sub(%a, %other)", 1},
        {"%a = reshape(%x; n, 1, 3)\n%y = sub(%a, %x)", 1},
        {"%a = detach(%x)\n%y = mul(%a, %x)", 0},
        {"%y = detach(%row, %w_row)", 0},
        {"%y = detach(%w_row, %row)\n# %row", 0},
        {"%y = neg(%w_row)\n# %x", 0},
        {"%y = iota(n, 0, 1)\n# %x", 0},
        {"%y = iota(3, n, m)\n# %pairs", 0},
        {"%y = iota(2*n + k, m, -2)\n# %some %line", 0},
        {"%y = iota(max(n, m) // 2, n % 3, min(n, 2))\n# %pairs", 1},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void views_split_merge_and_move_ragged_axes(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = reshape(%grid; 2, 6)", 0},
        {"%y = reshape(%x; 1, n, 1, 3)", 0},
        {"%y = reshape(%x; 3*n)", 0},
        {"%y = reshape(%x; 3, n)", 0},
        {"%y = reshape(%signal; n, 2)", 0},
        {"%y = reshape(%heads; 2, n, 2, 2)", 0},
        {"%y = reshape(%heads; 2, 2*n, 2)", 0},
        {"%y = reshape(%heads; 2*n, 4)", 0},
        {"%y = reshape(%image; 2, n*m)", 0},
        {"%y = reshape(%image; 2, m, n)", 0},
        {"%y = reshape(%mixed; 2*n, m)", 0},
        {"%y = reshape(%mixed; n, 2*m)", 0},
        {"%y = reshape(%some; k, n)", 0},
        {"%y = reshape(%some; k*n)", 0},
        {"%y = reshape(%x; n // 2, 2, 3)", 0},
        {"%y = reshape(%x; 2, n // 2, 3)", 0},
        {"%y = reshape(%x; 6)", 0},
        {"%a = slice(%x; 1, 0, 0, 1)\n%y = reshape(%a; 0, m)\n# %line", 0},
        {"%y = permute(%heads; 1, 2, 0)", 0},
        {"%y = permute(%grid; 1, 0)", 0},
        {"%y = permute(%square; 1, 0)", 0},
        {"%y = permute(%mixed; 2, 1, 0)", 0},
        {"%y = expand(%w_row; n, 3)\n# %x", 0},
        {"%y = expand(%row; 2, n, 3)\n# %x", 0},
        {"%y = expand(%column; n, 4)", 0},
        {"%y = expand(%column; m, n, m)\n# %line", 1},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void slices_have_bounds_of_their_own(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = slice(%x; 1, 2, 2, -1)", 0},
        {"%y = slice(%x; 0, 0, n, 1)", 0},
        {"%y = slice(%x; 0, 1, n - 1, 1)", 0},
        {"%y = slice(%x; 0, n - 1, 1, 1)", 0},
        {"%y = slice(%x; 0, n - 1, n, -1)", 0},
        {"%y = slice(%heads; 1, 0, 2, 1)", 0},
        {"%y = slice(%heads; 1, 0, (n + 1) // 2, 2)", 1},
        {"%y = slice(%image; 1, 0, min(n, 2), 1)", 2},
        {"%y = slice(%mixed; 2, 1, 1, 1)", 1},
        {"%y = slice(%w_table; 0, 1, n, 1)\n# %x", 0},
        {"%y = slice(%w_wide; 2, n, 2, 1)\n# %x", 0},
        {"%y = slice(%grid; 1, 0, n, 1)\n# %x", 0},
        {"%y = slice(%heads; 2, m, 1, 1)\n# %line", 0},
        {"%y = slice(%heads; 2, 0, m, 1)\n# %line", 1},
        {"bind(%at; u)\n%y = slice(%x; 0, u, n - u, 1)", 1},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void parts_go_to_their_places(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = concat(%x, %column, %x; 1)", 0},
        {"%y = concat(%grid, %w_table; 0)", 0},
        {"%y = concat(%x, %other; 0)", 0},
        {"%y = concat(%w_table, %x, %grid; 0)", 0},
        {"%y = concat(%pairs, %x; 1)", 0},
        {"%a = reshape(%line; 1, m)\n%y = concat(%a, %pairs, %a; 0)", 0},
        {"%y = concat(%image, %image; 1)", 0},
        {"%y = pad(%x, %w_one; 0, 0, 1, 2)", 0},
        {"%y = pad(%x, %w_one; 1, 2, 0, 1)", 0},
        {"%y = pad(%x, %one; 0, 0, 1, 0)", 0},
        {"%y = pad(%x, %w_one; 0, 4 - n, 0, 0)", 0},
        {"%y = pad(%w_row, %w_one; n, 4 - n)\n# %x", 0},
        {"%y = pad(%image, %one; 1, 0, 1, m, 0, 2)", 1},
        {"%y = update(%x, %column; 1, 1, 1)", 0},
        {"%y = update(%x, %other; 0, 0, 2)", 0},
        {"%y = update(%w_table, %x; 0, 1, 1)", 0},
        {"%a = reshape(%row; 1, 3)\n%y = update(%x, %a; 0, n - 1, 1)", 0},
        {"%y = update(%x, %column; 1, m, 1)\n# %line", 0},
        {"%a = reshape(%line; 1, m)\n%y = update(%pairs, %a; 0, 1, 1)", 0},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void indices_stay_within_their_example(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = wrap_index(%ids; 5)", 0},
        {"%y = wrap_index(%ids; n)\n# %x", 0},
        {"%y = wrap_index(%w_at; n + 5)\n# %x", 0},
        {"%y = check_index(%beside, %own; 1)", 0},
        {"%y = take(%w_table, %ids; 0)", 0},
        {"%y = take(%w_wide, %beside; 2)", 0},
        {"%y = take(%x, %at; 0)", 0},
        {"%y = take(%x, %w_ids; 0)", 0},
        {"%y = take(%x, %w_at; 1)", 0},
        {"%y = take(%x, %few; 1)", 0},
        {"%y = take(%x, %ids; 1)", 1},
        {"%y = take(%grid, %at; 0)", 0},
        {"%y = take(%grid, %few; 1)", 0},
        {"%y = take(%grid, %ids; 1)", 0},
        {"%y = take(%heads, %ids; 1)", 0},
        {"%y = take(%heads, %few; 2)", 0},
        {"%y = take(%image, %at; 1)", 1},
        {"%y = take(%mixed, %own; 2)", 1},
        {"%a = wrap_index(%each; n)\n%y = take(%x, %a; 0)", 0},
        {"%y = gather(%x, %beside; 1)", 0},
        {"%y = gather(%x, %each; 0)", 0},
        {"%y = gather(%w_table, %each; 0)", 0},
        {"%y = gather(%grid, %each; 0)", 0},
        {"%y = gather(%line, %w_ids; 0)", 0},
        {"%y = gather(%x, %picks; 1)", 0},
        {"%y = gather(%pairs, %beside; 1)", 0},
        {"%y = gather(%pairs, %picks; 0)", 0},
        {"%y = scatter(%x, %each, %other; 0, add)", 0},
        {"%y = scatter(%w_table, %each, %other; 0, max)", 0},
        {"%y = scatter(%x, %picks, %pairs; 1, set)", 0},
        {"%y = scatter(%pairs, %picks, %pairs; 0, mul)", 0},
        {"%a = slice(%x; 1, 0, 2, 1)\n%y = scatter(%x, %beside, %a; 1, min)", 0},
        {"%a = reshape(%ids; m, 1)\n%b = expand(%a; m, 3)\n%y = scatter(%x, %b, %other; 0, add)",
         0},
    };
    check_cases(cases, COUNT_OF(cases));
    assert_true(check_body("%y = take(%x, %few; 0)").refusals > 0);
    assert_true(check_body("%y = gather(%x, %each; 0)").refusals > 0);
    assert_true(check_body("%y = scatter(%x, %each, %other; 0, set)").refusals > 0);
}

static void reductions_and_scans_end_with_each_example(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = sum(%x; 0)", 0},
        {"%y = sum(%x; 1)", 0},
        {"%y = sum(%heads; 0, 1)", 0},
        {"%y = sum(%half; 0, 1)", 0},
        {"%y = sum(%image; 1, 2)", 0},
        {"%y = sum(%image; 1)", 1},
        {"%y = sum(%mixed; 1, 2)", 1},
        {"%y = prod(%signal; 1)", 0},
        {"%y = amax(%x; 0)", 0},
        {"%y = amax(%heads; 0, 1)", 0},
        {"%y = amin(%mixed; 0, 1)", 1},
        {"%y = amax(%flags; 0)", 0},
        {"%y = amin(%flags; 0)", 0},
        {"%y = argmax(%x; 0)", 0},
        {"%y = argmin(%x; 1)", 0},
        {"%y = argmin(%image; 1)", 1},
        {"%y = argmax(%flags; 0)", 0},
        {"%a = cast(%each; f32)\n%b = sqrt(%a)\n%y = argmin(%b; 0)", 0},
        {"%y = cumsum(%heads; 1)", 0},
        {"%y = cumsum(%heads; 2)", 0},
        {"%y = cumprod(%x; 0)", 0},
        {"%y = cumsum(%mixed; 0)", 1},
    };
    check_cases(cases, COUNT_OF(cases));
    assert_true(check_body("require n < 3\n%y = argmax(%x; 0)").refusals > 0);
}

static void sorts_and_selections_end_with_each_example(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%y = argsort(%x; 2, 1)", 0},
        {"%y = argsort(%signal; n, 0)", 0},
        {"%y = argsort(%signal; 2, 1)", 0},
        {"%y = argsort(%image; min(m, 2), 1)", 3},
        {"%y = argsort(%grid; n, 0)\n# %x", 0},
        {"%y = argsort(%w_table; n, 0)\n# %x", 0},
        {"%y = nonzero(%marks; 3)", 0},
        {"%y = nonzero(%fixed; n)\n# %x", 0},
        {"%a = cast(%flags; i64)\n%b = sum(%a; 0)\n%c = reshape(%b)\nbind(%c; u)\n"
         "%d = nonzero(%flags; u)\n%y = take(%x, %d; 0)",
         1},
        {"%a = constant f32[4] [0, 0, 9, 9]\n%b = add(%a, %boxes)\n%y = nms(%b; 0.5)", 0},
        {"%a = constant f32[4] [0, 0, 9, 9]\n%b = add(%a, %boxes)\n%c = cast(%flags; i64)\n"
         "%y = nms(%b, %c; 0.3)",
         0},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void segments_nest_inside_examples(void **state) {
    (void)state;
#define OFFSETS "%o = iota(m + 1, 0, 1)\n%n = iota(1, n, 0)\n%p = min(%o, %n)\n# %line %x\n"
    static const rule_case cases[] = {
        {OFFSETS "%y = segment_ids(%p; n)", 0},
        {OFFSETS "%y = segment_reduce(%x, %p; max)", 0},
        {OFFSETS "%y = segment_scan(%x, %p; add, 1)", 0},
        {OFFSETS "%y = segment_argsort(%x, %p; 1)", 0},
        {"%o = constant i64[4] [0, 1, 1, 4]\n%y = segment_reduce(%grid, %o; add)", 0},
        {"%o = iota(2, 0, n)\n%y = segment_reduce(%x, %o; mul)", 0},
    };
    check_cases(cases, COUNT_OF(cases));
    assert_true(check_body(cases[1].body).refusals > 0);
#undef OFFSETS
}

static void inputs_may_share_and_derive_their_sizes(void **state) {
    (void)state;
    static const rule_case cases[] = {
        {"%a = input f32[2*n + 1]\n%y = slice(%a; 0, 1, n, 2)", 0},
        {"%a = input f32[n + 1, 3]\n%b = slice(%a; 0, 1, n, 1)\n%y = mul(%b, %x)", 0},
        {"%a = input f32[n + m]\n%y = slice(%a; 0, m, n, 1)\n# %line", 0},
        {"%a = input f32[n + k]\n%y = slice(%a; 0, k, n, 1)\n# %w_some", 0},
        {"%y = mul(%x, %other)", 0},
        {"%y = mul(%signal, %w_row)", 0},
        {"%y = mul(%signal, %w_some)", 0},
        {"require k == 2*n\n%a = reshape(%signal; 2*n)\n%y = mul(%a, %w_some)", 0},
        {"require n <= k\n%y = slice(%w_some; 0, 0, n, 1)\n# %x", 0},
        {"bind(%w_at; u)\nrequire u <= n\n%y = slice(%x; 0, 0, u, 1)", 1},
        {"require m == 0 || n % m == 0\n%y = neg(%pairs)", 0},
        {"guard(%flags; 3)\n%y = neg(%x)", 0},
    };
    check_cases(cases, COUNT_OF(cases));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operator_has_a_rule),
        cmocka_unit_test(elementwise_operands_broadcast_within_each_example),
        cmocka_unit_test(views_split_merge_and_move_ragged_axes),
        cmocka_unit_test(slices_have_bounds_of_their_own),
        cmocka_unit_test(parts_go_to_their_places),
        cmocka_unit_test(indices_stay_within_their_example),
        cmocka_unit_test(reductions_and_scans_end_with_each_example),
        cmocka_unit_test(sorts_and_selections_end_with_each_example),
        cmocka_unit_test(segments_nest_inside_examples),
        cmocka_unit_test(inputs_may_share_and_derive_their_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
