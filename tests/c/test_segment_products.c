/* Matmul and attention within segments, and their gradients. */
#include "derivative_check.h"
#include "kernel_check.h"
#include "outline.h"
#include "passes/grad/grad.h"
#include "passes/grad/spelling.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEGMENTS = 5, HEADS = 2 };
enum { M, K, N, EXTENTS };

typedef struct product_case {
    double counts[EXTENTS][SEGMENTS];
    int64_t block[EXTENTS];
} product_case;

/* A matrix of blocks, as it is stored. */
typedef struct stored {
    const product_case *of;
    int down, across;
} stored;

static int64_t rows_before(stored s, int segment) {
    double rows = 0;
    for (int i = 0; i < segment; i++)
        rows += s.of->counts[s.down][i] * s.of->counts[s.across][i];
    return (int64_t)rows;
}

/* `at` has the position along each extent. */
static int64_t position_of(stored s, int segment, int head, const int64_t *at) {
    const int64_t height = s.of->block[s.down];
    const int64_t width = s.of->block[s.across];
    const int64_t row = rows_before(s, segment) + at[s.across] / width +
                        at[s.down] / height * (int64_t)s.of->counts[s.across][segment];
    return ((row * HEADS + head) * height + at[s.down] % height) * width + at[s.across] % width;
}

static void check_product(rng *r, const product_case *c, dtype t, bool turn_a, bool turn_b) {
    const stored forms[] = {
        {c, turn_a ? K : M, turn_a ? M : K}, {c, turn_b ? N : K, turn_b ? K : N}, {c, M, N}};
    sample x[2 + EXTENTS];
    for (int i = 0; i < 2; i++)
        x[i] = sample_whole(r, t,
                            SHAPE(rows_before(forms[i], SEGMENTS), HEADS, c->block[forms[i].down],
                                  c->block[forms[i].across]),
                            any_placement(r), 2);
    for (int extent = 0; extent < EXTENTS; extent++)
        x[2 + extent] = sample_from(RUSH_I64, SHAPE(SEGMENTS), c->counts[extent]);
    const int64_t rows = rows_before(forms[2], SEGMENTS);
    answer expected = answer_new(rows * HEADS * c->block[M] * c->block[N]);
    double *a = sample_doubles(&x[0]);
    double *b = sample_doubles(&x[1]);
    for (int piece = 0; piece < SEGMENTS * HEADS; piece++) {
        const int s = piece / HEADS;
        int64_t size[EXTENTS];
        for (int extent = 0; extent < EXTENTS; extent++)
            size[extent] = (int64_t)c->counts[extent][s] * c->block[extent];
        for (int64_t i = 0; i < size[M] * size[N]; i++) {
            int64_t at[] = {i / size[N], 0, i % size[N]};
            double sum = 0;
            for (; at[K] < size[K]; at[K]++)
                sum += a[position_of(forms[0], s, piece % HEADS, at)] *
                       b[position_of(forms[1], s, piece % HEADS, at)];
            expected.values[position_of(forms[2], s, piece % HEADS, at)] = held_as(t, sum);
        }
    }
    check_kernel(OPERATION(OP_SEGMENT_MATMUL, 5, rows, turn_a, turn_b), x, expected);
    free(a);
    free(b);
    samples_free(x, COUNT_OF(x));
}

static void products_match_a_loop(void **state) {
    (void)state;
    static const product_case cases[] = {
        {{{2, 0, 3, 1, 2}, {3, 2, 0, 1, 2}, {2, 3, 2, 1, 0}}, {2, 3, 2}},
        {{{100, 1, 7, 0, 3}, {1, 1, 1, 1, 1}, {5, 140, 17, 2, 3}}, {1, 9, 1}},
        {{{13, 1, 7, 0, 3}, {200, 1, 17, 2, 0}, {1, 1, 1, 1, 1}}, {1, 1, 16}},
        {{{1, 1, 1, 1, 1}, {400, 1, 0, 9, 30}, {1, 1, 1, 1, 1}}, {7, 1, 3}},
        {{{20, 1, 3, 9, 1}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}}, {5, 20, 1}},
        {{{0, 0, 0, 2, 0}, {0, 0, 5, 0, 0}, {0, 4, 0, 3, 0}}, {1, 2, 1}},
    };
    rng r = {1};
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int turns = 0; turns < 4; turns++)
            check_product(&r, &cases[i], turns == i % 4 ? RUSH_F64 : RUSH_F32, turns & 1,
                          turns & 2);
    for (dtype t = RUSH_BOOL + 1; (int)t < DTYPE_COUNT; t++)
        check_product(&r, &cases[0], t, t & 1, t & 2);
}

