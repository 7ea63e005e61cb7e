/* What simplify rewrites, and what it must leave alone. */
#include "outline.h"

static void views_merge_and_cancel(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[2, 3, 4]\n"
                   "%a = reshape(%x; 6, 4)\n"
                   "%b = reshape(%a; 2, 3, 4)\n"
                   "%c = permute(%b; 1, 2, 0)\n"
                   "%d = permute(%c; 2, 0, 1)\n"
                   "%e = slice(%d; 1, 0, 3, 1)\n"
                   "%f = expand(%e; 2, 3, 4)\n"
                   "output %f",
                   "");
    assert_outline(simplify,
                   "%x = input f32[2, 3, 4]\n"
                   "%a = permute(%x; 1, 2, 0)\n"
                   "%b = permute(%a; 0, 2, 1)\n"
                   "%c = slice(%b; 0, 2, 3, -1)\n"
                   "output %c",
                   "permute slice");
}

static void views_of_a_constant_share_its_bytes(void **state) {
    (void)state;
    graph *g = parse_graph("%w = constant f32[2, 3] [1, 2, 3, 4, 5, 6]\n"
                           "%t = permute(%w; 1, 0)\n"
                           "%s = slice(%t; 0, 1, 2, 1)\n"
                           "output %w, %s");
    assert_ok(rewrite(&g, &best_backend()->target, simplify));
    const constant *view_of_it = g->outputs[1]->constant;
    assert_non_null(view_of_it);
    assert_ptr_equal(view_of_it->blob, g->outputs[0]->constant->blob);
    assert_int_equal(view_of_it->offset, sizeof(float));
    assert_int_equal(view_of_it->layout.strides[1], 3);
    graph_destroy(g);
}

static void casts_merge_only_through_a_wider_dtype(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[9]\n"
                   "%a = cast(%x; f64)\n"
                   "%b = cast(%a; f32)\n"
                   "output %b",
                   "");
    assert_outline(simplify,
                   "%x = input f32[9]\n"
                   "%a = cast(%x; bf16)\n"
                   "%b = cast(%a; f32)\n"
                   "output %b",
                   "cast cast");
    assert_outline(simplify,
                   "%x = input f32[9]\n"
                   "%a = cast(%x; i64)\n"
                   "%b = cast(%a; f32)\n"
                   "output %b",
                   "cast cast");
}

static void neutral_operands_go(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[4]\n"
                   "%one = constant f32[1, 1] 1\n"
                   "%zero = constant f32[] 0\n"
                   "%minus = constant f32[] -0.0\n"
                   "%a = mul(%one, %x)\n"
                   "%b = div(%a, %one)\n"
                   "%c = sub(%b, %zero)\n"
                   "%d = add(%c, %minus)\n"
                   "output %d",
                   "reshape");
    assert_outline(simplify,
                   "%i = input i64[4]\n"
                   "%zero = constant i64[] 0\n"
                   "%a = add(%i, %zero)\n"
                   "output %a",
                   "");
}

static void what_differs_at_nan_or_minus_zero_stays(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[4]\n"
                   "%zero = constant f32[] 0\n"
                   "%one = constant f32[] 1\n"
                   "%a = mul(%x, %zero)\n"
                   "%b = add(%x, %zero)\n"
                   "%c = sub(%zero, %x)\n"
                   "%d = div(%one, %x)\n"
                   "output %a, %b, %c, %d",
                   "mul add sub div");
}

static void arithmetic_comes_before_an_expansion(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[1, 4]\n"
                   "%y = input f32[3, 4]\n"
                   "%wide = expand(%x; 3, 4)\n"
                   "%a = add(%wide, %y)\n"
                   "%b = exp(%wide)\n"
                   "output %a, %b",
                   "add exp expand");
}

static void a_division_is_not_moved_ahead_of_an_expansion_to_nothing(void **state) {
    (void)state;
    assert_outline(simplify,
                   "symbol n hint 0\n"
                   "%x = input i64[1]\n"
                   "%zero = constant i64[] 0\n"
                   "%wide = expand(%x; n)\n"
                   "%a = div(%wide, %zero)\n"
                   "output %a",
                   "expand div");
}

