/* Products with f16, bf16 and i8 weights against float64 loops, on every tile that can run here. */
#include "batch_oracle.h"
#include "dense_support.h"
#include "derivative_check.h"
#include "outline.h"

#include "base/half.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const dtype narrow_dtypes[] = {RUSH_F16, RUSH_BF16, RUSH_I8};

enum { KINDS = 3, TOP_LEVEL = 255 };

/* Fills the rows of `x` at random, and gives what the tile for `t` should round them to. For i8
 * each row has a grid of its own, and its values lie well within half a level of one. */
static double *fill_left(rng *r, const sample *x, dtype t, int64_t depth) {
    double *rounded = calloc((size_t)sample_count(x) + 1, sizeof *rounded);
    assert_non_null(rounded);
    for (int64_t start = 0; start < sample_count(x); start += depth) {
        const double scale = (double)rng_int(r, 1, 8) / 2048;
        const int64_t zero = depth > 1 ? rng_int(r, 0, TOP_LEVEL) : 0;
        const int64_t top = rng_int(r, 0, depth - 1);
        for (int64_t k = 0, i = start; k < depth; k++, i++) {
            if (t != RUSH_I8) {
                const float drawn = (float)rng_real(r, -1, 1);
                sample_set(x, i, drawn);
                rounded[i] = t == RUSH_BF16 ? float_from_bf16(bf16_from_float(drawn)) : drawn;
                continue;
            }
            const bool is_end = k == top || k == (top + 1) % depth;
            const int64_t level = is_end ? (k == top) * TOP_LEVEL : rng_int(r, 1, TOP_LEVEL - 1);
            rounded[i] = (double)(level - zero) * scale;
            sample_set(x, i, rounded[i] + (is_end ? 0 : rng_real(r, -0.4, 0.4) * scale));
        }
    }
    return rounded;
}

static sample random_weights(rng *r, dtype t, int rank, const int64_t *shape, placement place) {
    return sample_random(r, t, rank, shape, place, t == RUSH_I8 ? -128 : -1,
                         t == RUSH_I8 ? 127 : 1);
}

/* Far less than one product's error would be, were an element rounded wrongly. */
static double tolerance_for(dtype t, int64_t depth) {
    return t == RUSH_I8 ? 2e-5 * (8 + sqrt((double)depth)) : sum_tolerance(RUSH_F32, depth);
}

typedef struct narrow_case {
    dtype dtype;
    int64_t rows, depth, columns;
    bool by_columns; /* the weights are a transposed [N, K], as in a linear layer */
    const char *chain;
    placement left, right;
    int64_t batch, right_batch; /* 0 stands for 1 */
} narrow_case;

static void check_case(rng *r, narrow_case c) {
    const int64_t batch = c.batch ? c.batch : 1;
    const int64_t matrices = c.right_batch ? c.right_batch : 1;
    sample left = sample_zeros(RUSH_F32, SHAPE(batch, c.rows, c.depth), c.left);
    double *a = fill_left(r, &left, c.dtype, c.depth);
    sample right = random_weights(
        r, c.dtype,
        SHAPE(matrices, c.by_columns ? c.columns : c.depth, c.by_columns ? c.depth : c.columns),
        c.right);
    if (c.by_columns)
        swap_axes(&right, 1, 2);
    double *b = sample_doubles(&right);
    double *sums = calloc((size_t)(batch * c.rows * c.columns) + 1, sizeof *sums);
    assert_non_null(sums);
    for (int64_t row = 0; row < batch * c.rows; row++) {
        const double *matrix = b + row / c.rows % matrices * c.depth * c.columns;
        for (int64_t i = 0; i < c.depth * c.columns; i++)
            sums[row * c.columns + i % c.columns] += a[row * c.depth + i / c.columns] * matrix[i];
    }
    char label[96];
    snprintf(label, sizeof label, "%s by %s, %ld x %ld x %ld", dtype_name(c.dtype),
             c.by_columns ? "columns" : "rows", (long)c.rows, (long)c.depth, (long)c.columns);
    check_dense(r, &(dense_check){.label = label,
                                  .what = {.op = OP_MATMUL},
                                  .left = left,
                                  .right = right,
                                  .sums = sums,
                                  .rank = 3,
                                  .shape = (const int64_t[]){batch, c.rows, c.columns},
                                  .channel_axis = 2,
                                  .chain = c.chain,
                                  .tolerance = tolerance_for(c.dtype, c.depth),
                                  .threads = (int)rng_int(r, 1, 3)});
    free(a);
    free(b);
    free(sums);
    sample_free(&left);
    sample_free(&right);
}

