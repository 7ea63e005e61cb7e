/* Fusion, the sinking of views that clears its way, and the layouts that spare copies. */
#include "outline.h"

static void a_chain_of_mixed_dtypes_is_one_kernel(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[3, 4]\n"
                   "%i = input i64[3, 4]\n"
                   "%f = cast(%i; f32)\n"
                   "%c = lt(%x, %f)\n"
                   "%e = exp(%x)\n"
                   "%y = where(%c, %e, %f)\n"
                   "output %y",
                   "fused{cast lt exp where}");
}

static void what_is_broadcast_is_computed_once(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[3, 4]\n"
                   "%v = input f32[4]\n"
                   "%a = exp(%v)\n"
                   "%b = neg(%a)\n"
                   "%c = mul(%x, %b)\n"
                   "%y = tanh(%c)\n"
                   "output %y",
                   "fused{exp neg} fused{mul tanh}");
}

static void a_value_with_other_readers_is_stored(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[3, 4]\n"
                   "%w = input f32[4, 4]\n"
                   "%m = matmul(%x, %w)\n"
                   "%a = exp(%m)\n"
                   "%b = neg(%a)\n"
                   "%c = abs(%a)\n"
                   "output %m, %b, %c",
                   "fused{matmul exp neg abs} byproduct byproduct");
}

static void a_reader_moves_up_to_its_last_operand_and_a_helper_down_to_its_reader(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[40, 40]\n"
                   "%slope = cos(%x)\n"
                   "%m = matmul(%x, %x)\n"
                   "%s = softmax(%m)\n"
                   "%late = input f32[40]\n"
                   "%column = reshape(%late; 40, 1)\n"
                   "%a = mul(%m, %slope)\n"
                   "%b = lt(%a, %column)\n"
                   "%c = mul(%s, %slope)\n"
                   "output %a, %b, %c",
                   "reshape fused{matmul cos mul lt} byproduct byproduct byproduct softmax mul");
}

static void groups_stay_apart_where_a_kernel_or_a_view_lies_between(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[4, 4]\n"
                   "%a = exp(%x)\n"
                   "%s = softmax(%a)\n"
                   "%b = add(%a, %s)\n"
                   "%t = permute(%b; 1, 0)\n"
                   "%c = add(%b, %t)\n"
                   "output %c",
                   "exp softmax add permute add");
}

static status run_optimized(const graph *g, const sample *inputs, sample *outputs) {
    program *p = NULL;
    TRY(program_create(g, best_backend(), &p));
    status outcome = run_program(p, 2, inputs, outputs);
    program_destroy(p);
    return outcome;
}

static void a_chain_writes_over_an_operand_only_when_it_has_finished_with_it(void **state) {
    (void)state;
    static const char *const endings[] = {
        "%b = neg(%a)\n%c = add(%b, %a)\n%y = softmax(%b)\noutput %y, %c",
        "%t = permute(%a; 1, 0)\n%b = sub(%a, %t)\n%y = softmax(%b)\noutput %y",
        "%r = slice(%a; 0, 0, 1, 1)\n%b = sub(%a, %r)\n%y = softmax(%b)\noutput %y"};
    for (int i = 0; i < COUNT_OF(endings); i++) {
        text source = {0};
        text_append(&source, "%%x = input f32[80, 80]\n%%a = cumsum(%%x; 1)\n%s", endings[i]);
        graph *g = parse_graph(text_chars(&source));
        rng r = {2};
        sample x = sample_random(&r, RUSH_F32, SHAPE(80, 80), PLACE_DENSE, -1, 1);
        sample ours[2] = {0};
        sample kept[3] = {0};
        assert_ok(run_optimized(g, &x, ours));
        graph_output(g, g->nodes[1]); /* which nothing may then write over */
        assert_ok(run_optimized(g, &x, kept));
        for (int k = 0; k < g->output_count - 1; k++)
            assert_memory_equal(ours[k].tensor.data, kept[k].tensor.data, sizeof(float[80][80]));
        samples_free(ours, 2);
        samples_free(kept, 3);
        sample_free(&x);
        graph_destroy(g);
        text_free(&source);
    }
}

static void an_epilogue_may_store_only_masks(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[4, 4]\n"
                   "%m = matmul(%x, %x)\n"
                   "%a = lt(%m, %x)\n"
                   "%b = le(%x, %m)\n"
                   "output %a, %b",
                   "fused{matmul lt le} byproduct byproduct");
}

static void bias_activation_and_residual_join_the_matmul(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[3, 4]\n"
                   "%w = input f32[4, 4]\n"
                   "%bias = input f32[4]\n"
                   "%m = matmul(%x, %w)\n"
                   "%a = add(%m, %bias)\n"
                   "%b = gelu(%a)\n"
                   "%y = add(%x, %b)\n"
                   "output %y",
                   "fused{matmul add gelu add}");
}

