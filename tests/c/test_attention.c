/* Attention against a float64 loop that holds every score. */
#include "dense_support.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

typedef enum mask_kind { MASK_NONE, MASK_BOOL, MASK_ADDED, MASK_LOWEST, MASK_KINDS } mask_kind;

typedef struct attention_case {
    int64_t images, heads, groups, queries, keys, depth, width;
    bool causal;
    mask_kind mask;
    unsigned mask_broadcast; /* bit i is set if the mask's axis i has size 1 */
    double scale;
    dtype dtype;
    placement place;
    bool drops;    /* some weights; it needs a mask */
    bool poisoned; /* one query holds a NaN */
} attention_case;

/* Heads are interleaved in memory, as when they are views of one projection. */
static sample heads_sample(rng *r, const attention_case *c, int64_t heads, int64_t length,
                           int64_t size) {
    sample s = sample_random(r, c->dtype, SHAPE(c->images, length, heads, size), c->place, -1, 1);
    swap_axes(&s, 1, 2);
    return s;
}

/* Drops a third of the scores, then the first half of one row, and all of another. */
static sample mask_sample(rng *r, const attention_case *c) {
    int64_t shape[4] = {c->images, c->heads, c->queries, c->keys};
    for (int axis = 0; axis < 4; axis++)
        if (c->mask_broadcast >> axis & 1U)
            shape[axis] = 1;
    const bool is_bool = c->mask == MASK_BOOL;
    const double dropped = is_bool ? 0 : c->mask == MASK_ADDED ? -INFINITY : -FLT_MAX;
    sample s =
        sample_random(r, is_bool ? RUSH_BOOL : c->dtype, 4, shape, c->place, is_bool ? 1 : -2, 1);
    for (int64_t i = 0; i < sample_count(&s); i++)
        if (rng_int(r, 0, 2) == 0 || i < shape[3] / 2 || i / shape[3] == 1)
            sample_set(&s, i, dropped);
    return s;
}

static double mask_term(const attention_case *c, const layout *l, const double *mask, int64_t row,
                        int64_t key) {
    const int64_t at[4] = {row / c->queries / c->heads, row / c->queries % c->heads,
                           row % c->queries, key};
    int64_t index = 0;
    for (int axis = 0; axis < 4; axis++)
        index = index * l->shape[axis] + at[axis] % l->shape[axis];
    if (c->mask == MASK_BOOL)
        return mask[index] != 0 ? 0 : -INFINITY;
    return mask[index];
}

static int operand_count(const attention_case *c) {
    return 3 + (c->mask != MASK_NONE) + c->drops;
}

static double *attend(const attention_case *c, const sample *operands) {
    double *data[5] = {NULL};
    for (int i = 0; i < operand_count(c); i++)
        data[i] = sample_doubles(&operands[i]);
    const int64_t rows = c->images * c->heads * c->queries;
    double *y = calloc((size_t)(rows * c->width) + 1, sizeof *y);
    double *scores = calloc((size_t)c->keys + 1, sizeof *scores);
    assert_true(y && scores);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t first = row / c->queries / (c->heads / c->groups) * c->keys;
        const int64_t position = row % c->queries;
        const int64_t count = c->causal && position < c->keys ? position + 1 : c->keys;
        double largest = -DBL_MAX;
        for (int64_t s = 0; s < count; s++) {
            scores[s] = 0;
            for (int64_t d = 0; d < c->depth; d++)
                scores[s] += data[0][row * c->depth + d] * data[1][(first + s) * c->depth + d];
            scores[s] *= c->scale;
            if (c->mask)
                scores[s] += mask_term(c, &operands[3].tensor.layout, data[3], row, s);
            largest = fmax(largest, scores[s]);
        }
        double sum = 0;
        for (int64_t s = 0; s < count; s++) {
            scores[s] = exp(scores[s] - largest);
            sum += scores[s];
            scores[s] *= c->drops ? data[4][row * c->keys + s] : 1;
        }
        for (int64_t s = 0; s < count && sum != 0; s++)
            for (int64_t e = 0; e < c->width; e++)
                y[row * c->width + e] += scores[s] / sum * data[2][(first + s) * c->width + e];
    }
    for (int i = 0; i < 5; i++)
        free(data[i]);
    free(scores);
    return y;
}

static void check_case(rng *r, attention_case c) {
    sample operands[5] = {0};
    operands[0] = heads_sample(r, &c, c.heads, c.queries, c.depth);
    operands[1] = heads_sample(r, &c, c.groups, c.keys, c.depth);
    operands[2] = heads_sample(r, &c, c.groups, c.keys, c.width);
    if (c.mask)
        operands[3] = mask_sample(r, &c);
    if (c.drops)
        operands[4] =
            sample_random(r, RUSH_BOOL, SHAPE(c.images, c.heads, c.queries, c.keys), c.place, 0, 1);
    if (c.poisoned)
        sample_set(&operands[0], 0, NAN);
    double *expected = attend(&c, operands);
    const operation what = {.op = OP_ATTENTION,
                            .operand_count = operand_count(&c),
                            .attr_count = 1,
                            .attrs = (const dim[]){c.causal},
                            .reals = {c.scale}};
    const int threads = (int)rng_int(r, 1, 3);
    FOR_EACH_BACKEND(be) {
        sample actual;
        assert_ok(run_operation(be, threads, &what, operands, &actual));
        assert_close(&actual, expected, dtype_epsilon(c.dtype),
                     sum_tolerance(c.dtype, c.depth) * fmax(1, fabs(c.scale)),
                     "%s, %ld queries, %ld keys, sizes %ld and %ld, causal %d, mask %d, %s",
                     dtype_name(c.dtype), (long)c.queries, (long)c.keys, (long)c.depth,
                     (long)c.width, c.causal, (int)c.mask, be->name);
        sample_free(&actual);
    }
    free(expected);
    samples_free(operands, 5);
}

