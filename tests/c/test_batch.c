/* The batching pass as a whole: its boundary, its checks and its failures. */
#include "batch_oracle.h"

#include "outline.h"
#include "passes/grad/emit.h"
#include "passes/grad/grad.h"

#include <math.h>
#include <string.h>

#define F32(...) VECTOR(RUSH_F32, __VA_ARGS__)
#define I64(...) VECTOR(RUSH_I64, __VA_ARGS__)
#define DOUBLES(...) ((const double[]){__VA_ARGS__})
#define VECTOR(t, ...) \
    sample_from(t, SHAPE(sizeof(DOUBLES(__VA_ARGS__)) / sizeof(double)), DOUBLES(__VA_ARGS__))

static batch_result batch_text(const char *source) {
    graph *g = parse_graph(source);
    batch_result made = batch_by_names(g);
    graph_destroy(g);
    return made;
}

/* Frees the inputs. */
static status run_batched(const graph *g, sample *inputs, sample *outputs) {
    status code = run_graph(best_backend(), 2, g, inputs, outputs);
    samples_free(inputs, g->input_count);
    return code;
}

static void expect_refusal(const graph *g, sample *inputs, status code, const char *words) {
    sample outputs[4];
    assert_fails(run_batched(g, inputs, outputs), code, words);
}

static void inputs_and_outputs_are_packed_in_their_places(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n\nsymbol m\n"
                                   "%image = input f32[3, n, m]\n%w = input f32[5]\n"
                                   "%x = input i32[2, n]\n%label = input i64[]\n"
                                   "output %w, %image, %x\n");
    static const char *const inputs[] = {"image f32[rows, 3]",
                                         "image.offsets.1 i64[examples + 1]",
                                         "image.offsets.2 i64[examples + 1]",
                                         "w f32[5]",
                                         "x i32[rows_4, 2]",
                                         "x.offsets i64[examples + 1]",
                                         "label i64[examples]"};
    const graph *g = made.graph;
    assert_int_equal(g->input_count, COUNT_OF(inputs));
    for (int i = 0; i < g->input_count; i++) {
        text described = {0};
        text_append(&described, "%s ", g->inputs[i]->name);
        type_describe(g->sizes, g->inputs[i]->type, &described);
        assert_string_equal(text_chars(&described), inputs[i]);
        text_free(&described);
    }
    assert_int_equal(g->output_count, 6);
    assert_memory_equal(made.ragged, ((uint32_t[]){0, 6, 2}), 3 * sizeof(uint32_t));
    graph_destroy(made.graph);
}

static void wrong_descriptions_of_inputs_are_refused(void **state) {
    (void)state;
    graph *g = parse_graph("symbol n\n%x = input f32[n*n, 2]\noutput %x\n");
    batch_result made;
    assert_fails(graph_batch(g, &(batch_input){false, 0}, &made), RUSH_INVALID, "no input is");
    assert_fails(graph_batch(g, &(batch_input){false, 1}, &made), RUSH_INVALID, "is shared");
    assert_fails(graph_batch(g, &(batch_input){true, 4}, &made), RUSH_INVALID, "its rank of 2");
    assert_fails(graph_batch(g, &(batch_input){true, 1}, &made), RUSH_INVALID, "linear in");
    graph_destroy(g);
}

static void wrong_offsets_fail_before_any_is_followed(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n\n%x = input f32[n]\n%y = slice(%x; 0, n - 1, n, -1)\n"
                                   "%z = cumsum(%y; 0)\noutput %z\n");
    static const double wrong[][3] = {{1, 2, 3},  {0, 1, 2}, {0, 1, 4},      {0, 4, 3},
                                      {0, -1, 3}, {1, 2, 4}, {0, 0x1p62, 3}, {0, -0x1p63, 3}};
    for (int i = 0; i < COUNT_OF(wrong); i++)
        expect_refusal(made.graph,
                       (sample[]){F32(1, 2, 3), sample_from(RUSH_I64, SHAPE(3), wrong[i])},
                       RUSH_GUARD_FAILED, "the offsets of input 'x' start at 0");
    expect_refusal(made.graph,
                   (sample[]){F32(1, 2, 3), sample_zeros(RUSH_I64, SHAPE(0), PLACE_DENSE)},
                   RUSH_GUARD_FAILED, "x.offsets");
    graph_destroy(made.graph);

    /* As integers, these sizes multiply to 0. */
    made = batch_text("symbol n\nsymbol m\n%x = input f32[n, m]\noutput %x\n");
    sample none = sample_zeros(RUSH_F32, SHAPE(0), PLACE_DENSE);
    expect_refusal(made.graph, (sample[]){none, I64(0, 0x1p32), I64(0, 0x1p32)}, RUSH_GUARD_FAILED,
                   "account for all its rows");
    graph_destroy(made.graph);
}