static void check_sizes(rng *r, const int64_t *s, const char *chain) {
    for (int i = 0; i < 2 * KINDS; i++)
        check_case(r, (narrow_case){narrow_dtypes[i / 2], s[0], s[1], s[2], i % 2, chain,
                                    PLACE_UNALIGNED, PLACE_UNALIGNED, 0, 0});
}

static void every_tile_height_and_ragged_widths(void **state) {
    (void)state;
    static const int64_t rows[] = {1, 2, 3, 4, 5, 6, 7, 11, 13, 16, 17, 32, 33, 49};
    static const int64_t columns[] = {1, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130};
    rng r = {1};
    for (int i = 0; i < 3 * COUNT_OF(rows); i++)
        check_sizes(&r, (int64_t[]){rows[i / 3], rng_int(&r, 1, 70), columns[i * 4 % 13]}, NULL);
}

static void depths_around_words_registers_and_pieces(void **state) {
    (void)state;
    static const int64_t depths[] = {0, 1, 2, 3, 4, 5, 31, 32, 33, 63, 64, 65, 515, 769, 1541};
    rng r = {2};
    for (int k = 0; k < COUNT_OF(depths); k++) {
        check_sizes(&r, (int64_t[]){1, depths[k], 67}, "sb");
        check_sizes(&r, (int64_t[]){depths[k] > 1000 ? 33 : 7, depths[k], k % 2 ? 19 : 64}, "sb");
    }
}

static void many_blocks_round_their_rows_apart_or_together(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {
        {270, 20, 150}, {700, 9, 24}, {1, 300, 700}, {600, 100, 2}, {34, 520, 130}};
    rng r = {3};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        check_sizes(&r, shapes[i], "sbrz");
}

static void chains_apply_once_and_in_order(void **state) {
    (void)state;
    static const char *const chains[] = {"b", "s", "r", "bsbrz6", "sbt", "bza"};
    rng r = {4};
    for (int i = 0; i < COUNT_OF(chains); i++) {
        check_sizes(&r, (int64_t[]){2, 40, 75}, chains[i]);
        check_sizes(&r, (int64_t[]){9, 40, 75}, chains[i]);
    }
}

static void operands_with_any_strides_and_batches(void **state) {
    (void)state;
    rng r = {5};
    for (int i = 0; i < KINDS * PLACE_COUNT * PLACE_COUNT; i++)
        check_case(&r, (narrow_case){narrow_dtypes[i % KINDS], i % 5 ? 9 : 1, 37, 35, i % 2, "b",
                                     (placement)(i / KINDS % PLACE_COUNT),
                                     (placement)(i / KINDS / PLACE_COUNT), 3, i % 7 < 3 ? 3 : 1});
}

/* Runs [rows, depth] x [depth, 1] for weights that all have one value. */
static void check_constant_weights(const sample *x, dtype t, double weight,
                                   const double *expected) {
    const int64_t depth = x->tensor.layout.shape[1];
    sample operands[] = {*x, sample_zeros(t, SHAPE(depth, 1), PLACE_DENSE)};
    for (int64_t k = 0; k < depth; k++)
        sample_set(&operands[1], k, weight);
    FOR_BACKENDS(be, true) {
        sample y;
        assert_ok(
            run_operation(be, 1, &(operation){.op = OP_MATMUL, .operand_count = 2}, operands, &y));
        assert_close(&y, expected, 1e-4, 0, "%s on %s", dtype_name(t), be->name);
        sample_free(&y);
    }
    sample_free(&operands[1]);
}

