/* The batching rules for layers give what the original graph gives on each example, and so do their
 * gradients. */
#include "batch_oracle.h"
#include "outline.h"
#include "passes/grad/grad.h"

#include <math.h>
#include <string.h>

/* A case is one operator on inputs of these shapes. A shape after `w` is shared, and one after `?`
 * is bool. Those symbols that have a 1 in their names are at least 1. */
typedef struct layer_case {
    const char *op, *operands, *attrs;
} layer_case;

static const char *const symbols[] = {"n0", "m0", "m0x", "n1", "m1", "k1"};

static graph *graph_of_case(layer_case c, const char *dtype_word) {
    text source = {0};
    text arguments = {0};
    for (int i = 0; i < COUNT_OF(symbols); i++)
        if (strstr(c.operands, symbols[i]))
            text_append(&source, "symbol %s min %c\n", symbols[i], symbols[i][1]);
    int count = 0;
    for (const char *at = c.operands; *at; count++) {
        const char *open = strchr(at, '[');
        const int length = (int)strcspn(open, "]") + 1;
        const char *name = memchr(at, 'w', (size_t)(open - at)) ? "w" : "x";
        const char *t = memchr(at, '?', (size_t)(open - at)) ? "bool" : dtype_word;
        text_append(&source, "%%%s%d = input %s%.*s\n", name, count, t, length, open);
        text_append(&arguments, "%s%%%s%d", count ? ", " : "", name, count);
        at = open + length;
    }
    text_append(&source, "%%y = %s(%s%s%s)\noutput %%y\n", c.op, text_chars(&arguments),
                c.attrs ? "; " : "", c.attrs ? c.attrs : "");
    graph *g = parse_graph(text_chars(&source));
    text_free(&source);
    text_free(&arguments);
    return g;
}

static void check_cases(const layer_case *cases, int count, const char *dtype_word, int notes) {
    for (int i = 0; i < count; i++) {
        graph *g = graph_of_case(cases[i], dtype_word);
        text label = {0};
        assert_ok(graph_print(g, false, &label));
        /* Two ways of rounding each step of a gradient to 16 bits have little in common. */
        const bool gradients = !strstr(dtype_word, "16");
        const batch_report report = check_batched(g, (uint64_t)i, gradients, text_chars(&label));
        if (report.examples == 0 || report.notes != notes)
            fail_msg("%s\nran %d examples, with %d notes", text_chars(&label), report.examples,
                     report.notes);
        text_free(&label);
        graph_destroy(g);
    }
}

#define CHECK_CASES(cases, dtype_word) check_cases((cases), COUNT_OF(cases), (dtype_word), 0)

static const layer_case shared_products[] = {
    {"matmul", "[n0, 3] w[3, 5]", NULL},           {"matmul", "[2, 3] w[3, 1]", NULL},
    {"matmul", "[2, n0, m0, 3] w[1, 3, 2]", NULL}, {"matmul", "[2, 1, n0, 3] w[2, 4, 3, 2]", NULL},
    {"matmul", "[n0, 2, 4, 3] w[2, 3, 5]", NULL},  {"matmul", "[n0, k1] w[k1, 2]", NULL},
    {"matmul", "w[5, 3] [3, n0]", NULL},           {"matmul", "w[5, 3] [n0, 3, 2]", NULL},
    {"matmul", "w[4, 2, 5, 3] [2, 3, m0]", NULL},
};

static const layer_case batched_products[] = {
    {"matmul", "[2, 3] [3, 4]", NULL},
    {"matmul", "[n0, 2, 3] [n0, 3, 4]", NULL},
    {"matmul", "[n0, 3] [3, 4]", NULL},
    {"matmul", "[2, 3] [3, n0]", NULL},
    {"matmul", "[3, n0] [n0, 3]", NULL},
    {"matmul", "[1, 2, n0, 3] [1, 2, 3, m0]", NULL},
    {"matmul", "[2, n0, m0] [2, m0, 3]", NULL},
    {"matmul", "[2, n0] [n0, m0]", NULL},
    {"matmul", "[n0, m0] [m0, m0x]", NULL},
    {"matmul", "[n0, n0] [n0, n0]", NULL},
    {"matmul", "[n0, 2, 3] [3, 4]", NULL},
    {"matmul", "[n0, m0, 3] [n0, 3, m0]", NULL},
    {"matmul", "[2, 1, n0, m0] [3, m0, m0x]", NULL},
    {"matmul", "[n0, 1, 2, m0] [m0x, m0, 2]", NULL},
    {"matmul", "[n0, m0, 2, 3] [m0, 3, 2]", NULL},
    {"matmul", "[n0, 0] [0, m0]", NULL},
};