static void every_example_is_held_to_what_was_required(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n min 1 max 3\nrequire n != 2 at \"f (model.py:3)\"\n"
                                   "%x = input f32[n]\n%y = input bool[n]\nguard(%y; 7)\n"
                                   "output %x\n");
    static const struct {
        double first[3], second[3];
        const char *words;
    } cases[] = {{{0, 1, 4}, {0, 3, 4}, "axis 0 of input 'y' has the size n in every example"},
                 {{0, 0, 4}, {0, 0, 4}, "n >= 1 in every example"},
                 {{0, 2, 4}, {0, 2, 4}, "n != 2 in every example, in f (model.py:3)"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        sample inputs[] = {F32(1, 2, 3, 4), sample_from(RUSH_I64, SHAPE(3), cases[i].first),
                           VECTOR(RUSH_BOOL, 1, 1, 1, 1),
                           sample_from(RUSH_I64, SHAPE(3), cases[i].second)};
        expect_refusal(made.graph, inputs, RUSH_GUARD_FAILED, cases[i].words);
    }
    sample inputs[] = {F32(1, 2, 3, 4), I64(0, 4), VECTOR(RUSH_BOOL, 1, 1, 1, 1), I64(0, 4)};
    expect_refusal(made.graph, inputs, RUSH_GUARD_FAILED, "n <= 3 in every example");

    const batch_check *last = &made.checks[made.check_count - 1];
    assert_int_equal(made.checks[0].id, 8);
    assert_int_equal(made.checks[0].kind, BATCH_CHECK_OFFSETS);
    assert_int_equal(last->kind, BATCH_CHECK_CONDITION);
    assert_string_equal(last->origin, "f (model.py:3)");
    graph_destroy(made.graph);
}

/* With an example, k < n <= 3 keeps the slice inside its table. */
static void a_batch_of_none_still_keeps_shared_sizes_in_bounds(void **state) {
    (void)state;
    batch_result made = batch_text("symbol k\nsymbol n max 3\nrequire n == k + 1\n"
                                   "%x = input f32[n]\n%w = input f32[k]\n%t = constant f32[2] 1\n"
                                   "%s = slice(%t; 0, 0, k, 1)\n%y = sum(%s; 0)\noutput %y\n");
    sample inputs[] = {sample_zeros(RUSH_F32, SHAPE(0), PLACE_DENSE), I64(0), F32(1, 2, 3, 4)};
    expect_refusal(made.graph, inputs, RUSH_GUARD_FAILED, "k");
    graph_destroy(made.graph);
}

static void an_index_past_its_example_names_that_size(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n\n%x = input f32[n]\n%i = input i64[]\n"
                                   "%y = take(%x, %i; 0) at \"f (model.py:3)\"\noutput %y\n");
    expect_refusal(made.graph, (sample[]){F32(1, 2, 3, 4, 5), I64(0, 2, 5), I64(2, 0)},
                   RUSH_INDEX_ERROR, "index 2 is out of range for size 2");
    expect_refusal(made.graph, (sample[]){F32(1, 2, 3, 4, 5), I64(0, 2, 5), I64(0, -1)},
                   RUSH_INDEX_ERROR, "f (model.py:3)");
    graph_destroy(made.graph);
}

static void a_nan_stays_in_its_example(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n\n%x = input f32[n]\n%s = cumsum(%x; 0)\n"
                                   "%t = amax(%s; 0)\n%u = mul(%t, %x)\n%y = sum(%u; 0)\n"
                                   "output %y\n");
    graph *g = made.graph;
    value seed = emit_full(g, g->outputs[0]->type, 1);
    value gradient = NULL;
    assert_ok(graph_gradients(g, g->outputs, &seed, 1, g->inputs, 1, &gradient));
    graph_output(g, gradient);
    sample outputs[2];
    assert_ok(run_batched(g, (sample[]){F32(3, NAN, 1, 2), I64(0, 1, 2, 2, 4)}, outputs));
    assert_close(&outputs[0], DOUBLES(9, NAN, 0, 9), 0, 0, "values");
    assert_close(&outputs[1], DOUBLES(6, NAN, 6, 6), 0, 0, "gradients");
    samples_free(outputs, 2);
    graph_destroy(g);
}

