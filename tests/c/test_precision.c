/* Precisions, through the options that compile, save and load; and the 16-bit products. */
#include "engine_support.h"

#include "passes/passes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 16, ROWS = 3, TRIPS = 2 };

static const char *const narrow_names[] = {"bf16", "fp16", "int8"};
static const dtype narrow_dtypes[] = {RUSH_BF16, RUSH_F16, RUSH_I8};
static const double tolerances[] = {2e-2, 2e-3, 4e-2};

/* Rows of a table go through a layer in a branch in a loop, and then through the table itself. */
static const char model_text[] = "%tokens = input i64[3]\n"
                                 "%table = constant f32[16, 16] \"table.weight\"\n"
                                 "%layer = constant f32[16, 16] \"block.0.weight\"\n"
                                 "%rows = take(%table, %tokens; 0)\n"
                                 "%go = constant bool[] true\n"
                                 "%columns = permute(%layer; 1, 0)\n"
                                 "%loop = while(%go, %rows, %columns; 1, 2, 2) {\n"
                                 "    %iteration = input i64[]\n"
                                 "    %x = input f32[3, 16]\n"
                                 "    %w = input f32[16, 16]\n"
                                 "    %yes = constant bool[] true\n"
                                 "    %choice = if(%yes, %x, %w) {\n"
                                 "        %a = input f32[3, 16]\n"
                                 "        %b = input f32[16, 16]\n"
                                 "        %c = matmul(%a, %b)\n"
                                 "        output %c\n"
                                 "    } else {\n"
                                 "        %a = input f32[3, 16]\n"
                                 "        %b = input f32[16, 16]\n"
                                 "        output %a\n"
                                 "    }\n"
                                 "    %next = result(%choice; 0)\n"
                                 "    output %yes, %next\n"
                                 "}\n"
                                 "%last = result(%loop; 0)\n"
                                 "%head = permute(%table; 1, 0)\n"
                                 "%y = matmul(%last, %head)\n"
                                 "output %y\n";

static int64_t tokens[ROWS] = {5, 0, 15};
static const rush_tensor input = {tokens, RUSH_I64, SHAPE(ROWS), NULL};

static float weight_at(bool is_table, int row, int column) {
    return sinf((float)(1 + is_table + 7 * row * row + 3 * column * (row + 1))) / 3;
}

static status find_weight(void *context, const char *name, constant *result) {
    const bool is_table = name[0] == 't';
    blob **made = (blob **)context + is_table;
    void *data = NULL;
    TRY(blob_new(sizeof(float[WIDTH][WIDTH]), made, &data));
    for (int i = 0; i < WIDTH * WIDTH; i++)
        ((float *)data)[i] = weight_at(is_table, i / WIDTH, i % WIDTH);
    *result = (constant){*made, 0, layout_dense(RUSH_F32, SHAPE(WIDTH, WIDTH), NULL)};
    return RUSH_OK;
}

static status make_model(rush_graph **result) {
    blob *blobs[2] = {0};
    graph *g = NULL;
    status code =
        graph_parse_stored(model_text, strlen(model_text), find_weight, (void *)blobs, &g);
    blob_release(blobs[0]);
    blob_release(blobs[1]);
    *result = (rush_graph *)g;
    return code;
}

static void multiply(double *row, bool is_table) {
    double product[WIDTH] = {0};
    for (int i = 0; i < WIDTH * WIDTH; i++)
        product[i / WIDTH] += row[i % WIDTH] * weight_at(is_table, i / WIDTH, i % WIDTH);
    memcpy(row, product, sizeof product);
}

/* The distance from the answer in f64, over its length. Destroys the outputs. */
static double error_of(rush_outputs *outputs) {
    const rush_tensor *y = rush_outputs_get(outputs, 0);
    assert_int_equal(y->dtype, RUSH_F32);
    double distance = 0;
    double length = 0;
    for (int r = 0; r < ROWS; r++) {
        double row[WIDTH];
        for (int i = 0; i < WIDTH; i++)
            row[i] = weight_at(true, (int)tokens[r], i);
        for (int trip = 0; trip <= TRIPS; trip++)
            multiply(row, trip == TRIPS);
        for (int i = 0; i < WIDTH; i++) {
            distance = hypot(distance, ((const float *)y->data)[r * WIDTH + i] - row[i]);
            length = hypot(length, row[i]);
        }
    }
    rush_outputs_destroy(outputs);
    return distance / length;
}

static status compile_and_run(rush_compile_options options, double *error) {
    rush_graph *g = NULL;
    rush_program *p = NULL;
    rush_outputs *outputs = NULL;
    options.struct_size = sizeof options;
    TRY(make_model(&g));
    status code = rush_compile(g, &options, &p);
    rush_graph_destroy(g);
    if (code == RUSH_OK)
        code = rush_run(p, &input, 1, NULL, &outputs);
    rush_program_destroy(p);
    if (code == RUSH_OK)
        *error = error_of(outputs);
    return code;
}

static status save(rush_save_options options) {
    rush_graph *g = NULL;
    options.struct_size = sizeof options;
    TRY(make_model(&g));
    status code = rush_graph_save(g, "m.rush", &options);
    rush_graph_destroy(g);
    return code;
}

static status load_and_run(rush_load_options options, double *error) {
    rush_engine *e = NULL;
    rush_outputs *outputs = NULL;
    options.struct_size = sizeof options;
    TRY(rush_engine_load("m.rush", &options, &e));
    status code = rush_engine_run(e, &input, 1, NULL, &outputs);
    rush_engine_destroy(e);
    if (code == RUSH_OK)
        *error = error_of(outputs);
    return code;
}

