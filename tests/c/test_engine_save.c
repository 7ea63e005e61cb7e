/* What an engine file holds, and how it reaches the disk. */
#include "engine_support.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WIDTH = 24 };

static const char tiny[] = "%w = constant f32[2] [1, 2] \"w\"\noutput %w\n";

static status save_text(const char *graph_text, const char *path,
                        const rush_save_options *options) {
    rush_graph *g = NULL;
    TRY(rush_graph_parse(graph_text, strlen(graph_text), &g));
    status code = rush_graph_save(g, path, options);
    int number = errno;
    rush_graph_destroy(g);
    errno = number;
    return code;
}

static engine *open_bytes(bytes file, engine_purpose purpose) {
    engine *e = NULL;
    assert_ok(engine_open_memory(file.data, file.size, &e));
    assert_ok(engine_finish(e, purpose, 0));
    return e;
}

static status save_graph(const graph *g, bytes *file) {
    text plain = {0};
    const destination to = into_bytes(file);
    status code = signature_print_plain(g, NULL, &plain);
    if (code == RUSH_OK)
        code = engine_save(&(engine_contents){.graph = g, .signature = plain.chars}, &to);
    text_free(&plain);
    return code;
}

/* Products with whole weights, with part of one, with one that is folded, and in a region. */
static const char products[] = "%x = input f32[5, 24]\n"
                               "%go = input bool[]\n"
                               "%w = input f32[24, 24]\n"
                               "%tied = input f32[24, 24]\n"
                               "%sliced = input f32[24, 24]\n"
                               "%folded = input f32[24, 24]\n"
                               "%nameless = input f32[24, 24]\n"
                               "%unused = input f32[24, 24]\n"
                               "%a = matmul(%x, %w)\n"
                               "%b = matmul(%a, %tied)\n"
                               "%negated = neg(%folded)\n"
                               "%c = matmul(%b, %negated)\n"
                               "%choice = if(%go, %c, %nameless) {\n"
                               "    %p = input f32[5, 24]\n    %q = input f32[24, 24]\n"
                               "    %r = matmul(%p, %q)\n    output %r\n"
                               "} else {\n"
                               "    %p = input f32[5, 24]\n    %q = input f32[24, 24]\n"
                               "    output %p\n"
                               "}\n"
                               "%d = result(%choice; 0)\n"
                               "%part = slice(%sliced; 1, 0, 8, 1)\n"
                               "%y = matmul(%d, %part)\n"
                               "output %y\n";

static const char *const weight_names[] = {"caf\xc3\xa9 \"w\"\\\n", "tied", "",
                                           "rushlight.constant.0",  NULL,   METADATA_KEY};

enum { WEIGHTS = COUNT_OF(weight_names) };

typedef struct model {
    sample inputs[2 + WEIGHTS];
    graph *original, *lowered;
} model;

static model model_make(void) {
    rng r = {4};
    model m = {.original = parse_graph(products)};
    m.inputs[0] = sample_random(&r, RUSH_F32, SHAPE(5, WIDTH), PLACE_DENSE, -1, 1);
    m.inputs[1] = sample_from(RUSH_BOOL, SCALAR, (double[]){1});
    weight weights[WEIGHTS];
    for (int i = 0; i < WEIGHTS; i++) {
        rng own = {(uint64_t)(i == 1 ? 0 : i)};
        sample *s = &m.inputs[2 + i];
        *s = sample_random(&own, RUSH_F32, SHAPE(WIDTH, WIDTH), PLACE_PERMUTED, -1, 1);
        weights[i] = (weight){2 + i, weight_names[i], {.layout = s->tensor.layout}};
        if (i == 1)
            weights[i].constant.blob = blob_retain(weights[0].constant.blob);
        else
            assert_ok(blob_borrow(s->tensor.data, sizeof(float) * WIDTH * WIDTH,
                                  &weights[i].constant.blob));
    }
    assert_ok(graph_with_weights(m.original, weights, WEIGHTS, &m.lowered));
    for (int i = 0; i < WEIGHTS; i++)
        blob_release(weights[i].constant.blob);
    return m;
}