static void products_match_each_example(void **state) {
    (void)state;
    CHECK_CASES(shared_products, "f32");
    CHECK_CASES(batched_products, "f32");
    check_cases(batched_products + 4, 3, "i32", 0);
    check_cases(batched_products + 4, 3, "f64", 0);
    check_cases(batched_products + 4, 3, "bf16", 0);
}

static const layer_case attentions[] = {
    {"attention", "[1, 2, n0, 4] [1, 2, n0, 4] [1, 2, n0, 3]", "0, 0.5"},
    {"attention", "[2, 4, n0, 3] [2, 2, m0, 3] [2, 2, m0, 2]", "1, 0.5"},
    {"attention", "[1, 2, n0, 3] [1, 1, m0, 3] [1, 1, m0, 3] [2, n0, m0] ?[n0, m0]", "0, 0.5"},
    {"attention", "[2, 2, n0, 3] [2, 2, m0, 3] [2, 2, m0, 3] ?[2, 1, 1, m0]", "1, 0.5"},
    {"attention", "[1, 2, n0, 3] [1, 2, n0, 3] [1, 2, n0, 3] [n0, n0]", "0, -0.5"},
    {"attention", "w[1, 2, 3, 4] [1, 2, m0, 4] [1, 2, m0, 4] w[3, 1]", "0, 0.5"},
    {"attention", "[2, 4, n0, 3] w[2, 2, 5, 3] w[2, 2, 5, 2]", "0, 0.5"},
    {"attention", "[1, 2, n0, 3] w[1, 2, 3, 3] w[1, 2, 3, 2]", "1, 0.5"},
    {"attention", "[2, 4, 3, 2] [2, 2, 5, 2] w[2, 2, 5, 3] w?[3, 5] ?[2, 4, 3, 5]", "1, 0.5"},
    {"attention", "[n0, 2, 3, 2] [n0, 1, 4, 2] [n0, 1, 4, 3] [n0, 1, 3, 4]", "0, 0.5"},
    {"attention", "[2, n0, m0, 2] [2, n0, m0, 2] [2, n0, m0, 3] [m0]", "0, 0.5"},
};

static void attention_matches_each_example(void **state) {
    (void)state;
    CHECK_CASES(attentions, "f32");
    check_cases(attentions, 4, "f64", 0);
    check_cases(attentions, 3, "f16", 0);
}

static const layer_case norms[] = {
    {"softmax", "[2, n0]", NULL},
    {"log_softmax", "[n0, 2, m0]", NULL},
    {"layer_norm", "[2, n0] [n0] [n0]", "0.5"},
    {"group_norm", "[2, 4, n0, m0] w[4] w[4]", "2, 0.5"},
    {"channel_moments", "[2, 3, n0]", NULL},
    {"softmax", "[n0, 3]", NULL},
    {"layer_norm", "[2, n0, 3] w[3] w[3]", "0.5"},
    {"layer_norm", "[n0, 3] [3] w[3]", "0.5"},
    {"rms_norm", "[n0, 3] w[3]", "0.5"},
    {"rms_norm", "[n0, m0] [m0]", "0.5"},
    {"group_norm", "[2, 4, 3] w[4] w[4]", "2, 0.5"},
    {"group_norm", "[n0, 4] w[4] w[4]", "2, 0.5"},
    {"group_norm", "[1, 4, 3] [4] w[4]", "4, 0.5"},
    {"channel_moments", "[n0, 3] [n0, 3]", NULL},
    {"channel_moments", "[2, 3, 2, 2]", NULL},
    {"channel_affine", "[2, 3, 2] w[3] w[3] w[3]", NULL},
    {"channel_affine", "[2, 3, 2, n0] w[3] w[3] w[3]", NULL},
    {"channel_affine", "[1, 3, n0, m0] [3] [3] w[3]", NULL},
};