static attention_case plain(int64_t queries, int64_t keys, int64_t depth, int64_t width) {
    return (attention_case){1,
                            1,
                            1,
                            queries,
                            keys,
                            depth,
                            width,
                            .scale = 0.7,
                            .dtype = RUSH_F32,
                            .place = PLACE_UNALIGNED};
}

static attention_case random_case(rng *r) {
    attention_case c = plain(1, 1, 1, 1);
    c.images = rng_int(r, 1, 2);
    c.groups = rng_int(r, 1, 2);
    c.heads = c.groups * rng_int(r, 1, 3);
    c.queries = rng_int(r, 0, 2) ? rng_int(r, 1, 26) : 1;
    c.keys = rng_int(r, 1, 40);
    c.depth = rng_int(r, 1, 20);
    c.width = rng_int(r, 1, 20);
    c.causal = rng_int(r, 0, 2) == 0;
    c.mask = (mask_kind)rng_int(r, 0, MASK_KINDS - 1);
    c.drops = c.mask && rng_int(r, 0, 1);
    c.mask_broadcast = (unsigned)rng_int(r, 0, 15);
    c.place = (placement)rng_int(r, 0, PLACE_COUNT - 1);
    return c;
}

static void any_heads_masks_and_strides(void **state) {
    (void)state;
    rng r = {1};
    for (int i = 0; i < 300; i++)
        check_case(&r, random_case(&r));
}

static void head_sizes_around_a_vector_and_a_panel(void **state) {
    (void)state;
    static const int64_t shapes[] = {1, 7, 8, 16, 17, 32, 48, 63, 64, 65, 80, 128};
    rng r = {2};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        for (int64_t queries = 1; queries <= 13; queries += 3)
            check_case(&r, plain(queries, 70, shapes[COUNT_OF(shapes) - 1 - i], shapes[i]));
}

static void lengths_around_the_blocks(void **state) {
    (void)state;
    static const int64_t lengths[][2] = {{1, 255},  {1, 256},   {2, 257},  {1, 3000}, {13, 513},
                                         {264, 30}, {265, 257}, {530, 70}, {300, 300}};
    rng r = {3};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        for (int mask = 0; mask < MASK_KINDS; mask++) {
            attention_case c = plain(lengths[i][0], lengths[i][1], 5, i % 2 ? 16 : 3);
            c.causal = (i + mask) % 2 == 0;
            c.mask = (mask_kind)mask;
            c.drops = mask == 1 + i % 3;
            check_case(&r, c);
        }
    }
}

static void one_query_for_many_heads_of_a_group(void **state) {
    (void)state;
    rng r = {4};
    attention_case c = plain(1, 300, 32, 32);
    c.groups = 2;
    c.heads = 16;
    c.mask = MASK_BOOL;
    check_case(&r, c);
}

static void scales_of_any_sign_and_size(void **state) {
    (void)state;
    static const double scales[] = {-1.5, 0, 1e-3, 200};
    rng r = {5};
    for (int i = 0; i < COUNT_OF(scales); i++) {
        attention_case c = plain(9, 600, 8, 8);
        c.scale = scales[i];
        check_case(&r, c);
    }
}

static void nan_stays_in_its_row(void **state) {
    (void)state;
    rng r = {6};
    for (int i = 0; i < 4; i++) {
        attention_case c = plain(i % 2 ? 3 : 20, 300, 8, 8);
        c.dtype = i / 2 ? RUSH_F64 : RUSH_F32;
        c.poisoned = true;
        check_case(&r, c);
    }
}

static void every_dtype(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F16, RUSH_BF16, RUSH_F64};
    rng r = {7};
    for (int i = 0; i < 90; i++) {
        attention_case c = random_case(&r);
        c.dtype = dtypes[i % COUNT_OF(dtypes)];
        check_case(&r, c);
    }
}

static void no_keys_give_zeros_and_no_depth_gives_the_mean(void **state) {
    (void)state;
    rng r = {8};
    for (int i = 0; i < 8; i++) {
        attention_case c = i % 2 ? plain(i / 4 ? 2 : 9, 0, 4, 4) : plain(i / 4 ? 2 : 9, 5, 0, 4);
        c.dtype = i / 2 % 2 ? RUSH_F64 : RUSH_F32;
        check_case(&r, c);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_heads_masks_and_strides),
        cmocka_unit_test(head_sizes_around_a_vector_and_a_panel),
        cmocka_unit_test(lengths_around_the_blocks),
        cmocka_unit_test(one_query_for_many_heads_of_a_group),
        cmocka_unit_test(scales_of_any_sign_and_size),
        cmocka_unit_test(nan_stays_in_its_row),
        cmocka_unit_test(every_dtype),
        cmocka_unit_test(no_keys_give_zeros_and_no_depth_gives_the_mean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