static void model_free(model *m) {
    graph_destroy(m->original);
    graph_destroy(m->lowered);
    samples_free(m->inputs, COUNT_OF(m->inputs));
}

static void weights_are_stored_once_row_major_and_under_their_names(void **state) {
    (void)state;
    model m = model_make();
    bytes file = {0};
    assert_ok(save_graph(m.lowered, &file));
    const source from = source_of_memory(file.data, file.size);
    safetensors header;
    assert_ok(safetensors_open(&from, &header));
    const char *stored[WEIGHTS] = {weight_names[0], weight_names[0],        weight_names[2],
                                   weight_names[3], "rushlight.constant.1", "rushlight.constant.2"};
    assert_int_equal(header.tensor_count, WEIGHTS - 1);
    for (int i = 0; i < WEIGHTS; i++) {
        sample found = {0};
        const stored_tensor *t = safetensors_find(&header, stored[i]);
        assert_non_null(t);
        assert_ok(safetensors_read(&header, &from, t, &found.tensor));
        double *expected = sample_doubles(&m.inputs[2 + i]);
        assert_close(&found, expected, 0, 0, "weight %d", i);
        free(expected);
        data_free(found.tensor.data);
    }
    safetensors_close(&header);
    free(file.data);
    model_free(&m);
}

static void a_loaded_engine_computes_what_its_graph_did(void **state) {
    (void)state;
    model m = model_make();
    bytes file = {0};
    sample live;
    assert_ok(save_graph(m.lowered, &file));
    assert_ok(run_graph(cpu_backend_for(ISA_PORTABLE), 1, m.original, m.inputs, &live));
    double *expected = sample_doubles(&live);
    for (engine_purpose purpose = ENGINE_RUN; purpose <= ENGINE_KEEP; purpose++) {
        engine *e = open_bytes(file, purpose);
        sample found;
        assert_ok(run_program(e->program, 2, m.inputs, &found));
        assert_close(&found, expected, 1e-4, 1e-3, "purpose %d", purpose);
        sample_free(&found);
        engine_destroy(e);
    }
    free(expected);
    sample_free(&live);
    free(file.data);
    model_free(&m);
}

static void saving_again_gives_the_same_bytes_and_costs_no_memory(void **state) {
    (void)state;
    model m = model_make();
    bytes first = {0};
    bytes second = {0};
    assert_ok(save_graph(m.lowered, &first));
    engine *e = open_bytes(first, ENGINE_KEEP);
    size_t held = data_bytes_in_use();
    assert_ok(save_graph(e->graph, &second));
    assert_int_equal(data_bytes_in_use(), held);
    assert_int_equal(second.size, first.size);
    assert_memory_equal(second.data, first.data, first.size);
    engine_destroy(e);
    free(second.data);

    e = open_bytes(first, ENGINE_RUN);
    assert_fails(save_graph(e->graph, &second), RUSH_UNSUPPORTED, "did not keep");
    engine_destroy(e);
    free(first.data);
    free(second.data);
    model_free(&m);
}

static void constants_in_regions_are_stored_too(void **state) {
    (void)state;
    text branches = {0};
    text_append(&branches, "%%go = input bool[]\n%%t = if(%%go) {\n%%c = constant i8[100] [0");
    for (int i = 1; i < 100; i++)
        text_append(&branches, ", %d", i);
    text_append(&branches, "]\noutput %%c\n} else {\n%%c = constant i8[100] 7\noutput %%c\n}\n"
                           "%%y = result(%%t; 0)\noutput %%y\n");
    bytes file = engine_of(text_chars(&branches), NULL, NULL, 0);
    assert_non_null(find_words(file, "constant i8[100] \\\"rushlight.constant.0\\\""));
    assert_non_null(find_words(file, "constant i8[100] 7"));
    engine *e = open_bytes(file, ENGINE_RUN);
    sample go = sample_from(RUSH_BOOL, SCALAR, (double[]){1});
    sample found;
    assert_ok(run_program(e->program, 1, &go, &found));
    assert_true(e->file.tensor_count == 1 && sample_get(&found, 99) == 99);
    sample_free(&go);
    sample_free(&found);
    engine_destroy(e);
    free(file.data);
    text_free(&branches);
}