static void norms_match_each_example(void **state) {
    (void)state;
    CHECK_CASES(norms, "f32");
    check_cases(norms, 5, "f16", 0);
}

static const layer_case convolutions[] = {
    {"conv", "[1, 2, n1, m1] w[3, 2, 3, 3]", "1, 1, 1, 1, 1, 1, 1, 1, 1"},
    {"conv_transpose", "[1, 2, n1, m1] w[2, 3, 3, 3]", "1, 2, 2, 1, 1, 1, 1, 0, 0"},
    {"conv", "[2, 2, 3, 4] w[3, 2, 2, 2]", "1, 1, 1, 1, 1, 0, 0, 0, 0"},
    {"conv", "[n0, 2, 3, 4] w[2, 1, 2, 2]", "2, 1, 1, 1, 1, 0, 0, 0, 0"},
    {"conv", "[2, 4, 3*n1, 2*m1] w[2, 2, 3, 2]", "2, 2, 1, 1, 1, 1, 0, 1, 1"},
    {"conv", "[1, 3, 1, 4*n1] w[3, 1, 1, 3]", "3, 1, 1, 1, 1, 0, 2, 0, 0"},
    {"conv", "[1, 2, 5, n1] w[2, 2, 2, 3]", "1, 1, 1, 1, 2, 0, 2, 0, 2"},
    {"conv", "[1, 2, n1, m1] w[3, 2, 1, 1]", "1, 1, 1, 1, 1, 0, 0, 0, 0"},
    {"conv", "[1, 2, n1 + 1, m1 + 2] w[3, 2, 2, 2]", "1, 2, 3, 1, 1, 0, 0, 0, -1"},
    {"conv", "[1, 1, n1, 2] w[1, 1, 2, 1]", "1, 2, 1, 1, 1, n1 % 2, 0, 0, 0"},
    {"conv_transpose", "[2, 2, 2, 3] w[2, 1, 2, 2]", "2, 2, 1, 1, 1, 0, 0, 0, 0"},
    {"conv_transpose", "[2, 2, 1, 3*n1] w[2, 2, 1, 3]", "2, 1, 1, 1, 1, 0, 1, 0, -2"},
    {"conv_transpose", "[1, 2, n1, m1] w[2, 1, 2, 2]", "1, 3, 1, 1, 2, 0, 0, 0, 0"},
    {"conv_transpose", "[1, 2, n1, m1] w[2, 3, 1, 1]", "1, 1, 1, 1, 1, 0, 0, 0, 0"},
};

static void convolutions_match_each_example(void **state) {
    (void)state;
    CHECK_CASES(convolutions, "f32");
    check_cases(convolutions, 2, "f16", 0);
}

