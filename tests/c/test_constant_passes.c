/* Dead code, common subexpressions, folding, constants in regions, and the pipeline's log. */
#include "outline.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void dead_code_goes_and_effects_stay(void **state) {
    (void)state;
    assert_outline(drop_dead_code,
                   "%x = input f32[4]\n"
                   "%c = input bool[]\n"
                   "%dead = exp(%x)\n"
                   "%seen = neg(%x)\n"
                   "%h = host(%seen; 0) : ()\n"
                   "%idle = if(%c, %x) {\n"
                   "    %a = input f32[4]\n"
                   "    output %a\n"
                   "} else {\n"
                   "    %a = input f32[4]\n"
                   "    output %a\n"
                   "}\n"
                   "%checks = if(%c, %c) {\n"
                   "    %a = input bool[]\n"
                   "    %unused = not(%a)\n"
                   "    guard(%a; 1)\n"
                   "} else {\n"
                   "    %a = input bool[]\n"
                   "}",
                   "neg host if{guard}{}");
}

static void equal_nodes_merge(void **state) {
    (void)state;
    assert_outline(merge_common,
                   "%x = input f32[2]\n"
                   "%p = constant f32[2] [1, 2]\n"
                   "%q = constant f32[2] [1, 2]\n"
                   "%a = add(%x, %p)\n"
                   "%b = add(%q, %x)\n"
                   "%c = exp(%a)\n"
                   "%d = exp(%b)\n"
                   "output %c, %d",
                   "add exp");
}

static void nodes_that_only_look_alike_stay(void **state) {
    (void)state;
    assert_outline(merge_common,
                   "%x = input f32[2, 2]\n"
                   "%zero = constant f32[] 0\n"
                   "%minus = constant f32[] -0.0\n"
                   "%a = div(%x, %zero)\n"
                   "%b = div(%x, %minus)\n"
                   "%c = div(%zero, %x)\n"
                   "%d = sum(%x; 0)\n"
                   "%e = sum(%x; 1)\n"
                   "%f = host(%x; 0) : ()\n"
                   "%g = host(%x; 0) : ()\n"
                   "output %a, %b, %c, %d, %e",
                   "div div div sum sum host host");
}

static void what_needs_no_input_is_folded(void **state) {
    (void)state;
    assert_outline(fold_constants,
                   "%x = input f32[3]\n"
                   "%i = iota(3, 1, 2)\n"
                   "%f = cast(%i; f32)\n"
                   "%r = sqrt(%f)\n"
                   "%y = mul(%x, %r)\n"
                   "output %y, %f",
                   "mul");
}

static void symbolic_sizes_are_not_folded(void **state) {
    (void)state;
    assert_outline(fold_constants,
                   "symbol n hint 3\n"
                   "%i = iota(1, n, 1)\n"
                   "%j = neg(%i)\n"
                   "output %j",
                   "iota neg");
}

static void small_constants_do_not_become_huge(void **state) {
    (void)state;
    assert_outline(fold_constants,
                   "%c = constant f32[] 2\n"
                   "%d = neg(%c)\n"
                   "%wide = expand(%d; 600, 600)\n"
                   "%i = iota(600, 0, 1)\n"
                   "%column = reshape(%i; 600, 1)\n"
                   "%outer = lt(%i, %column)\n"
                   "output %wide, %outer",
                   "expand lt");
}

static void a_failure_in_constants_waits_for_the_run(void **state) {
    (void)state;
    graph *g = parse_graph("%c = input bool[]\n"
                           "%one = constant i64[] 1\n"
                           "%zero = sub(%one, %one)\n"
                           "guard(%c; 7)\n"
                           "%bad = div(%one, %zero)\n"
                           "output %bad");
    program *p = NULL;
    assert_ok(program_create(g, best_backend(), &p));
    sample flag = sample_from(RUSH_BOOL, SCALAR, (double[]){0});
    sample output;
    assert_int_equal(run_program(p, 1, &flag, &output), RUSH_GUARD_FAILED);
    sample_set(&flag, 0, 1);
    assert_int_equal(run_program(p, 1, &flag, &output), RUSH_ARITHMETIC_ERROR);
    sample_free(&flag);
    program_destroy(p);
    graph_destroy(g);
}

static void a_bad_index_in_a_branch_not_taken_does_no_harm(void **state) {
    (void)state;
    assert_outline(NULL,
                   "%c = input bool[]\n"
                   "%table = constant f32[2] [1, 2]\n"
                   "%t = if(%c, %table) {\n"
                   "    %a = input f32[2]\n"
                   "    %b = neg(%a)\n"
                   "    output %b\n"
                   "} else {\n"
                   "    %a = input f32[2]\n"
                   "    %i = constant i64[2] [0, 5]\n"
                   "    %b = take(%a, %i; 0)\n"
                   "    output %b\n"
                   "}\n"
                   "%y = result(%t; 0)\n"
                   "output %y",
                   "if{}{take} result");
}

static void fixed_constants_enter_a_loop_and_carried_ones_do_not(void **state) {
    (void)state;
    assert_outline(NULL,
                   "%x = input f32[2]\n"
                   "%go = constant bool[] true\n"
                   "%w = constant f32[2, 2] [1, 0, 0.5, -1]\n"
                   "%h = constant f32[1, 2] [1, 2]\n"
                   "%t = while(%go, %h, %w, %x; 1, 3, 3) {\n"
                   "    %i = input i64[]\n"
                   "    %h = input f32[1, 2]\n"
                   "    %w = input f32[2, 2]\n"
                   "    %x = input f32[2]\n"
                   "    %go = constant bool[] true\n"
                   "    %flipped = permute(%w; 1, 0)\n"
                   "    %a = matmul(%h, %flipped)\n"
                   "    %b = add(%a, %x)\n"
                   "    output %go, %b\n"
                   "}\n"
                   "%y = result(%t; 0)\n"
                   "output %y",
                   "while{fused{matmul add}} result");
}