static void a_graph_built_in_c_is_saved_with_names_and_metadata(void **state) {
    (void)state;
    rush_graph *g = NULL;
    rush_value v = NULL;
    const rush_tensor elements = {(float[]){3, 4}, RUSH_F32, SHAPE(2), NULL};
    assert_ok(rush_graph_create(&g));
    for (int i = 0; i < 2; i++) {
        assert_ok(rush_graph_weight(g, "mass", &elements, &v));
        assert_ok(rush_graph_output(g, v));
    }
    const rush_metadata entries[] = {{"units", "\xc3\x85\n"}, {"author", ""}};
    const char *const names[] = {"first", "second"};
    assert_ok(rush_graph_save(g, "m.rush",
                              &(rush_save_options){sizeof(rush_save_options), names, 2,
                                                   .metadata = entries, .metadata_count = 2}));
    rush_graph_destroy(g);

    rush_engine *e = NULL;
    rush_outputs *outputs = NULL;
    rush_metadata entry;
    assert_ok(rush_engine_load("m.rush", NULL, &e));
    assert_true(rush_engine_metadata_count(e) == 2 && rush_engine_weight_count(e) == 1);
    assert_ok(rush_engine_metadata_at(e, 0, &entry));
    assert_string_equal(entry.key, "author");
    assert_string_equal(rush_engine_metadata_find(e, "units"), entries[0].value);
    assert_string_equal(rush_engine_metadata_find(e, "rushlight.format"), "1");
    assert_null(rush_engine_metadata_find(e, "unit"));
    assert_ok(rush_engine_run(e, NULL, 0, NULL, &outputs));
    assert_memory_equal(rush_outputs_find(outputs, "second")->data, elements.data, 8);
    rush_outputs_destroy(outputs);
    rush_engine_destroy(e);
}

static void expect_old_file_alone(void) {
    bytes file = read_file("m.rush");
    assert_true(file.size == 3 && memcmp(file.data, "old", 3) == 0);
    assert_int_equal(count_entries("."), 1);
    free(file.data);
}

static void what_could_not_be_loaded_is_not_saved(void **state) {
    (void)state;
    static const struct {
        const char *graph_text, *words;
    } graphs[] = {
        {"%a = constant f32[] 1 \"w\"\n%b = constant f32[] 2 \"w\"\n", "two different weights"},
        {"%a = constant f32[] 1 \"w\"\n%b = constant f32[9] 1 \"w\"\n", "two different weights"},
        {"%a = constant f32[] 1 \"\\xff\"\n", "not UTF-8"},
        {"%a = input f32[] \"x\"\n%b = input f32[] \"x\"\n", "two inputs are named \"x\""},
        {"symbol n\n%a = iota(n, 0, 1)\n", "symbol n"},
        {"%a = host(0) \"f\" : ()\n%b = host(0) \"g\" : ()\n", "have one id"},
    };
    static const struct {
        rush_metadata entries[2];
        const char *words;
    } lists[] = {{{{"k", ""}, {"rushlight.format", "2"}}, "reserved"},
                 {{{"k", ""}, {"k", ""}}, "two metadata entries"},
                 {{{"k", ""}, {"l", "\x80"}}, "not UTF-8"},
                 {{{"k", ""}, {"l", NULL}}, "NULL"}};
    write_file("m.rush", "old", 3);
    for (int i = 0; i < COUNT_OF(graphs); i++)
        assert_fails(save_text(graphs[i].graph_text, "m.rush", NULL), RUSH_INVALID,
                     graphs[i].words);
    for (int i = 0; i < COUNT_OF(lists); i++) {
        rush_save_options options = {sizeof options, .metadata = lists[i].entries,
                                     .metadata_count = 2};
        assert_fails(save_text(tiny, "m.rush", &options), RUSH_INVALID, lists[i].words);
    }
    expect_old_file_alone();
}

