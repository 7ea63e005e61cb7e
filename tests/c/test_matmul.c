/* Matmul against a float64 loop, by every route that its right operand can take. */
#include "dense_support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct matmul_case {
    int64_t rows, depth, columns;
    dtype dtype;
    placement left, right;
    bool by_columns; /* the right operand is a transposed [N, K], as in a linear layer */
    const char *chain;
    int threads;
} matmul_case;

/* The row-major index of an operand's matrix for matrix `index` of the result. */
static int64_t matrix_index(const layout *operand, const layout *result, int64_t index) {
    int64_t found = 0;
    int64_t scale = 1;
    for (int back = 3; back <= operand->rank; back++) {
        int64_t size = operand->shape[operand->rank - back];
        found += index % result->shape[result->rank - back] % size * scale;
        index /= result->shape[result->rank - back];
        scale *= size;
    }
    return found;
}

static layout result_layout(const layout *a, const layout *b) {
    layout result = a->rank > b->rank ? *a : *b;
    const layout *shorter = a->rank > b->rank ? b : a;
    for (int back = 3; back <= shorter->rank; back++)
        if (result.shape[result.rank - back] == 1)
            result.shape[result.rank - back] = shorter->shape[shorter->rank - back];
    result.shape[result.rank - 2] = a->shape[a->rank - 2];
    result.shape[result.rank - 1] = b->shape[b->rank - 1];
    return result;
}

static double *multiply(const sample *left, const sample *right, const layout *result) {
    const layout *l = &left->tensor.layout;
    const int64_t depth = l->shape[l->rank - 1];
    const int64_t rows = result->shape[result->rank - 2];
    const int64_t columns = result->shape[result->rank - 1];
    double *a = sample_doubles(left);
    double *b = sample_doubles(right);
    double *c = calloc((size_t)layout_count(result) + 1, sizeof *c);
    assert_non_null(c);
    for (int64_t row = 0; row * columns < layout_count(result); row++) {
        const double *x = a + (matrix_index(l, result, row / rows) * rows + row % rows) * depth;
        const double *y =
            b + matrix_index(&right->tensor.layout, result, row / rows) * depth * columns;
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < columns; j++)
                c[row * columns + j] += x[k] * y[k * columns + j];
    }
    free(a);
    free(b);
    return c;
}

/* Frees the operands. */
static void check_operands(rng *r, sample left, sample right, const char *chain, int threads) {
    const layout *a = &left.tensor.layout;
    const layout *b = &right.tensor.layout;
    const layout result = result_layout(a, b);
    double *sums = multiply(&left, &right, &result);
    for (int64_t i = 0; !dtype_is_float(a->dtype) && i < layout_count(&result); i++) {
        int64_t wrapped = 0;
        element_from_int(&wrapped, a->dtype, (int64_t)sums[i]);
        sums[i] = element_as_double(&wrapped, a->dtype);
    }
    char label[128];
    snprintf(label, sizeof label, "%s, rank %d, %ld x %ld x %ld, right strides %ld and %ld",
             dtype_name(a->dtype), result.rank, (long)a->shape[a->rank - 2],
             (long)a->shape[a->rank - 1], (long)b->shape[b->rank - 1],
             (long)b->strides[b->rank - 2], (long)b->strides[b->rank - 1]);
    check_dense(r, &(dense_check){.label = label,
                                  .what = {.op = OP_MATMUL},
                                  .left = left,
                                  .right = right,
                                  .sums = sums,
                                  .rank = result.rank,
                                  .shape = result.shape,
                                  .channel_axis = result.rank - 1,
                                  .chain = chain,
                                  .tolerance = sum_tolerance(a->dtype, a->shape[a->rank - 1]),
                                  .threads = threads});
    free(sums);
    sample_free(&left);
    sample_free(&right);
}