static void sizes_that_do_not_make_the_rows_fail_the_run(void **state) {
    (void)state;
    static const double wrong[][2] = {{2, 2}, {1, 1}, {-1, 4}, {0x1p62, 1}};
    for (int i = 0; i < COUNT_OF(wrong); i++) {
        sample x[] = {sample_zeros(RUSH_F32, SHAPE(12, 1, 1, 1), PLACE_DENSE),
                      sample_zeros(RUSH_F32, SHAPE(8, 1, 1, 1), PLACE_DENSE),
                      sample_from(RUSH_I64, SHAPE(2), wrong[i]),
                      sample_from(RUSH_I64, SHAPE(2), (double[]){4, 4}),
                      sample_from(RUSH_I64, SHAPE(2), (double[]){1, 1})};
        check_kernel_fails(OPERATION(OP_SEGMENT_MATMUL, 5, 3, 0, 0), x, RUSH_INDEX_ERROR, "rows");
        samples_free(x, COUNT_OF(x));
    }
}

static void three_orders_of_a_product_match_finite_differences(void **state) {
    (void)state;
    for (int turns = 0; turns < 4; turns++) {
        char source[512];
        (void)snprintf(source, sizeof source,
                       "%%a = input f64[8, 2, %s]\n%%b = input f64[10, 2, %s]\n"
                       "%%m = constant i64[3] [2, 0, 1]\n%%k = constant i64[3] [3, 1, 2]\n"
                       "%%n = constant i64[3] [1, 1, 3]\n"
                       "%%y = segment_matmul(%%a, %%b, %%m, %%k, %%n; 5, %d, %d)\n"
                       "%%z = sin(%%y)\noutput %%z\n",
                       turns & 1 ? "2, 1" : "1, 2", turns & 2 ? "3, 2" : "2, 3", turns & 1,
                       turns >> 1);
        check_derivatives(source, 3);
    }
}

typedef struct attention_case {
    double queries[SEGMENTS + 1], keys[SEGMENTS + 1]; /* offsets */
    int64_t heads, groups, depth, width;
    bool causal, drops;
    int64_t mask_heads; /* 0 for no mask */
    dtype mask;
} attention_case;

static const double scale = 0.375;

static const attention_case attentions[] = {
    {{0, 3, 3, 4, 17, 19}, {0, 3, 3, 4, 17, 19}, 2, 2, 8, 8, false, false, 0, RUSH_BOOL},
    {{0, 1, 8, 8, 22, 24}, {0, 9, 9, 12, 32, 33}, 4, 2, 5, 3, false, true, 4, RUSH_F32},
    {{0, 1, 8, 8, 22, 24}, {0, 9, 11, 12, 22, 25}, 3, 1, 4, 17, true, false, 1, RUSH_BOOL},
    {{0, 0, 2, 2, 2, 2}, {0, 3, 3, 3, 3, 3}, 2, 2, 2, 2, false, false, 0, RUSH_BOOL},
    {{0, 2, 272, 273, 273, 274}, {0, 260, 265, 266, 266, 270}, 2, 1, 3, 2, false, false, 0, 0},
    {{0, 2, 80, 81, 81, 111}, {0, 2, 80, 81, 81, 111}, 2, 2, 4, 4, true, false, 0, RUSH_BOOL},
};

static int64_t pairs_before(const attention_case *c, int segment) {
    double pairs = 0;
    for (int s = 0; s < segment; s++)
        pairs += (c->queries[s + 1] - c->queries[s]) * (c->keys[s + 1] - c->keys[s]);
    return (int64_t)pairs;
}