static void the_largest_products_neither_saturate_nor_overflow(void **state) {
    (void)state;
    static const int64_t depths[] = {1 << 16, (1 << 16) + 4000};
    for (int i = 0; i < COUNT_OF(depths); i++) {
        sample x = sample_zeros(RUSH_F32, SHAPE(2, depths[i]), PLACE_DENSE);
        for (int64_t k = 0; k < 2 * depths[i]; k++)
            sample_set(&x, k, k < depths[i] ? 255 : -255);
        const double sum = 255.0 * 128 * (double)depths[i];
        check_constant_weights(&x, RUSH_I8, -128, (double[]){-sum, sum});
        sample_free(&x);
    }
}

static void a_row_keeps_its_own_range_and_its_own_nan(void **state) {
    (void)state;
    /* Zeros, the widest span, a tiny one, two that are not finite, and both ends rounded outwards.
     */
    const double rows[] = {0, 0,   0, -0x1.54p127, 0x1.54p126, 0,     0x1.fep-100, 0,     0x1p-103,
                           1, NAN, 2, 1,           INFINITY,   -1e30, -101.5,      153.5, 0};
    sample x = sample_from(RUSH_F32, SHAPE(6, 3), rows);
    check_constant_weights(&x, RUSH_I8, 1, (double[]){0, -0x1.54p126, 0x1.0fp-99, NAN, NAN, 51});
    /* f16 weights leave what f16 could not hold as it is. */
    check_constant_weights(&x, RUSH_F16, 1,
                           (double[]){0, -0x1.54p126, 0x1.0fp-99, NAN, INFINITY, 52});
    check_constant_weights(&x, RUSH_BF16, 1,
                           (double[]){0, -0x1.54p126, 0x1.0fp-99, NAN, INFINITY, 52.5});
    sample_free(&x);
}

typedef struct conv_case {
    int64_t inputs, outputs, groups, window, stride, dilation, padding;
} conv_case;

enum { IMAGES = 2, HEIGHT = 6, WIDTH = 7 };

/* Exact in bf16. Each pixel spans the same grid, so no rounding of a window changes a value. */
static sample image_on_a_grid(rng *r, int64_t channels, placement place) {
    sample x = sample_zeros(RUSH_F32, SHAPE(IMAGES, channels, HEIGHT, WIDTH), place);
    for (int64_t i = 0; i < sample_count(&x); i++) {
        const int64_t channel = i / (HEIGHT * WIDTH) % channels;
        const int64_t level = channel < 2 ? channel * TOP_LEVEL : rng_int(r, 0, TOP_LEVEL);
        sample_set(&x, i, (double)(level - 100) / 256);
    }
    return x;
}

static double window_sum(const conv_case *c, const double *planes, const double *filter, int64_t y,
                         int64_t x) {
    double sum = 0;
    for (int64_t i = 0; i < c->inputs * c->window * c->window; i++) {
        const int64_t row = y * c->stride - c->padding + i / c->window % c->window * c->dilation;
        const int64_t column = x * c->stride - c->padding + i % c->window * c->dilation;
        if (row >= 0 && row < HEIGHT && column >= 0 && column < WIDTH)
            sum += filter[i] * planes[(i / c->window / c->window * HEIGHT + row) * WIDTH + column];
    }
    return sum;
}