static const layer_case pools[] = {
    {"max_pool", "[1, 2, n1, m1]", "(n1 + 1) // 2, (m1 + 1) // 2, 3, 3, 2, 2, 1, 1, 1, 1"},
    {"avg_pool", "[1, 2, n1, m1]", "n1 // 2 + 1, m1, 2, 3, 2, 1, 1, 1, 0, 0"},
    {"resize", "[1, 2, n1, m1]", "2*n1, 3, linear, 0, 0, 0"},
    {"max_pool", "[2, 2, 4, 4]", "2, 2, 2, 2, 2, 2, 0, 0, 1, 1"},
    {"max_pool", "[2, 2, 3, n1]", "2, (n1 + 1) // 2, 2, 2, 1, 2, 0, 0, 1, 1"},
    {"max_pool", "[2, 2, n1, m1]", "1, 1, n1, m1, n1, m1, 0, 0, 1, 1"},
    {"argmax_pool", "[2, 2, n1, m1]", "n1, (m1 + 1) // 2, 3, 2, 1, 2, 1, 0, 1, 1"},
    {"argmax_pool", "[1, 2, 1, m1]", "1, 1, 1, m1, 1, 1, 0, 0, 1, 1"},
    {"avg_pool", "[n0, 2, 3, 3]", "2, 2, 2, 2, 1, 1, 0, 0, 1, 0"},
    {"avg_pool", "[2, 2, 3, n1]", "2, (n1 + 1) // 2, 3, 3, 2, 2, 1, 1, 1, 0"},
    {"avg_pool", "[1, 2, n1, m1]", "1, m1, n1, 1, 1, 1, 0, 0, 1, 3"},
    {"adaptive_pool", "[2, 2, n1, m1]", "1, 1"},
    {"adaptive_pool", "[2, 2, n1, 2*m1]", "2, 3"},
    {"adaptive_pool", "[1, 2, 5, m1]", "m1, 2"},
    {"resize", "[2, 2, n1, m1]", "3, 2*m1, nearest, 0, 0, 2.1"},
    {"resize", "[1, 2, 1, 3*m1]", "1, 7, nearest_exact, 0, 0, 0"},
    {"resize", "[1, 2, 1, m1]", "1, 3, linear, 1, 0, 0"},
    {"resize", "[1, 2, n1, m1]", "m1, 3*n1 // 2, cubic, 0, 0, 0"},
    {"resize", "[1, 2, n1, 3]", "2*n1, 4, cubic, 1, 0, 0"},
    {"resize", "[1, 2, n1, m1]", "3*n1 // 2, m1, linear, 0, 1.5, 1.1"},
};

static void pools_match_each_example(void **state) {
    (void)state;
    CHECK_CASES(pools, "f32");
    check_cases(pools, 3, "f16", 0);
    check_cases(pools + 14, 4, "f64", 0);
}

static const layer_case gradient_kernels[] = {
    {"softmax_grad", "[n0, 3] [n0, 3]", "0"},
    {"softmax_grad", "[2, n0] [2, n0]", "1"},
    {"norm_grad", "[n0, 3] [n0, 3] w[3]", "1, 0, 0.5"},
    {"norm_grad", "[n0, 3] [n0, 3] w[3]", "1, 1, 0.5"},
    {"norm_grad", "[n0, 3] [n0, 3] w[3] [n0, 1] [n0, 1]", "1, 0, 0"},
    {"norm_grad", "[2, n1] [2, n1] [n1]", "0, 0, 0.5"},
    {"attention_grad", "[1, 2, n0, 2] [1, 2, n0, 3] [1, 1, m0, 3] [1, 1, m0, 2]", "1, 0, 0.25"},
    {"attention_grad", "[1, 2, 3, 2] [1, 2, 3, 2] [1, 2, 2, 2] [1, 2, 2, 2] [3, 2]", "0, 1, 0.25"},
    {"max_pool_grad", "[1, 2, 4, 4] [1, 2, 2, 2]", "2, 2, 2, 2, 2, 2, 0, 0, 1, 1"},
    {"max_pool_grad", "[1, 2, n1, m1] [1, 2, n1, m1]", "n1, m1, 3, 3, 1, 1, 1, 1, 1, 1"},
    {"pool_transpose", "[1, 2, n1, m1]", "n1, m1, 3, 3, 1, 1, 1, 1, 0, 0, 0, n1, m1, 0, 0"},
    {"pool_transpose", "[1, 2, 2, m1]", "2, m1, 0, 0, 0, 0, 0, 0, 0, 0, 1, m1, 3, 0, 0"},
    {"pool_transpose", "[1, 2, 3, m1]", "3, m1, 2, 0, 0, 0, 0, 0, 0, 0, 2, m1, 2*m1, 0, 0"},
    {"pool_transpose", "[1, 2, 3, m1]", "3, m1, 0, 0, 0, 0, 0, 0, 0, 0, 2, m1, 2, 0, 0"},
};

static void gradient_kernels_match_each_example(void **state) {
    (void)state;
    CHECK_CASES(gradient_kernels, "f32");
}