static void each_of_two_anchors_keeps_its_own_epilogue(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[1, 2, 3, 3]\n"
                   "%v = input f32[4, 2, 1, 1]\n"
                   "%w = input f32[4, 2, 1, 1]\n"
                   "%scale = input f32[4, 1, 1]\n"
                   "%zero = constant f32[] 0\n"
                   "%a = conv(%x, %v; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                   "%b = mul(%a, %scale)\n"
                   "%c = conv(%x, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                   "%d = mul(%c, %scale)\n"
                   "%e = add(%b, %d)\n"
                   "%y = max(%e, %zero)\n"
                   "output %y",
                   "fused{conv mul} fused{conv mul add max}");
}

static void an_epilogue_keeps_the_anchors_shape_and_dtype(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%x = input f32[1, 4]\n"
                   "%w = input f32[4, 4]\n"
                   "%m = matmul(%x, %w)\n"
                   "%a = add(%m, %w)\n"
                   "%n = matmul(%w, %w)\n"
                   "%b = neg(%n)\n"
                   "%c = cast(%b; f64)\n"
                   "output %a, %c",
                   "matmul add fused{matmul neg cast} byproduct");
}

static void nothing_fuses_across_a_host_node(void **state) {
    (void)state;
    assert_outline(fuse,
                   "%i = input i64[4]\n"
                   "%a = div(%i, %i)\n"
                   "%h = host(; 0) : ()\n"
                   "%b = neg(%a)\n"
                   "output %b",
                   "div host neg");
}

static void a_long_chain_is_cut_to_the_targets_limits(void **state) {
    (void)state;
    const target *limits = &best_backend()->target;
    enum { LENGTH = 200 };
    for (int fresh_operands = 0; fresh_operands < 2; fresh_operands++) {
        graph *g = graph_create(NULL);
        type t = {RUSH_F32, SHAPE(4, 4)};
        value x = graph_input(g, t, NULL);
        value y = graph_emit(g, &(operation){OP_MATMUL, 2, 0, (value[]){x, x}, NULL, {0}, {0}});
        for (int i = 0; i < LENGTH; i++) {
            value other = fresh_operands ? graph_input(g, t, NULL) : x;
            y = graph_emit(g, &(operation){OP_ADD, 2, 0, (value[]){y, other}, NULL, {0}, {0}});
        }
        graph_output(g, y);
        assert_ok(rewrite(&g, limits, fuse));
        assert_in_range(g->node_count - g->input_count, 2, LENGTH / 10);
        for (int id = 0; id < g->node_count; id++) {
            const graph *region = g->nodes[id]->is.regions[0];
            assert_true(g->nodes[id]->is.operand_count <= limits->fused_operands_max);
            assert_true(!region ||
                        region->node_count - region->input_count <= limits->fused_nodes_max);
        }
        graph_destroy(g);
    }
}

static void a_reshape_does_not_keep_a_residual_from_its_matmul(void **state) {
    (void)state;
    assert_steps("symbol b hint 2\n"
                 "symbol n hint 3\n"
                 "%x = input f32[b, n, 4]\n"
                 "%w = input f32[4, 4]\n"
                 "%bias = input f32[4]\n"
                 "%rows = reshape(%x; b * n, 4)\n"
                 "%m = matmul(%rows, %w)\n"
                 "%r = reshape(%m; b, n, 4)\n"
                 "%a = add(%r, %bias)\n"
                 "%y = add(%x, %a)\n"
                 "output %y",
                 "matmul+add+add [6, 4] x [4, 4]");
}

static void a_reshape_stays_if_an_operand_cannot_be_reshaped_back(void **state) {
    (void)state;
    assert_outline(sink_views,
                   "%x = input f32[6, 4]\n"
                   "%positions = input f32[3, 4]\n"
                   "%m = exp(%x)\n"
                   "%r = reshape(%m; 2, 3, 4)\n"
                   "%y = add(%r, %positions)\n"
                   "output %y",
                   "exp reshape add");
}

static void a_signal_keeps_its_activation(void **state) {
    (void)state;
    assert_steps("%x = input f32[1, 2, 1, 9]\n"
                 "%w = input f32[3, 2, 1, 1]\n"
                 "%bias = input f32[3, 1]\n"
                 "%c = conv(%x, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                 "%r = reshape(%c; 1, 3, 9)\n"
                 "%a = add(%r, %bias)\n"
                 "%g = gelu(%a)\n"
                 "%y = permute(%g; 0, 2, 1)\n"
                 "output %y",
                 "conv+add+gelu [1, 2, 1, 9] x [3, 2, 1, 1]");
}

static void images_stay_channels_last(void **state) {
    (void)state;
    assert_outline(choose_layouts,
                   "%x = input f32[2, 2, 4, 4]\n"
                   "%w = input f32[3, 2, 1, 1]\n"
                   "%bias = input f32[3, 1, 1]\n"
                   "%c = conv(%x, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                   "%a = add(%bias, %c)\n"
                   "%s = slice(%a; 1, 0, 2, 1)\n"
                   "%j = concat(%s, %c; 1)\n"
                   "%p = max_pool(%j; 2, 2, 2, 2, 2, 2, 0, 0, 1, 1)\n"
                   "%y = neg(%p)\n"
                   "output %y",
                   "conv<0231> add<0231> slice concat<0231> max_pool<0231> neg");
}