static void check_case(rng *r, matmul_case c) {
    const double high = dtype_is_float(c.dtype) ? 1 : 100;
    const double low = c.dtype == RUSH_U8 ? 0 : -high;
    sample left = sample_random(r, c.dtype, SHAPE(c.rows, c.depth), c.left, low, high);
    const int64_t shape[2] = {c.by_columns ? c.columns : c.depth,
                              c.by_columns ? c.depth : c.columns};
    sample right = sample_random(r, c.dtype, 2, shape, c.right, low, high);
    if (c.by_columns)
        swap_axes(&right, 0, 1);
    check_operands(r, left, right, c.chain, c.threads);
}

static void check_sizes(rng *r, int64_t rows, int64_t depth, int64_t columns, const char *chain) {
    for (int by_columns = 0; by_columns < 2; by_columns++)
        check_case(r, (matmul_case){rows, depth, columns, RUSH_F32, PLACE_UNALIGNED,
                                    PLACE_UNALIGNED, by_columns, chain, (int)rng_int(r, 1, 3)});
}

static void every_tile_height_and_width(void **state) {
    (void)state;
    static const int64_t columns[] = {1,  3,  4,  5,  8,  9,  15, 16, 17,
                                      32, 33, 48, 49, 63, 64, 65, 130};
    rng r = {1};
    for (int64_t rows = 1; rows <= 13; rows++)
        for (int j = 0; j < COUNT_OF(columns); j++)
            check_sizes(&r, rows, rng_int(&r, 1, 50), columns[j], NULL);
}

static void depths_around_the_unrolling_and_the_blocks(void **state) {
    (void)state;
    static const int64_t depths[] = {1,   2,   3,   4,   5,   15,  16,  17,  31,  32,  33,  64,
                                     127, 128, 129, 255, 257, 383, 384, 385, 767, 768, 769, 1600};
    static const int64_t rows[] = {1, 2, 7, 33};
    rng r = {2};
    for (int i = 0; i < COUNT_OF(rows); i++)
        for (int k = 0; k < COUNT_OF(depths); k++)
            check_sizes(&r, rows[i], depths[k], k % 2 ? 67 : 80, "bz");
}

static void results_of_many_blocks(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {
        {197, 20, 210}, {199, 9, 400}, {258, 33, 70},  {259, 400, 17}, {700, 16, 24},
        {1, 300, 1100}, {5, 70, 1001}, {30, 140, 530}, {600, 100, 1},  {300, 70, 2},
        {40, 320, 70},  {41, 330, 70}, {12, 100, 300}, {13, 900, 300}, {70, 400, 330}};
    rng r = {3};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        check_sizes(&r, shapes[i][0], shapes[i][1], shapes[i][2], "brt");
}

static void chains_apply_once_and_in_order(void **state) {
    (void)state;
    static const char *const chains[] = {"b",   "s",  "r",   "z",   "6",  "bsbrz6",
                                         "sb",  "rb", "zb",  "6z",  "bt", "btr",
                                         "bza", "ba", "bbb", "rrs", "t"};
    rng r = {4};
    for (int i = 0; i < COUNT_OF(chains); i++) {
        check_sizes(&r, 3, 40, 75, chains[i]);
        check_sizes(&r, 14, 800, 75, chains[i]);
    }
}

static void operands_with_any_strides(void **state) {
    (void)state;
    rng r = {5};
    for (int i = 0; i < PLACE_COUNT * PLACE_COUNT; i++)
        for (int64_t rows = 2; rows < 50; rows += 37)
            check_case(&r, (matmul_case){rows, 150, 70, RUSH_F32, (placement)(i % PLACE_COUNT),
                                         (placement)(i / PLACE_COUNT), false, "b", 2});
}

/* Random, and stored with its last two axes the other way round. */
static sample transposed_sample(rng *r, dtype t, int64_t batch, int64_t rows, int64_t columns) {
    sample s = sample_random(r, t, SHAPE(batch, columns, rows), PLACE_UNALIGNED, -1, 1);
    swap_axes(&s, 1, 2);
    return s;
}