/* The file's tensors, as "name:dtype " for each. */
static void expect_tensors(const char *expected) {
    rush_engine *e = NULL;
    text listed = {0};
    assert_ok(rush_engine_load("m.rush", NULL, &e));
    for (size_t i = 0; i < rush_engine_weight_count(e); i++) {
        rush_spec spec;
        assert_ok(rush_engine_weight_spec(e, i, &spec));
        text_append(&listed, "%s:%s ", spec.name, dtype_name(spec.dtype));
    }
    assert_string_equal(text_chars(&listed), expected);
    text_free(&listed);
    rush_engine_destroy(e);
}

static void compiling_saving_and_loading_narrow_alike(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(narrow_names); i++) {
        double compiled = 0;
        double saved = 0;
        double loaded = 0;
        assert_ok(compile_and_run((rush_compile_options){.precision = narrow_names[i]}, &compiled));
        assert_true(compiled > tolerances[i] / 100 && compiled < tolerances[i]);
        assert_ok(save((rush_save_options){.precision = narrow_names[i]}));
        assert_ok(load_and_run((rush_load_options){0}, &saved));
        assert_ok(save((rush_save_options){0}));
        assert_ok(load_and_run((rush_load_options){.precision = narrow_names[i]}, &loaded));
        assert_true(saved == compiled && loaded == compiled);
    }
}

static void a_file_holds_each_weight_once_in_its_narrow_dtype(void **state) {
    (void)state;
    assert_ok(save((rush_save_options){.precision = "bf16"}));
    expect_tensors("table.weight:bf16 block.0.weight:bf16 ");
    assert_ok(save((rush_save_options){.precision = "int8"}));
    expect_tensors("table.weight.scale:f32 block.0.weight.scale:f32 table.weight:i8 "
                   "block.0.weight:i8 ");
}

static void kept_weights_are_named_by_globs_and_by_their_modules(void **state) {
    (void)state;
    const char *const globs[] = {"block", "block.0", "b*.?", "block.0.weight"};
    for (int i = 0; i < COUNT_OF(globs); i++) {
        assert_ok(save((rush_save_options){
            .precision = "fp16", .keep_fp32 = &globs[i], .keep_fp32_count = 1}));
        expect_tensors("block.0.weight:f32 table.weight:f16 ");
    }
    double error = 1;
    const char *const all[] = {"table", "block"};
    assert_ok(compile_and_run(
        (rush_compile_options){.precision = "int8", .keep_fp32 = all, .keep_fp32_count = 2},
        &error));
    assert_true(error < 1e-6);
}

static void wrong_options_are_refused(void **state) {
    (void)state;
    double error = 0;
    const char *const names[] = {"tab", NULL};
    assert_fails(compile_and_run((rush_compile_options){.precision = "int4"}, &error), RUSH_INVALID,
                 "no precision \"int4\"");
    assert_fails(save((rush_save_options){.keep_fp32 = names, .keep_fp32_count = 1}), RUSH_INVALID,
                 "keep_fp32 needs a precision");
    assert_fails(save((rush_save_options){.precision = "bf16", .keep_fp32_count = 1}), RUSH_INVALID,
                 "is NULL");
    rush_save_options options = {.precision = "bf16", .keep_fp32 = names, .keep_fp32_count = 2};
    assert_fails(save(options), RUSH_INVALID, "name 1 is NULL");
    options.keep_fp32_count = 1;
    assert_fails(save(options), RUSH_INVALID, "no weight is named \"tab\"");
    assert_int_equal(count_entries("."), 0);
    assert_ok(save((rush_save_options){.precision = "int8"}));
    assert_fails(load_and_run((rush_load_options){.precision = "fp32"}, &error), RUSH_UNSUPPORTED,
                 "in int8 already");
}

static status narrow_and_run(void *context) {
    double error = 1;
    const char *const kept[] = {"tokens"};
    TRY(compile_and_run(
        (rush_compile_options){.precision = context, .keep_fp32 = kept, .keep_fp32_count = 1},
        &error));
    assert_true(error < tolerances[2]);
    return RUSH_OK;
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    fail_each_allocation(narrow_and_run, "int8");
}

/* The dtype in which the optimised graph's one product reads its second operand. */
static dtype dtype_read(const char *left, const char *right) {
    text written = {0};
    text_append(&written,
                "%%a = input %s[4, 16]\n%%b = input %s[8, 16]\n%%x = cast(%%a; f32)\n"
                "%%wide = cast(%%b; f32)\n%%w = permute(%%wide; 1, 0)\n%%y = matmul(%%x, %%w)\n"
                "output %%y\n",
                left, right);
    graph *g = parse_graph(text_chars(&written));
    const program_target t = program_target_for(next_backend(NULL));
    assert_ok(optimize(&g, &t.target));
    assert_int_equal(g->outputs[0]->is.op, OP_MATMUL);
    const dtype read = g->outputs[0]->is.operands[1]->type.dtype;
    graph_destroy(g);
    text_free(&written);
    return read;
}

static void a_product_reads_16_bits_only_where_no_value_changes(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++)
        assert_int_equal(dtype_read("bf16", dtype_name(narrow_dtypes[i])), narrow_dtypes[i]);
    assert_int_equal(dtype_read("f32", "f16"), RUSH_F16);
    assert_int_equal(dtype_read("f32", "bf16"), RUSH_F32);
    assert_int_equal(dtype_read("f16", "bf16"), RUSH_F32);
    assert_int_equal(dtype_read("f32", "i8"), RUSH_F32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(compiling_saving_and_loading_narrow_alike),
        SCRATCH_TEST(a_file_holds_each_weight_once_in_its_narrow_dtype),
        SCRATCH_TEST(kept_weights_are_named_by_globs_and_by_their_modules),
        SCRATCH_TEST(wrong_options_are_refused),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_product_reads_16_bits_only_where_no_value_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