static void check_conv(rng *r, const conv_case *c, dtype t) {
    const int64_t reach = (c->window - 1) * c->dilation + 1 - 2 * c->padding;
    const int64_t shape[] = {IMAGES, c->groups * c->outputs, (HEIGHT - reach) / c->stride + 1,
                             (WIDTH - reach) / c->stride + 1};
    const int64_t depth = c->inputs * c->window * c->window;
    sample image = image_on_a_grid(r, c->groups * c->inputs, (placement)rng_int(r, 0, 3));
    sample weights = random_weights(r, t, SHAPE(shape[1], c->inputs, c->window, c->window),
                                    (placement)rng_int(r, 0, 3));
    double *x = sample_doubles(&image);
    double *w = sample_doubles(&weights);
    const int64_t pixels = shape[2] * shape[3];
    double *sums = calloc((size_t)(IMAGES * shape[1] * pixels), sizeof *sums);
    assert_non_null(sums);
    for (int64_t i = 0; i < IMAGES * shape[1] * pixels; i++)
        sums[i] =
            window_sum(c, x + i / pixels / c->outputs * c->inputs * HEIGHT * WIDTH,
                       w + i / pixels % shape[1] * depth, i % pixels / shape[3], i % shape[3]);
    const dim attrs[] = {c->groups,  c->stride,  c->stride,  c->dilation, c->dilation,
                         c->padding, c->padding, c->padding, c->padding};
    /* Winograd's method, where f32 runs, is the least exact. */
    check_dense(r, &(dense_check){.label = dtype_name(t),
                                  .what = {.op = OP_CONV, .attr_count = CONV_ATTRS, .attrs = attrs},
                                  .left = image,
                                  .right = weights,
                                  .sums = sums,
                                  .rank = 4,
                                  .shape = shape,
                                  .channel_axis = 1,
                                  .chain = "sbrz",
                                  .tolerance = t == RUSH_I8 ? 1e-2 : 1e-4,
                                  .threads = (int)rng_int(r, 1, 3)});
    free(x);
    free(w);
    free(sums);
    sample_free(&image);
    sample_free(&weights);
}

static void convolutions_on_the_tiles_and_beside_them(void **state) {
    (void)state;
    static const conv_case cases[] = {{17, 62, 1, 1, 1, 1, 0}, {8, 64, 1, 1, 2, 1, 1},
                                      {9, 125, 1, 3, 1, 1, 1}, {33, 64, 1, 3, 2, 1, 1},
                                      {8, 61, 1, 2, 1, 3, 2},  {3, 8, 1, 3, 1, 1, 1},
                                      {1, 1, 12, 3, 1, 1, 1},  {8, 5, 2, 1, 1, 1, 0}};
    rng r = {6};
    for (int i = 0; i < KINDS * COUNT_OF(cases); i++)
        check_conv(&r, &cases[i / KINDS], narrow_dtypes[i % KINDS]);
}

static void check_held_once(rng *r, const backend *be, dtype t, const operation *what, int rank,
                            const int64_t *x_shape, const int64_t *shape, placement place) {
    sample plain = random_weights(r, t, rank, shape, place);
    const size_t bytes = (size_t)sample_count(&plain) * dtype_size(t);
    constant c = {.layout = plain.tensor.layout};
    assert_ok(blob_borrow(plain.tensor.data, bytes, &c.blob));
    graph *g = graph_create(NULL);
    const value operands[] = {graph_input(g, (type){RUSH_F32, rank, x_shape}, NULL),
                              graph_constant(g, &c)};
    operation filled = *what;
    filled.operands = operands;
    value y = graph_emit(g, &filled);
    graph_output(g, y);
    const size_t before = data_bytes_in_use();
    program *p = NULL;
    assert_ok(program_create(g, be, &p));
    assert_ok(blob_settle(c.blob));
    if (be->target.multiplies_narrow(&be->target, y, t))
        assert_in_range(data_bytes_in_use() - before, bytes, bytes * 3 / 2);
    assert_ok(blob_pin(c.blob));
    assert_memory_equal(blob_data(c.blob), plain.tensor.data, bytes);
    blob_unpin(c.blob);
    program_destroy(p);
    graph_destroy(g);
    blob_release(c.blob);
    sample_free(&plain);
}

static void constant_weights_are_held_once_and_can_be_restored(void **state) {
    (void)state;
    const operation matmul = {.op = OP_MATMUL, .operand_count = 2};
    const operation conv = {OP_CONV, 2,  CONV_ATTRS, NULL, (const dim[]){1, 2, 2, 1, 1, 0, 0, 0, 0},
                            {0},     {0}};
    rng r = {7};
    FOR_BACKENDS(be, true) {
        for (int i = 0; i < 2 * KINDS; i++) {
            const placement place = i % 2 ? PLACE_PERMUTED : PLACE_DENSE;
            check_held_once(&r, be, narrow_dtypes[i / 2], &matmul, SHAPE(3, 251),
                            (const int64_t[]){251, 123}, place);
            check_held_once(&r, be, narrow_dtypes[i / 2], &conv, SHAPE(1, 35, 5, 5),
                            (const int64_t[]){123, 35, 3, 3}, place);
        }
    }
}