/* Returns the count of operands. */
static int draw_attention(rng *r, const attention_case *c, sample *x) {
    const int64_t keys = (int64_t)c->keys[SEGMENTS];
    const int64_t shapes[][3] = {{(int64_t)c->queries[SEGMENTS], c->heads, c->depth},
                                 {keys, c->groups, c->depth},
                                 {keys, c->groups, c->width}};
    for (int i = 0; i < 3; i++)
        x[i] = sample_random(r, RUSH_F32, 3, shapes[i], any_placement(r), -1, 1);
    x[SEGMENT_QUERY_OFFSETS] = sample_from(RUSH_I64, SHAPE(SEGMENTS + 1), c->queries);
    x[SEGMENT_KEY_OFFSETS] = sample_from(RUSH_I64, SHAPE(SEGMENTS + 1), c->keys);
    const int64_t pairs = pairs_before(c, SEGMENTS);
    int count = SEGMENT_MASK;
    if (c->mask_heads)
        x[count++] = sample_random(r, c->mask, SHAPE(pairs, c->mask_heads), any_placement(r), 0, 1);
    if (c->drops)
        x[count++] = sample_random(r, RUSH_BOOL, SHAPE(pairs, c->heads), any_placement(r), 0, 1);
    return count;
}

static void attend_by_loop(const attention_case *c, const sample *x, int s, int64_t query,
                           int64_t head, double *y) {
    const int64_t keys = (int64_t)(c->keys[s + 1] - c->keys[s]);
    const int64_t row = ((int64_t)c->queries[s] + query) * c->heads + head;
    double sum = 0;
    for (int64_t key = 0; key < keys && !(c->causal && key > query); key++) {
        const int64_t own = ((int64_t)c->keys[s] + key) * c->groups + head / (c->heads / c->groups);
        const int64_t pair = pairs_before(c, s) + query * keys + key;
        double score = 0;
        for (int64_t d = 0; d < c->depth; d++)
            score += sample_get(&x[0], row * c->depth + d) * sample_get(&x[1], own * c->depth + d);
        double weight = exp(scale * score);
        if (c->mask_heads) {
            double mask = sample_get(&x[SEGMENT_MASK], pair * c->mask_heads + head % c->mask_heads);
            weight *= c->mask == RUSH_BOOL ? mask : exp(mask);
        }
        sum += weight;
        weight *= c->drops ? sample_get(&x[SEGMENT_KEPT], pair * c->heads + head) : 1;
        for (int64_t e = 0; e < c->width; e++)
            y[row * c->width + e] += weight * sample_get(&x[2], own * c->width + e);
    }
    for (int64_t e = 0; sum > 0 && e < c->width; e++)
        y[row * c->width + e] /= sum;
}

/* The kernel, or with `spelt` its spelling in f64, and then so many orders of gradients. The output
 * holds all those of the last order. */
static graph *attention_graph(const attention_case *c, const sample *x, int count, bool spelt,
                              int order) {
    graph *g = graph_create(NULL);
    value operands[SEGMENT_KEPT + 1];
    value floats[SEGMENT_KEPT + 1];
    int float_count = 0;
    for (int i = 0; i < count; i++) {
        operands[i] = add_sample(g, &x[i]);
        if (operands[i]->type.dtype != RUSH_F32)
            continue;
        operands[i] = emit_cast(g, operands[i], spelt ? RUSH_F64 : RUSH_F32);
        floats[float_count++] = operands[i];
    }
    if (memcmp(x[SEGMENT_QUERY_OFFSETS].tensor.data, x[SEGMENT_KEY_OFFSETS].tensor.data,
               (SEGMENTS + 1) * sizeof(int64_t)) == 0)
        operands[SEGMENT_KEY_OFFSETS] = operands[SEGMENT_QUERY_OFFSETS];
    const dim attrs[] = {c->causal, pairs_before(c, SEGMENTS)};
    const operation what = {OP_SEGMENT_ATTENTION, count, 2, operands, attrs, {scale}, {0}};
    value y = emit_kernel(g, &what, spell_segment_attention);
    for (int done = 0; done < order; done++) {
        value seed = emit_unary(g, OP_COS, y);
        value parts[SEGMENT_KEPT + 1];
        assert_ok(graph_gradients(g, &y, &seed, 1, floats, float_count, parts));
        for (int i = 0; i < float_count; i++) {
            const dim length = size_product(g, parts[i]->type.shape, parts[i]->type.rank);
            parts[i] = emit_reshape(g, parts[i], 1, &length);
        }
        y = emit_concat(g, parts, float_count, 0);
    }
    graph_output(g, y);
    assert_ok(graph_take_error(g));
    return g;
}