static void examples_draw_different_numbers(void **state) {
    (void)state;
    batch_result made = batch_text("symbol n\n%x = input f32[n]\n%seed = input i64[]\n"
                                   "%w_seed = input i64[]\n%a = uniform(%w_seed; 0, f32, 2)\n"
                                   "%b = normal(%seed; 1, f64, 2, n)\noutput %a, %b\n");
    sample inputs[] = {F32(1, 2, 3), I64(0, 1, 3), I64(5, 5),
                       sample_from(RUSH_I64, SCALAR, DOUBLES(5))};
    sample outputs[3];
    assert_ok(run_batched(made.graph, inputs, outputs));
    for (int i = 0; i < 2; i++) {
        assert_int_equal(sample_count(&outputs[i]), 4 + 2 * i);
        for (int64_t k = 1; k < sample_count(&outputs[i]); k++)
            for (int64_t earlier = 0; earlier < k; earlier++)
                assert_true(sample_get(&outputs[i], k) != sample_get(&outputs[i], earlier));
    }
    samples_free(outputs, 3);
    graph_destroy(made.graph);
}

static void dead_nodes_bind_nothing(void **state) {
    (void)state;
    batch_report report = check_batched_text("symbol n\n%x = input f32[n]\n"
                                             "%unused = expand(%x; n, n)\noutput %x\n");
    assert_int_equal(report.binds, 0);
}

/* The kernels that compute floats, leaving out those that only fetch rows. No cut may come
 * after the first. */
static void list_kernels(const graph *g, text *out) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        op_family family = op_table[n->is.op].family;
        assert_false(op_has(n->is.op, OP_SPLITS) && out->length > 0);
        if (n->type.dtype != RUSH_F32 || family == FAMILY_LEAF || family == FAMILY_VIEW ||
            n->is.op == OP_TAKE)
            continue;
        text_append(out, "%s ",
                    op_table[n->is.op == OP_SEGMENT_ATTENTION ? OP_ATTENTION : n->is.op].name);
        if (n->is.op == OP_FUSED) {
            list_kernels(n->is.regions[0], out);
            text_append(out, "; ");
        }
    }
}

static void a_transformer_works_in_one_segment_with_the_same_fusions(void **state) {
    (void)state;
    graph *g = parse_graph("symbol n min 1 max 16 hint 5\n"
                           "%ids = input i64[n]\n"
                           "%w_words = input f32[6, 8]\n"
                           "%w_places = input f32[16, 8]\n"
                           "%w = input f32[8, 8]\n"
                           "%w_bias = input f32[8]\n"
                           "%one = reshape(%ids; 1, n)\n"
                           "%wrapped = wrap_index(%one; 6)\n"
                           "%words = take(%w_words, %wrapped; 0)\n"
                           "%places = slice(%w_places; 0, 0, n, 1)\n"
                           "%sum = add(%words, %places)\n"
                           "%x = layer_norm(%sum, %w_bias, %w_bias; 0.001)\n"
                           "%product = matmul(%x, %w)\n"
                           "%q = add(%product, %w_bias)\n"
                           "%split = reshape(%q; 1, n, 2, 4)\n"
                           "%heads = permute(%split; 0, 2, 1, 3)\n"
                           "%mixed = attention(%heads, %heads, %heads; 0, 0.5)\n"
                           "%back = permute(%mixed; 0, 2, 1, 3)\n"
                           "%joined = reshape(%back; 1, n, 8)\n"
                           "%out = matmul(%joined, %w)\n"
                           "%biased = add(%out, %w_bias)\n"
                           "%active = gelu(%biased)\n"
                           "%residual = add(%active, %x)\n"
                           "%y = layer_norm(%residual, %w_bias, %w_bias; 0.001)\n"
                           "output %y\n");
    graph *both[] = {g, batch_by_names(g).graph};
    text kernels[2] = {{0}};
    for (int i = 0; i < 2; i++) {
        program *p = NULL;
        assert_ok(program_create(both[i], best_backend(), &p));
        list_kernels(program_graph(p), &kernels[i]);
        program_destroy(p);
    }
    assert_string_equal(text_chars(&kernels[1]), text_chars(&kernels[0]));
    assert_non_null(strstr(text_chars(&kernels[1]), "fused matmul add gelu add ;"));
    assert_int_equal(check_batched(g, 1, false, "transformer").notes, 0);
    for (int i = 0; i < 2; i++) {
        text_free(&kernels[i]);
        graph_destroy(both[i]);
    }
}