static void weights_that_no_tile_would_speed_up_are_widened(void **state) {
    (void)state;
    assert_outline(simplify,
                   "%x = input f32[1, 3, 5, 5]\n%w = input f16[4, 3, 3, 3]\n"
                   "%y = conv(%x, %w; 1, 1, 1, 1, 1, 0, 0, 0, 0)\noutput %y",
                   "cast conv");
    assert_outline(simplify,
                   "%x = input f32[9, 20]\n%w = input f16[20, 7]\n%y = matmul(%x, %w)\noutput %y",
                   "matmul");
}

static void gradients_pass_as_if_nothing_were_rounded(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[1, 2]\n%w = input bf16[2, 2]\n"
                           "%q = constant i8[2, 1] [3, -5]\n"
                           "%h = matmul(%x, %w)\n%y = matmul(%h, %q)\noutput %y");
    graph *backward = gradient_graph(g, NULL);
    sample inputs[] = {sample_from(RUSH_F32, SHAPE(1, 2), (double[]){1, 2}),
                       sample_from(RUSH_BF16, SHAPE(2, 2), (double[]){1, 2, 3, 4}),
                       sample_from(RUSH_F32, SHAPE(1, 1), (double[]){0.5})};
    sample gradients[2];
    assert_ok(run_graph(best_backend(), 1, backward, inputs, gradients));
    assert_close(&gradients[0], ((double[]){-3.5, -5.5}), 0, 0, "dx");
    assert_close(&gradients[1], ((double[]){1.5, -2.5, 3, -5}), 0, 0, "dw");
    samples_free(inputs, COUNT_OF(inputs));
    samples_free(gradients, COUNT_OF(gradients));
    graph_destroy(backward);
    graph_destroy(g);
}

static void batches_take_shared_and_batched_narrow_operands(void **state) {
    (void)state;
    static const char *const sources[] = {
        "symbol n\n%x = input f32[n, 5]\n%w = input i8[5, 3]\n%y = matmul(%x, %w)\noutput %y",
        "symbol n\n%w = input f32[2, 5]\n%x = input bf16[5, n]\n%y = matmul(%w, %x)\noutput %y",
        "symbol n\n%x = input f32[2, n]\n%z = input f16[n, 3]\n%y = matmul(%x, %z)\noutput %y",
        ("symbol n min 3\n%x = input f32[1, 2, n, 4]\n%w = input f16[3, 2, 3, 3]\n"
         "%y = conv(%x, %w; 1, 1, 1, 1, 1, 1, 1, 1, 1)\noutput %y")};
    for (int i = 0; i < COUNT_OF(sources); i++)
        assert_int_equal(check_batched_text(sources[i]).notes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tile_height_and_ragged_widths),
        cmocka_unit_test(depths_around_words_registers_and_pieces),
        cmocka_unit_test(many_blocks_round_their_rows_apart_or_together),
        cmocka_unit_test(chains_apply_once_and_in_order),
        cmocka_unit_test(operands_with_any_strides_and_batches),
        cmocka_unit_test(the_largest_products_neither_saturate_nor_overflow),
        cmocka_unit_test(a_row_keeps_its_own_range_and_its_own_nan),
        cmocka_unit_test(convolutions_on_the_tiles_and_beside_them),
        cmocka_unit_test(constant_weights_are_held_once_and_can_be_restored),
        cmocka_unit_test(weights_that_no_tile_would_speed_up_are_widened),
        cmocka_unit_test(gradients_pass_as_if_nothing_were_rounded),
        cmocka_unit_test(batches_take_shared_and_batched_narrow_operands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