static void attention_and_its_spelling_match_a_loop(void **state) {
    (void)state;
    rng r = {2};
    for (int i = 0; i < 2 * COUNT_OF(attentions); i++) {
        const attention_case *c = &attentions[i / 2];
        sample x[SEGMENT_KEPT + 1];
        const int count = draw_attention(&r, c, x);
        answer expected = answer_new((int64_t)c->queries[SEGMENTS] * c->heads * c->width);
        expected.absolute = i % 2 ? 1e-13 : 2e-6;
        for (int s = 0; s < SEGMENTS; s++)
            for (int64_t k = 0; k < (int64_t)(c->queries[s + 1] - c->queries[s]) * c->heads; k++)
                attend_by_loop(c, x, s, k / c->heads, k % c->heads, expected.values);
        graph *g = attention_graph(c, x, count, i % 2, 0);
        check_graph("attention", g, x, expected);
        graph_destroy(g);
        samples_free(x, count);
    }
}

static void two_orders_of_the_kernel_match_the_spelling(void **state) {
    (void)state;
    rng r = {3};
    for (int i = 0; i < COUNT_OF(attentions); i++) {
        sample x[SEGMENT_KEPT + 1];
        const int count = draw_attention(&r, &attentions[i], x);
        for (int order = 1; order <= (i < 4 ? 2 : 1); order++) {
            graph *spelling = attention_graph(&attentions[i], x, count, true, order);
            sample wanted;
            assert_ok(run_graph(best_backend(), 1, spelling, x, &wanted));
            answer expected = answer_new(sample_count(&wanted));
            expected.absolute = expected.relative = 2e-5;
            for (int64_t k = 0; k < expected.count; k++)
                expected.values[k] = sample_get(&wanted, k);
            graph *kernel = attention_graph(&attentions[i], x, count, false, order);
            check_graph("attention's gradient", kernel, x, expected);
            sample_free(&wanted);
            graph_destroy(spelling);
            graph_destroy(kernel);
        }
        samples_free(x, count);
    }
}

static void a_wrong_count_of_pairs_fails_the_run(void **state) {
    (void)state;
    rng r = {4};
    sample x[SEGMENT_KEPT + 1];
    const int count = draw_attention(&r, &attentions[0], x);
    const int64_t pairs = pairs_before(&attentions[0], SEGMENTS);
    const dim wrong[] = {0, pairs - 1, pairs + 1};
    for (int i = 0; i < COUNT_OF(wrong); i++)
        check_kernel_fails(OPERATION(OP_SEGMENT_ATTENTION, count, 0, wrong[i]), x, RUSH_INDEX_ERROR,
                           "pairs of a query and a key");
    sample_set(&x[SEGMENT_KEY_OFFSETS], 2, 100);
    check_kernel_fails(OPERATION(OP_SEGMENT_ATTENTION, count, 0, pairs), x, RUSH_INDEX_ERROR,
                       "offsets must rise");
    samples_free(x, count);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_match_a_loop),
        cmocka_unit_test(sizes_that_do_not_make_the_rows_fail_the_run),
        cmocka_unit_test(three_orders_of_a_product_match_finite_differences),
        cmocka_unit_test(attention_and_its_spelling_match_a_loop),
        cmocka_unit_test(two_orders_of_the_kernel_match_the_spelling),
        cmocka_unit_test(a_wrong_count_of_pairs_fails_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