static void a_transposed_left_operand_as_in_a_weights_gradient(void **state) {
    (void)state;
    static const int64_t shapes[][4] = {{1, 2, 2, 1},     {1, 7, 9, 5},      {1, 16, 16, 16},
                                        {1, 17, 33, 70},  {3, 23, 40, 9},    {1, 199, 70, 400},
                                        {1, 420, 31, 40}, {1, 30, 800, 130}, {2, 64, 1600, 2}};
    rng r = {11};
    for (int i = 0; i < 3 * COUNT_OF(shapes); i++) {
        const int64_t *s = shapes[i / 3];
        const dtype t = i % 3 == 2 ? RUSH_BF16 : RUSH_F32;
        sample left = transposed_sample(&r, t, s[0], s[1], s[2]);
        sample right = i % 3 == 1
                           ? transposed_sample(&r, t, 1, s[2], s[3])
                           : sample_random(&r, t, SHAPE(s[0], s[2], s[3]), PLACE_DENSE, -1, 1);
        check_operands(&r, left, right, t == RUSH_F32 ? "rt" : NULL, (int)rng_int(&r, 1, 3));
    }
}

static void a_deep_and_narrow_product_is_summed_from_slices_of_its_depth(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{2, 768, 1}, {9, 1543, 17}, {40, 3100, 33}};
    static const char *const chains[] = {NULL, "b", "rt"};
    rng r = {12};
    for (int i = 0; i < 3 * COUNT_OF(shapes); i++) {
        const int64_t *s = shapes[i / 3];
        sample left = transposed_sample(&r, RUSH_F32, 1, s[0], s[1]);
        sample right = sample_random(&r, RUSH_F32, SHAPE(1, s[1], s[2]), i % PLACE_COUNT, -1, 1);
        check_operands(&r, left, right, chains[i % 3], (int)rng_int(&r, 1, 3));
    }
}

static void a_few_rows_stream_a_large_matrix(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{1, 384, 256}, {1, 1543, 67}, {1, 3, 33000}, {2, 67, 1543},
                                        {3, 401, 250}, {4, 200, 515}, {5, 770, 131}, {6, 131, 770},
                                        {7, 320, 320}, {8, 65, 4200}, {1, 6208, 70}, {1, 20, 6208}};
    static const char *const chains[] = {NULL, "bt", "br"};
    rng r = {13};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        check_sizes(&r, shapes[i][0], shapes[i][1], shapes[i][2], chains[i % 3]);
}

static void some_tens_of_rows_read_a_linear_layer_in_place(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{13, 131, 80},  {16, 64, 288},  {17, 801, 48},
                                        {33, 150, 208}, {48, 200, 240}, {64, 260, 304}};
    static const char *const chains[] = {NULL, "brt", "bsbrz6"};
    rng r = {14};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++) {
        const int64_t *s = shapes[i / 2];
        check_case(&r, (matmul_case){s[0], s[1], s[2], RUSH_F32, PLACE_UNALIGNED, PLACE_UNALIGNED,
                                     true, chains[i % 3], i % 2 ? 5 : 1});
    }
}

/* Keeps one row of the first matrix in `every`, in runs of `run`, and gives the rest zeros of
 * either sign. Some that are kept are zeros but for one element. */
static void zero_rows(rng *r, const sample *s, int64_t every, int64_t run) {
    const int64_t *shape = s->tensor.layout.shape;
    for (int64_t row = 0; row < shape[1]; row++) {
        const bool kept = row / run % every == 1;
        const int64_t lone = kept ? rng_int(r, 0, shape[2] - 1) : -1;
        for (int64_t j = 0; (!kept || row % 5 == 0) && j < shape[2]; j++)
            sample_set(s, row * shape[2] + j, j == lone ? 0.5 : j % 2 ? 0.0 : -0.0);
    }
}