enum { SIDE = 256, WEIGHT_BYTES = SIDE * SIDE * sizeof(float) };

/* The bytes that stay in use for y = x @ w once it is compiled over a borrowed weight. */
static size_t bytes_held_for_weight(bool also_an_output, bool also_folded) {
    rng r = {3};
    sample weight = sample_random(&r, RUSH_F32, SHAPE(SIDE, SIDE), PLACE_DENSE, -1, 1);
    constant c = {.layout = weight.tensor.layout};
    assert_ok(blob_borrow(weight.tensor.data, WEIGHT_BYTES, &c.blob));
    graph *g = graph_create(NULL);
    value x = graph_input(g, (type){RUSH_F32, SHAPE(1, SIDE)}, NULL);
    value w = graph_constant(g, &c);
    graph_output(g, graph_emit(g, &(operation){OP_MATMUL, 2, 0, (value[]){x, w}, NULL, {0}, {0}}));
    if (also_an_output)
        graph_output(g, w);
    if (also_folded)
        graph_output(g, graph_emit(g, &(operation){OP_SUM, 1, 2, &w, (dim[]){0, 1}, {0}, {0}}));
    program *p = NULL;
    assert_ok(program_create(g, best_backend(), &p));
    size_t held = data_bytes_in_use();

    double *original = sample_doubles(&weight);
    sample_free(&weight);
    sample first_row = sample_zeros(RUSH_F32, SHAPE(1, SIDE), PLACE_DENSE);
    sample_set(&first_row, 0, 1);
    sample outputs[2];
    assert_ok(run_program(p, 1, &first_row, outputs));
    assert_close(&outputs[0], original, 0, 0, "the product");
    if (also_an_output)
        assert_close(&outputs[1], original, 0, 0, "the weight");
    free(original);
    samples_free(outputs, g->output_count);
    sample_free(&first_row);
    program_destroy(p);
    graph_destroy(g);
    blob_release(c.blob);
    return held;
}

static void a_packed_weight_is_held_once_unless_its_plain_bytes_are_read(void **state) {
    (void)state;
    assert_int_equal(bytes_held_for_weight(false, false) / WEIGHT_BYTES, 1);
    assert_int_equal(bytes_held_for_weight(false, true) / WEIGHT_BYTES, 1);
    assert_int_equal(bytes_held_for_weight(true, false) / WEIGHT_BYTES, 2);
}

static void a_folded_weight_is_held_once(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[1, 256]\n"
                           "%count = iota(65536, 0, 1)\n"
                           "%flat = cast(%count; f32)\n"
                           "%w = reshape(%flat; 256, 256)\n"
                           "%y = matmul(%x, %w)\n"
                           "output %y");
    program *p = NULL;
    assert_ok(program_create(g, best_backend(), &p));
    blob *folded = program_graph(p)->outputs[0]->is.operands[1]->constant->blob;
    size_t packed_only = data_bytes_in_use();
    assert_ok(blob_pin(folded));
    assert_int_equal(data_bytes_in_use() - packed_only, WEIGHT_BYTES);
    blob_unpin(folded);
    program_destroy(p);
    graph_destroy(g);
}

static void the_log_shows_the_graph_after_each_pass(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[4]\n"
                           "%a = exp(%x)\n"
                           "%b = neg(%a)\n"
                           "output %b");
    FILE *log = tmpfile();
    assert_non_null(log);
    int console = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    setenv("RUSHLIGHT_LOG", "passes", 1);
    program_target t = program_target_for(best_backend());
    status outcome = optimize(&g, &t.target);
    unsetenv("RUSHLIGHT_LOG");
    dup2(console, STDERR_FILENO);
    close(console);
    assert_ok(outcome);

    char printed[4096] = "";
    rewind(log);
    assert_true(fread(printed, 1, sizeof printed - 1, log) > 0);
    const char *fusion = strstr(printed, "# after fuse");
    assert_non_null(fusion);
    assert_true(strstr(printed, "= exp(") < fusion);
    assert_true(strstr(printed, "= fused(") > fusion);
    assert_int_equal(fclose(log), 0);
    graph_destroy(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dead_code_goes_and_effects_stay),
        cmocka_unit_test(equal_nodes_merge),
        cmocka_unit_test(nodes_that_only_look_alike_stay),
        cmocka_unit_test(what_needs_no_input_is_folded),
        cmocka_unit_test(symbolic_sizes_are_not_folded),
        cmocka_unit_test(small_constants_do_not_become_huge),
        cmocka_unit_test(a_failure_in_constants_waits_for_the_run),
        cmocka_unit_test(a_bad_index_in_a_branch_not_taken_does_no_harm),
        cmocka_unit_test(fixed_constants_enter_a_loop_and_carried_ones_do_not),
        cmocka_unit_test(a_packed_weight_is_held_once_unless_its_plain_bytes_are_read),
        cmocka_unit_test(a_folded_weight_is_held_once),
        cmocka_unit_test(the_log_shows_the_graph_after_each_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