static status save_over_old_file(void *context) {
    status code = rush_graph_save(context, "m.rush", NULL);
    if (code == RUSH_OK)
        write_file("m.rush", "old", 3);
    expect_old_file_alone();
    return code;
}

static void a_failed_save_leaves_the_old_file_and_no_other(void **state) {
    (void)state;
    write_file("m.rush", "old", 3);
    model m = model_make();
    fail_each_allocation(save_over_old_file, m.lowered);
    model_free(&m);

    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, before.rlim_max}), 0);
    status code = save_text(tiny, "m.rush", NULL);
    int number = errno;
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
    assert_true(code == RUSH_IO_ERROR && number == EFBIG);
    expect_old_file_alone();
}

static void a_path_that_cannot_be_a_file_is_refused(void **state) {
    (void)state;
    assert_true(mkfifo("pipe", 0600) == 0 && symlink("loop", "loop") == 0);
    static const struct {
        const char *path;
        int number;
    } cases[] = {{"missing/m.rush", ENOENT}, {"", ENOENT},    {".", EISDIR},
                 {"pipe/m.rush", ENOTDIR},   {"loop", ELOOP}, {"pipe", EINVAL}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        rush_engine *e = NULL;
        assert_true(save_text(tiny, cases[i].path, NULL) == RUSH_IO_ERROR);
        assert_int_equal(errno, cases[i].number);
        errno = 0;
        assert_true(rush_engine_load(cases[i].path, NULL, &e) == RUSH_IO_ERROR);
        assert_int_equal(errno, cases[i].number);
        assert_ptr_equal(strstr(rush_last_error(), cases[i].path), rush_last_error());
    }
    assert_int_equal(count_entries("."), 2);
}

static unsigned mode_of(const char *path) {
    struct stat facts = {0};
    assert_int_equal(lstat(path, &facts), 0);
    return facts.st_mode;
}

static void permissions_follow_the_umask_or_the_old_file(void **state) {
    (void)state;
    mode_t before = umask(027);
    assert_ok(save_text(tiny, "m.rush", NULL));
    assert_int_equal(mode_of("m.rush"), S_IFREG | 0640);
    assert_int_equal(chmod("m.rush", 0604), 0);
    assert_ok(save_text(tiny, "m.rush", NULL));
    assert_int_equal(mode_of("m.rush"), S_IFREG | 0604);
    umask(before);
}

static void a_links_target_is_what_is_replaced(void **state) {
    (void)state;
    assert_true(mkdir("models", 0700) == 0 && symlink("models/latest", "link") == 0 &&
                symlink("v1.rush", "models/latest") == 0);
    for (int round = 0; round < 2; round++) {
        assert_ok(save_text(tiny, "link", NULL));
        assert_true(S_ISLNK(mode_of("link")) && S_ISLNK(mode_of("models/latest")));
        assert_true(count_entries(".") == 2 && count_entries("models") == 2);
        engine *e = NULL;
        assert_ok(engine_open("models/v1.rush", &e));
        engine_destroy(e);
        write_file("models/v1.rush", "old", 3);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_are_stored_once_row_major_and_under_their_names),
        cmocka_unit_test(a_loaded_engine_computes_what_its_graph_did),
        cmocka_unit_test(saving_again_gives_the_same_bytes_and_costs_no_memory),
        cmocka_unit_test(constants_in_regions_are_stored_too),
        SCRATCH_TEST(a_graph_built_in_c_is_saved_with_names_and_metadata),
        SCRATCH_TEST(what_could_not_be_loaded_is_not_saved),
        SCRATCH_TEST(a_failed_save_leaves_the_old_file_and_no_other),
        SCRATCH_TEST(a_path_that_cannot_be_a_file_is_refused),
        SCRATCH_TEST(permissions_follow_the_umask_or_the_old_file),
        SCRATCH_TEST(a_links_target_is_what_is_replaced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