static void permutes_around_a_channels_last_block_are_free(void **state) {
    (void)state;
    assert_steps("%x = input f32[1, 2, 3, 3]\n"
                 "%k = input f32[4, 2, 1, 1]\n"
                 "%w = input f32[4, 4]\n"
                 "%v = input f32[4]\n"
                 "%scale = input f32[4, 1, 1]\n"
                 "%c = conv(%x, %k; 1, 1, 1, 1, 1, 0, 0, 0, 0)\n"
                 "%p = permute(%c; 0, 2, 3, 1)\n"
                 "%n = layer_norm(%p, %v, %v; 0.001)\n"
                 "%m = matmul(%n, %w)\n"
                 "%q = permute(%m; 0, 3, 1, 2)\n"
                 "%s = mul(%scale, %q)\n"
                 "%a = add(%s, %c)\n"
                 "%y = sum(%a; 2, 3)\n"
                 "output %y",
                 "conv [1, 2, 3, 3] x [4, 2, 1, 1]; layer_norm [1, 3, 3, 4]; "
                 "matmul+mul+add [1, 3, 3, 4] x [4, 4]; sum [1, 4, 3, 3]");
}

static void attention_writes_its_heads_where_the_next_layer_wants_them(void **state) {
    (void)state;
    assert_steps("%q = input f32[2, 3, 5, 4]\n"
                 "%a = attention(%q, %q, %q; 1, 0.5)\n"
                 "%p = permute(%a; 0, 2, 1, 3)\n"
                 "%y = reshape(%p; 2, 5, 12)\n"
                 "output %y",
                 "attention [2, 3, 5, 4] x [2, 3, 5, 4]");
}

static void axes_merged_only_to_be_permuted_cost_no_copy(void **state) {
    (void)state;
    assert_steps("symbol b hint 2\n"
                 "%packed = input f32[5, b, 24]\n"
                 "%part = slice(%packed; 2, 0, 12, 1)\n"
                 "%merged = reshape(%part; 5, 3 * b, 4)\n"
                 "%p = permute(%merged; 1, 0, 2)\n"
                 "%heads = reshape(%p; b, 3, 5, 4)\n"
                 "%y = exp(%heads)\n"
                 "output %y",
                 "exp [2, 3, 5, 4]");
}

static void an_elementwise_result_is_laid_out_for_the_view_that_follows(void **state) {
    (void)state;
    assert_steps("%x = input f32[2, 3, 4]\n"
                 "%e = exp(%x)\n"
                 "%p = permute(%e; 2, 0, 1)\n"
                 "%y = reshape(%p; 24)\n"
                 "output %y",
                 "exp [2, 3, 4]");
}

static void outputs_that_are_not_fresh_results_are_copied(void **state) {
    (void)state;
    assert_steps("%x = input f32[2, 3]\n"
                 "%c = constant f32[1] 7\n"
                 "%e = exp(%x)\n"
                 "%part = slice(%e; 0, 0, 1, 1)\n"
                 "%flat = reshape(%e; 6)\n"
                 "output %x, %c, %e, %part, %flat",
                 "exp [2, 3]; copy [2, 3]; copy [1]; copy [1, 3]; copy [6]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chain_of_mixed_dtypes_is_one_kernel),
        cmocka_unit_test(what_is_broadcast_is_computed_once),
        cmocka_unit_test(a_value_with_other_readers_is_stored),
        cmocka_unit_test(a_reader_moves_up_to_its_last_operand_and_a_helper_down_to_its_reader),
        cmocka_unit_test(groups_stay_apart_where_a_kernel_or_a_view_lies_between),
        cmocka_unit_test(an_epilogue_may_store_only_masks),
        cmocka_unit_test(a_chain_writes_over_an_operand_only_when_it_has_finished_with_it),
        cmocka_unit_test(bias_activation_and_residual_join_the_matmul),
        cmocka_unit_test(each_of_two_anchors_keeps_its_own_epilogue),
        cmocka_unit_test(an_epilogue_keeps_the_anchors_shape_and_dtype),
        cmocka_unit_test(nothing_fuses_across_a_host_node),
        cmocka_unit_test(a_long_chain_is_cut_to_the_targets_limits),
        cmocka_unit_test(a_reshape_does_not_keep_a_residual_from_its_matmul),
        cmocka_unit_test(a_reshape_stays_if_an_operand_cannot_be_reshaped_back),
        cmocka_unit_test(a_signal_keeps_its_activation),
        cmocka_unit_test(images_stay_channels_last),
        cmocka_unit_test(permutes_around_a_channels_last_block_are_free),
        cmocka_unit_test(attention_writes_its_heads_where_the_next_layer_wants_them),
        cmocka_unit_test(axes_merged_only_to_be_permuted_cost_no_copy),
        cmocka_unit_test(an_elementwise_result_is_laid_out_for_the_view_that_follows),
        cmocka_unit_test(outputs_that_are_not_fresh_results_are_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