static void empty_parts_and_empty_padding_go(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[2, 3]\n"
                   "%e = input f32[2, 0]\n"
                   "%zero = constant f32[] 0\n"
                   "%a = concat(%e, %x; 1)\n"
                   "%b = pad(%a, %zero; 0, 0, 0, 0)\n"
                   "output %b",
                   "");
}

#define PADDED_CONV(fill, amounts)                   \
    "%x = input f32[1, 2, 5, 5]\n"                   \
    "%w = input f32[3, 2, 3, 3]\n"                   \
    "%fill = constant f32[] " fill "\n"              \
    "%p = pad(%x, %fill; " amounts ")\n"             \
    "%y = conv(%p, %w; 1, 2, 2, 1, 1, 1, 0, 0, 1)\n" \
    "output %y"

static void a_convolution_absorbs_zeros_around_its_image(void **state) {
    (void)state;
    assert_outline(simplify, PADDED_CONV("0", "0, 0, 0, 0, 0, 1, 2, 3"), "conv");
    assert_outline(simplify, PADDED_CONV("1", "0, 0, 0, 0, 0, 1, 2, 3"), "pad conv");
    assert_outline(simplify, PADDED_CONV("0", "0, 1, 0, 0, 0, 1, 2, 3"), "pad conv");
}

static void padding_that_may_be_the_whole_image_stays(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[1, 2, 0, 5]\n"
                   "%w = input f32[3, 2, 3, 3]\n"
                   "%zero = constant f32[] 0\n"
                   "%p = pad(%x, %zero; 0, 0, 0, 0, 2, 2, 0, 0)\n"
                   "%y = conv(%p, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                   "output %y",
                   "pad conv");
    assert_outline(simplify,
                   "symbol n min 0 hint 4\n"
                   "%x = input f32[1, 2, 5, n]\n"
                   "%w = input f32[3, 2, 3, 3]\n"
                   "%zero = constant f32[] 0\n"
                   "%p = pad(%x, %zero; 0, 0, 0, 0, 0, 0, 2, 2)\n"
                   "%y = conv(%p, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                   "output %y",
                   "pad conv");
}

static void a_repeated_matrix_is_multiplied_as_one(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[3, 2, 4]\n"
                   "%w = input f32[4, 5]\n"
                   "%wide = expand(%w; 3, 4, 5)\n"
                   "%y = matmul(%x, %wide)\n"
                   "output %y",
                   "matmul");
}

static void repeated_heads_become_groups_and_masks_shrink(void **state) {
    (void)state;
    assert_outline(simplify,
                   "symbol n hint 3\n"
                   "%q = input f32[2, 6, n, 4]\n"
                   "%k = input f32[2, 2, n, 4]\n"
                   "%mask = input f32[2, 1, 1, n]\n"
                   "%a = reshape(%k; 2, 2, 1, n, 4)\n"
                   "%b = expand(%a; 2, 2, 3, n, 4)\n"
                   "%c = reshape(%b; 2, 6, n, 4)\n"
                   "%wide = expand(%mask; 2, 6, n, n)\n"
                   "%y = attention(%q, %c, %c, %wide; 0, 0.5)\n"
                   "output %y",
                   "attention");
}

static void tiled_heads_are_not_groups(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%q = input f32[1, 6, 3, 4]\n"
                   "%k = input f32[1, 1, 2, 3, 4]\n"
                   "%b = expand(%k; 1, 3, 2, 3, 4)\n"
                   "%c = reshape(%b; 1, 6, 3, 4)\n"
                   "%y = attention(%q, %c, %c; 0, 0.5)\n"
                   "output %y",
                   "expand reshape attention");
}

static void only_a_guard_that_is_known_to_hold_goes(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%c = input bool[]\n"
                   "%yes = constant bool[] true\n"
                   "guard(%yes; 0)\n"
                   "guard(%c; 1)",
                   "guard");
}