static void rows_of_zeros_change_nothing_and_still_spread_nan(void **state) {
    (void)state;
    /* The tokens, the features on either side, and the pattern of zeros. */
    static const int64_t cases[][5] = {{64, 64, 128, 1, 1},   {70, 67, 131, 2, 1},
                                       {210, 64, 200, 3, 20}, {400, 65, 130, 50, 1},
                                       {66, 800, 129, 2, 9},  {1600, 7, 128, 2, 700}};
    rng r = {12};
    for (int i = 0; i < 4 * COUNT_OF(cases); i++) {
        const int64_t *c = cases[i / 4];
        const bool transposed = i % 2;
        sample left = sample_random(&r, RUSH_F32, SHAPE(1, c[0], c[1]), PLACE_UNALIGNED, -1, 1);
        zero_rows(&r, &left, c[3], c[4]);
        if (transposed)
            swap_axes(&left, 1, 2);
        sample right = sample_random(&r, RUSH_F32, SHAPE(c[!transposed], c[2]), PLACE_DENSE, -1, 1);
        if (i / 2 % 2)
            sample_set(&right, sample_count(&right) - 1 - 2 * c[2], i % 8 < 4 ? NAN : INFINITY);
        check_operands(&r, left, right, i % 3 ? "brt" : NULL, (int)rng_int(&r, 1, 3));
    }
}

/* A thread skips the zeros, then may not for one block of columns, and then skips them again. */
static void blocks_side_by_side_each_decide_whether_to_skip_zeros(void **state) {
    (void)state;
    rng r = {13};
    for (int transposed = 0; transposed < 2; transposed++) {
        sample left = sample_random(&r, RUSH_F32, SHAPE(1, 64, 64), PLACE_DENSE, -1, 1);
        zero_rows(&r, &left, 4, 1);
        if (transposed)
            swap_axes(&left, 1, 2);
        sample right = sample_random(&r, RUSH_F32, SHAPE(64, 1600), PLACE_DENSE, -1, 1);
        sample_set(&right, 700, NAN);
        check_operands(&r, left, right, NULL, 1);
    }
}

static void batches_broadcast(void **state) {
    (void)state;
    static const int64_t batches[][4] = {{2, 3, 2, 3}, {2, 3, 1, 1}, {1, 1, 2, 3}, {2, 1, 1, 3},
                                         {2, 3, 2, 1}, {2, 3, 1, 3}, {9, 7, 9, 7}};
    rng r = {6};
    for (int i = 0; i < COUNT_OF(batches); i++) {
        const int64_t *b = batches[i];
        for (int place = 0; place < PLACE_COUNT; place++) {
            dtype t = place == PLACE_UNALIGNED ? RUSH_F64 : RUSH_F32;
            int64_t rows = place == i % PLACE_COUNT ? 1 : 11;
            sample left =
                sample_random(&r, t, SHAPE(b[0], b[1], rows, 21), (placement)place, -1, 1);
            sample right = sample_random(&r, t, SHAPE(b[2], b[3], 21, 19), PLACE_DENSE, -1, 1);
            check_operands(&r, left, right, "brt", 1 + i % 3);
        }
    }
    sample left = sample_random(&r, RUSH_F32, SHAPE(5, 9), PLACE_DENSE, -1, 1);
    sample right = sample_random(&r, RUSH_F32, SHAPE(4, 9, 6), PLACE_DENSE, -1, 1);
    check_operands(&r, left, right, "r", 1);
}

static void every_dtype(void **state) {
    (void)state;
    rng r = {7};
    for (int t = RUSH_U8; t < DTYPE_COUNT; t++) {
        check_case(&r,
                   (matmul_case){3, 5, 2, (dtype)t, PLACE_STRIDED, PLACE_DENSE, false, NULL, 1});
        check_case(&r,
                   (matmul_case){33, 131, 129, (dtype)t, PLACE_DENSE, PLACE_DENSE, true, NULL, 3});
        check_case(&r, (matmul_case){3, 0, 2, (dtype)t, PLACE_DENSE, PLACE_DENSE, true, NULL, 1});
    }
}