static void a_batched_graph_can_be_batched_again(void **state) {
    (void)state;
    batch_report report =
        check_batched_text("symbol n\n%q = input f32[n, 2, 3]\n%o = iota(2, 0, n)\n"
                           "%y = segment_attention(%q, %q, %q, %o, %o; 0, n*n, 0.5)\noutput %y\n");
    assert_int_equal(report.notes, 1);
}

static status batch_and_destroy(void *g) {
    const batch_input inputs[] = {{true, 5}, {true, 1}, {false, 0}};
    batch_result made;
    TRY(graph_batch(g, inputs, &made));
    graph_destroy(made.graph);
    return RUSH_OK;
}

static void running_out_of_memory_is_an_error(void **state) {
    (void)state;
    graph *g = parse_graph(
        "symbol n min 1\nsymbol m\nsymbol u runtime\nrequire n < 9 at \"f\"\n"
        "%x = input f32[n, 2, m]\n%i = input i64[m + 1]\n%w = input f32[]\n"
        "%a = take(%x, %i; 0)\n%b = concat(%a, %x; 0)\n%c = pad(%b, %w; 1, 0, 1, 0, 0, n)\n"
        "%d = permute(%c; 2, 1, 0)\n%e = argsort(%d; 1, 0)\n%f = gather(%d, %e; 2)\n"
        "%g = scatter(%d, %e, %f; 2, add)\n%h = argmax(%g; 0)\n%j = sum(%h; 1, 2)\n"
        "%k = reshape(%j)\nbind(%k; u)\n%l = lt(%x, %w)\n%p = nonzero(%l; u)\n"
        "%q = reshape(%x; 2, m*n)\n%r = slice(%q; 1, 0, m, 1)\n%s = update(%q, %r; 1, 0, 1)\n"
        "output %p, %s\n");
    fail_each_allocation(batch_and_destroy, g);
    graph_destroy(g);
}

static void the_public_function_batches_a_graph(void **state) {
    (void)state;
    rush_graph *one = (rush_graph *)parse_graph("symbol n\n%x = input f32[n]\n%w = input f32[]\n"
                                                "%y = mul(%x, %w)\n%z = sum(%y; 0)\n"
                                                "output %z, %y\n");
    rush_graph *all = NULL;
    int32_t ragged[2] = {-1, -1};
    assert_fails(rush_graph_batch(one, (int32_t[]){1}, 1, NULL, &all), RUSH_INVALID, "2 inputs");
    assert_fails(rush_graph_batch(one, (int32_t[]){1, -2}, 2, NULL, &all), RUSH_INVALID, "input 1");
    assert_fails(rush_graph_batch(one, NULL, 2, NULL, &all), RUSH_INVALID, "inputs");
    assert_ok(rush_graph_batch(one, (int32_t[]){1, RUSH_SHARED}, 2, ragged, &all));
    rush_graph_destroy(one);
    assert_memory_equal(ragged, ((int32_t[]){0, 1}), sizeof ragged);
    sample inputs[] = {F32(1, 2, 3), I64(0, 2, 2, 3), sample_from(RUSH_F32, SCALAR, DOUBLES(10))};
    sample outputs[3];
    assert_ok(run_batched((graph *)all, inputs, outputs));
    assert_close(&outputs[0], DOUBLES(30, 0, 30), 0, 0, "sums");
    assert_close(&outputs[1], DOUBLES(10, 20, 30), 0, 0, "values");
    assert_close(&outputs[2], DOUBLES(0, 2, 2, 3), 0, 0, "offsets");
    samples_free(outputs, 3);
    rush_graph_destroy(all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inputs_and_outputs_are_packed_in_their_places),
        cmocka_unit_test(wrong_descriptions_of_inputs_are_refused),
        cmocka_unit_test(wrong_offsets_fail_before_any_is_followed),
        cmocka_unit_test(every_example_is_held_to_what_was_required),
        cmocka_unit_test(a_batch_of_none_still_keeps_shared_sizes_in_bounds),
        cmocka_unit_test(an_index_past_its_example_names_that_size),
        cmocka_unit_test(a_nan_stays_in_its_example),
        cmocka_unit_test(examples_draw_different_numbers),
        cmocka_unit_test(dead_nodes_bind_nothing),
        cmocka_unit_test(a_transformer_works_in_one_segment_with_the_same_fusions),
        cmocka_unit_test(a_batched_graph_can_be_batched_again),
        cmocka_unit_test(running_out_of_memory_is_an_error),
        cmocka_unit_test(the_public_function_batches_a_graph),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