#define TANH_GELU(cubed)                    \
    "%x = input f32[40]\n"                  \
    "%half = constant f32[] 0.5\n"          \
    "%one = constant f32[] 1\n"             \
    "%three = constant f32[] 3\n"           \
    "%root = constant f32[] 0.7978845608\n" \
    "%cubed = constant f32[] " cubed "\n"   \
    "%a = mul(%x, %half)\n"                 \
    "%b = pow(%x, %three)\n"                \
    "%c = mul(%b, %cubed)\n"                \
    "%d = add(%x, %c)\n"                    \
    "%e = mul(%d, %root)\n"                 \
    "%f = tanh(%e)\n"                       \
    "%g = add(%f, %one)\n"                  \
    "%y = mul(%a, %g)\n"                    \
    "output %y"

static void gelu_is_recognised_with_its_own_constants_only(void **state) {
    (void)state;
    assert_outline(simplify, TANH_GELU("0.044715"), "gelu_tanh");
    assert_outline(simplify, TANH_GELU("0.0447"), "mul pow mul add mul tanh add mul");
    assert_outline(simplify,
                   "%x = input f32[40]\n"
                   "%half = constant f32[] 0.5\n"
                   "%one = constant f32[] 1\n"
                   "%root = constant f32[] 1.41421356237\n"
                   "%a = div(%x, %root)\n"
                   "%b = erf(%a)\n"
                   "%c = add(%one, %b)\n"
                   "%d = mul(%c, %x)\n"
                   "%y = mul(%d, %half)\n"
                   "output %y",
                   "gelu");
}

static void silu_is_recognised(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[40]\n"
                   "%other = input f32[40]\n"
                   "%s = sigmoid(%x)\n"
                   "%a = mul(%s, %x)\n"
                   "%b = mul(%s, %other)\n"
                   "output %a, %b",
                   "sigmoid silu mul");
}

#define RMS_NORM(axis)                 \
    "%x = input f32[8, 8]\n"           \
    "%w = input f32[8]\n"              \
    "%count = constant f32[] 8\n"      \
    "%epsilon = constant f32[] 0.01\n" \
    "%one = constant f32[] 1\n"        \
    "%a = mul(%x, %x)\n"               \
    "%b = sum(%a; " axis ")\n"         \
    "%c = div(%b, %count)\n"           \
    "%d = add(%c, %epsilon)\n"         \
    "%e = sqrt(%d)\n"                  \
    "%f = div(%one, %e)\n"             \
    "%g = mul(%x, %f)\n"               \
    "%y = mul(%w, %g)\n"               \
    "output %y"

static void rms_norm_is_recognised_along_the_last_axis(void **state) {
    (void)state;
    assert_outline(simplify, RMS_NORM("1"), "rms_norm");
    assert_outline(simplify, RMS_NORM("0"), "mul sum div add sqrt div mul mul");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(views_merge_and_cancel),
        cmocka_unit_test(views_of_a_constant_share_its_bytes),
        cmocka_unit_test(casts_merge_only_through_a_wider_dtype),
        cmocka_unit_test(neutral_operands_go),
        cmocka_unit_test(what_differs_at_nan_or_minus_zero_stays),
        cmocka_unit_test(arithmetic_comes_before_an_expansion),
        cmocka_unit_test(a_division_is_not_moved_ahead_of_an_expansion_to_nothing),
        cmocka_unit_test(empty_parts_and_empty_padding_go),
        cmocka_unit_test(a_convolution_absorbs_zeros_around_its_image),
        cmocka_unit_test(padding_that_may_be_the_whole_image_stays),
        cmocka_unit_test(a_repeated_matrix_is_multiplied_as_one),
        cmocka_unit_test(repeated_heads_become_groups_and_masks_shrink),
        cmocka_unit_test(tiled_heads_are_not_groups),
        cmocka_unit_test(only_a_guard_that_is_known_to_hold_goes),
        cmocka_unit_test(gelu_is_recognised_with_its_own_constants_only),
        cmocka_unit_test(silu_is_recognised),
        cmocka_unit_test(rms_norm_is_recognised_along_the_last_axis),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