static void an_empty_sum_is_zero_and_is_finished(void **state) {
    (void)state;
    rng r = {8};
    check_sizes(&r, 1, 0, 1, "b");
    check_sizes(&r, 40, 0, 70, "brt");
    check_sizes(&r, 0, 5, 7, "b");
    check_sizes(&r, 5, 7, 0, NULL);
}

static void nan_and_infinity_pass_through_a_clamp(void **state) {
    (void)state;
    rng r = {9};
    for (int64_t rows = 3; rows < 40; rows += 30) {
        sample left = sample_random(&r, RUSH_F32, SHAPE(rows, 21), PLACE_DENSE, -1, 1);
        sample right = sample_random(&r, RUSH_F32, SHAPE(21, 70), PLACE_PERMUTED, -1, 1);
        sample_set(&left, 20, NAN);
        sample_set(&left, 21, INFINITY);
        sample_set(&right, 69, -INFINITY);
        check_operands(&r, left, right, rows == 3 ? "bz" : "z6", 1);
    }
}

/* The second program needs the plain bytes, which only the first one's panels still hold. */
static void packed_weights_give_their_bytes_back(void **state) {
    (void)state;
    rng r = {10};
    for (int by_columns = 0; by_columns < 2; by_columns++) {
        FOR_EACH_BACKEND(be) {
            constant c = {.layout = layout_dense(RUSH_F32, SHAPE(37, 70),
                                                 by_columns ? (const uint8_t[]){1, 0} : NULL)};
            sample plain = sample_random(&r, RUSH_F32, SHAPE(37 * 70), PLACE_DENSE, -1, 1);
            assert_ok(blob_borrow(plain.tensor.data, sizeof(float) * 37 * 70, &c.blob));
            graph *g = graph_create(NULL);
            value operands[2] = {graph_input(g, (type){RUSH_F32, SHAPE(2, 37)}, "x"),
                                 graph_constant(g, &c)};
            operation what = {.op = OP_MATMUL, .operand_count = 2, .operands = operands};
            graph_output(g, graph_emit(g, &what));
            program *p = NULL;
            assert_ok(program_create(g, be, &p));
            assert_ok(blob_settle(c.blob));

            const size_t packed_bytes = data_bytes_in_use();
            assert_ok(blob_pin(c.blob));
            assert_true(data_bytes_in_use() > packed_bytes);
            assert_memory_equal(blob_data(c.blob), plain.tensor.data, blob_size(c.blob));
            blob_unpin(c.blob);
            program_destroy(p);
            graph_destroy(g);
            blob_release(c.blob);
            sample_free(&plain);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tile_height_and_width),
        cmocka_unit_test(depths_around_the_unrolling_and_the_blocks),
        cmocka_unit_test(results_of_many_blocks),
        cmocka_unit_test(chains_apply_once_and_in_order),
        cmocka_unit_test(operands_with_any_strides),
        cmocka_unit_test(a_transposed_left_operand_as_in_a_weights_gradient),
        cmocka_unit_test(a_deep_and_narrow_product_is_summed_from_slices_of_its_depth),
        cmocka_unit_test(a_few_rows_stream_a_large_matrix),
        cmocka_unit_test(some_tens_of_rows_read_a_linear_layer_in_place),
        cmocka_unit_test(rows_of_zeros_change_nothing_and_still_spread_nan),
        cmocka_unit_test(blocks_side_by_side_each_decide_whether_to_skip_zeros),
        cmocka_unit_test(batches_broadcast),
        cmocka_unit_test(every_dtype),
        cmocka_unit_test(an_empty_sum_is_zero_and_is_finished),
        cmocka_unit_test(nan_and_infinity_pass_through_a_clamp),
        cmocka_unit_test(packed_weights_give_their_bytes_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