static void layers_with_no_better_form_loop_with_a_note(void **state) {
    (void)state;
    static const layer_case cases[] = {
        {"conv", "[1, 2, n1, 3] [3, 2, 1, 2]", "1, 1, 1, 1, 1, 0, 0, 0, 0"},
        {"conv_weight_grad", "[1, 2, n1, m1] [1, 3, n1, m1]", "1, 1, 1, 1, 1, 1, 1, 3, 3"},
        {"max_pool", "[1, 2, 1, n1 + 2]", "1, n1, 1, 2, 1, 1, 0, 0, 1, 2"},
        {"attention", "[1, 1, 2, n1] [1, 1, 3, n1] [1, 1, 3, 2]", "0, 0.5"},
    };
    check_cases(cases, COUNT_OF(cases), "f32", 1);
}

static void images_of_two_sizes_pass_a_padded_convolution_and_max_pooling(void **state) {
    (void)state;
    const batch_report report = check_batched_text(
        "symbol n min 2\nsymbol m min 2\n"
        "%x = input f32[1, 2, n, m]\n%w = input f32[3, 2, 3, 3]\n%w_bias = input f32[3, 1, 1]\n"
        "%features = conv(%x, %w; 1, 1, 1, 1, 1, 1, 1, 1, 1)\n"
        "%biased = add(%features, %w_bias)\n"
        "%y = max_pool(%biased; n // 2, m // 2, 2, 2, 2, 2, 0, 0, 1, 1)\n"
        "output %y\n");
    assert_int_equal(report.notes, 0);
}

static const char encoder_layer[] =
    "symbol n min 1 hint 5\n"
    "%x = input f32[1, n, 8]\n"
    "%w = constant f32[8, 8] 0.125\n%w_bias = input f32[8]\n"
    "%product = matmul(%x, %w)\n%biased = add(%product, %w_bias)\n"
    "%split = reshape(%biased; 1, n, 2, 4)\n%heads = permute(%split; 0, 2, 1, 3)\n"
    "%zero = constant i64[] 0\n%places = iota(n, 0, 1)\n%moved = add(%places, %zero)\n"
    "%seen = le(%zero, %moved)\n%mask = expand(%seen; 1, 2, n, n)\n"
    "%mixed = attention(%heads, %heads, %heads, %mask; 0, 0.5)\n"
    "%turned = permute(%mixed; 0, 2, 1, 3)\n%joined = reshape(%turned; 1, n, 8)\n"
    "%out = matmul(%joined, %w)\n%shifted = add(%out, %w_bias)\n%active = gelu(%shifted)\n"
    "%sum = add(%active, %x)\n%y = layer_norm(%sum, %w_bias, %w_bias; 0.5)\n"
    "output %y\n";

static void an_encoder_layer_keeps_its_fusions_and_moves_no_rows(void **state) {
    (void)state;
    assert_int_equal(check_batched_text(encoder_layer).notes, 0);
    graph *g = parse_graph(encoder_layer);
    const batch_result made = batch_by_names(g);
    program *p = NULL;
    assert_ok(program_create(made.graph, best_backend(), &p));
    const graph *compiled = program_graph(p);
    int anchored = 0;
    for (int id = 0; id < compiled->node_count; id++) {
        value n = compiled->nodes[id];
        value anchor = n->is.op == OP_FUSED ? fused_anchor(n) : NULL;
        anchored += anchor && n->is.operands[1]->constant && n->type.rank == 2;
        if (n->is.op == OP_SEGMENT_ATTENTION)
            assert_int_equal(n->is.operand_count, SEGMENT_MASK);
        else if (n->type.dtype == RUSH_F32 && !anchor && n->is.op != OP_LAYER_NORM)
            assert_true(op_table[n->is.op].family == FAMILY_LEAF || n->is.op == OP_RESHAPE);
    }
    assert_int_equal(anchored, 2);
    program_destroy(p);
    graph_destroy(made.graph);
    graph_destroy(g);
}

static void a_mask_that_some_position_fails_is_kept(void **state) {
    (void)state;
    static const char *const tests[][2] = {{"1", "0, 1"}, {"0", "-1, 1"}, {"0", "1, -1"}};
    for (int i = 0; i < COUNT_OF(tests); i++) {
        text source = {0};
        text_append(&source,
                    "symbol n\n%%x = input f32[1, 1, n, 2]\n%%least = constant i64[] %s\n"
                    "%%places = iota(n, %s)\n%%mask = le(%%least, %%places)\n"
                    "%%y = attention(%%x, %%x, %%x, %%mask; 0, 0.5)\noutput %%y\n",
                    tests[i][0], tests[i][1]);
        assert_int_equal(check_batched_text(text_chars(&source)).notes, 0);
        text_free(&source);
    }
}

/* Runs a batched case, with its input's gradient, on examples of 3, 2 and 6 rows. Every operand
 * that is not shared is the one input, whose second example is NaN. */
static void check_isolation(const char *body) {
    text source = {0};
    text_append(&source, "symbol n min 1\n%%x = input f32[1, 2, n, 4]\n%s\noutput %%y\n", body);
    graph *g = parse_graph(text_chars(&source));
    const batch_result made = batch_by_names(g);
    graph *all = made.graph;
    value y = all->outputs[0];
    value dx = NULL;
    assert_ok(graph_gradients(all, &y, &y, 1, all->inputs, 1, &dx));
    graph_output(all, dx);

    rng r = {5};
    sample inputs[] = {sample_random(&r, RUSH_F32, SHAPE(11, 1, 2, 4), PLACE_DENSE, -1, 1),
                       sample_from(RUSH_I64, SHAPE(4), (double[]){0, 3, 5, 11})};
    const int64_t row = 8;
    for (int64_t i = 3 * row; i < 5 * row; i++)
        sample_set(&inputs[0], i, NAN);
    sample outputs[3];
    assert_int_equal(all->output_count, 3);
    assert_ok(run_graph(best_backend(), 1, all, inputs, outputs));
    for (int output = 0; output < 3; output += 2)
        for (int64_t i = 0; i < 11 * row; i++)
            if (isnan(sample_get(&outputs[output], i)) && (i < 3 * row || i >= 5 * row))
                fail_msg("%s\noutput %d has NaN in row %d", body, output, (int)(i / row));
    assert_true(isnan(sample_get(&outputs[0], 3 * row)));
    samples_free(outputs, 3);
    samples_free(inputs, 2);
    graph_destroy(all);
    graph_destroy(g);
    text_free(&source);
}

static void nan_in_one_example_reaches_no_other(void **state) {
    (void)state;
    check_isolation("%y = attention(%x, %x, %x; 1, 0.5)");
    check_isolation("%t = permute(%x; 0, 1, 3, 2)\n%s = matmul(%x, %t)\n%a = softmax(%s)\n"
                    "%y = matmul(%a, %x)");
    check_isolation("%w = constant f32[2, 2, 3, 3] 0.5\n"
                    "%y = conv(%x, %w; 1, 1, 1, 1, 1, 1, 1, 1, 1)");
    check_isolation("%y = max_pool(%x; n, 4, 3, 3, 1, 1, 1, 1, 1, 1)");
    check_isolation("%y = avg_pool(%x; n, 4, 3, 3, 1, 1, 1, 1, 1, 0)");
    check_isolation("%y = resize(%x; n, 4, cubic, 0, 0, 0)");
    check_isolation("%w = constant f32[2] 0.5\n%y = group_norm(%x, %w, %w; 1, 0.5)");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_match_each_example),
        cmocka_unit_test(attention_matches_each_example),
        cmocka_unit_test(norms_match_each_example),
        cmocka_unit_test(convolutions_match_each_example),
        cmocka_unit_test(pools_match_each_example),
        cmocka_unit_test(gradient_kernels_match_each_example),
        cmocka_unit_test(images_of_two_sizes_pass_a_padded_convolution_and_max_pooling),
        cmocka_unit_test(an_encoder_layer_keeps_its_fusions_and_moves_no_rows),
        cmocka_unit_test(a_mask_that_some_position_fails_is_kept),
        cmocka_unit_test(nan_in_one_example_reaches_no_other),
        cmocka_unit_test(layers_with_no_better_form_loop_with_a_note),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
