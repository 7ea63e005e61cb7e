/* Seeded random graphs give the same results with and without the passes. Every value is a small
 * whole number, so arithmetic is exact in any order and results must be equal. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

enum { GRAPHS = 600, STEPS = 24, VALUES_MAX = 512, INPUTS_MAX = 128, COUNT_MAX = 4000, LIMIT = 64 };
enum { BATCH_HINT = 3, RANK_LIMIT = 5 };

typedef struct generator {
    rng *rng;
    graph *graph;
    bool in_region;
    value values[VALUES_MAX]; /* f32, and within LIMIT */
    int count;
} generator;

static int pick(generator *g, int count) {
    return (int)rng_int(g->rng, 0, count - 1);
}

static int64_t hint_of(const generator *g, dim d) {
    int64_t hint = 0;
    assert_true(size_hint(g->graph->sizes, d, &hint));
    return hint;
}

static value emit(generator *g, opcode op, int operand_count, const value *operands, int attr_count,
                  const dim *attrs) {
    value v = graph_emit(g->graph,
                         &(operation){op, operand_count, attr_count, operands, attrs, {0}, {0}});
    assert_ok(graph_take_error(g->graph));
    return v;
}

static value unary(generator *g, opcode op, value x, int attr_count, const dim *attrs) {
    return emit(g, op, 1, &x, attr_count, attrs);
}

static value binary(generator *g, opcode op, value a, value b) {
    return emit(g, op, 2, (value[]){a, b}, 0, NULL);
}

static value scalar(generator *g, double x) {
    return graph_real(g->graph, RUSH_F32, x);
}

static value clamp(generator *g, value x) {
    return binary(g, OP_MIN, binary(g, OP_MAX, x, scalar(g, -LIMIT)), scalar(g, LIMIT));
}

static sample whole_numbers(rng *r, int rank, const int64_t *shape) {
    sample s = sample_zeros(RUSH_F32, rank, shape, (placement)rng_int(r, 0, PLACE_COUNT - 1));
    for (int64_t i = 0; i < sample_count(&s); i++)
        sample_set(&s, i, (double)rng_int(r, -3, 3));
    return s;
}

/* An input or a constant. */
static value fresh(generator *g, int rank, const dim *shape) {
    if (!g->in_region && g->graph->input_count < INPUTS_MAX && pick(g, 2))
        return graph_input(g->graph, (type){RUSH_F32, rank, shape}, NULL);
    int64_t numbers[RANK_MAX];
    for (int axis = 0; axis < rank; axis++)
        numbers[axis] = dim_is_number(shape[axis]) ? shape[axis] : 1;
    sample s = whole_numbers(g->rng, rank, numbers);
    s.constant = true;
    value v = add_sample(g->graph, &s);
    sample_free(&s);
    return unary(g, OP_EXPAND, v, rank, shape);
}

static bool broadcasts_to(const type *part, const type *whole) {
    for (int axis = 0; axis < part->rank && part->rank <= whole->rank; axis++)
        if (part->shape[axis] != 1 &&
            part->shape[axis] != whole->shape[whole->rank - part->rank + axis])
            return false;
    return part->rank <= whole->rank;
}

static value partner(generator *g, value x) {
    for (int tries = 0; tries < 4; tries++) {
        value old = g->values[pick(g, g->count)];
        if (broadcasts_to(&old->type, &x->type))
            return old;
    }
    if (pick(g, 4) == 0)
        return scalar(g, pick(g, 3));
    int rank = pick(g, x->type.rank + 1);
    dim shape[RANK_MAX];
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = pick(g, 3) ? x->type.shape[x->type.rank - rank + axis] : 1;
    return fresh(g, rank, shape);
}

/* Each maker gives a value computed from `x`, or NULL if `x` does not suit it. */

static value make_arithmetic(generator *g, value x) {
    static const opcode ops[] = {OP_ADD, OP_SUB, OP_MUL, OP_MIN, OP_MAX};
    opcode op = ops[pick(g, COUNT_OF(ops))];
    value y = partner(g, x);
    value result = pick(g, 2) ? binary(g, op, x, y) : binary(g, op, y, x);
    return op == OP_MIN || op == OP_MAX ? result : clamp(g, result);
}

static value make_unary(generator *g, value x) {
    static const opcode ops[] = {OP_NEG, OP_ABS, OP_COPY, OP_FLOOR};
    return unary(g, ops[pick(g, COUNT_OF(ops))], x, 0, NULL);
}

static value make_where(generator *g, value x) {
    value condition = binary(g, OP_LT, partner(g, x), partner(g, x));
    return emit(g, OP_WHERE, 3, (value[]){condition, x, partner(g, x)}, 0, NULL);
}

static value make_casts(generator *g, value x) {
    for (int casts = 1 + pick(g, 2); casts > 0; casts--) {
        static const dim dtypes[] = {RUSH_BOOL, RUSH_I8, RUSH_I64, RUSH_BF16, RUSH_F32, RUSH_F64};
        x = unary(g, OP_CAST, x, 1, &dtypes[pick(g, COUNT_OF(dtypes))]);
    }
    return unary(g, OP_CAST, x, 1, (dim[]){RUSH_F32});
}

static value make_permute(generator *g, value x) {
    dim axes[RANK_MAX] = {0};
    for (int axis = 0; axis < x->type.rank; axis++) {
        int place = pick(g, axis + 1);
        axes[axis] = axes[place];
        axes[place] = axis;
    }
    return unary(g, OP_PERMUTE, x, x->type.rank, axes);
}

/* Merges some neighbouring axes, and splits some in two. */
static value make_reshape(generator *g, value x) {
    dim shape[2 * RANK_MAX];
    int rank = 0;
    for (int axis = 0; axis < x->type.rank; axis++) {
        dim size = x->type.shape[axis];
        int factor = 1 + pick(g, 3);
        if (rank > 0 && pick(g, 3) == 0) {
            shape[rank - 1] = size_apply(g->graph->sizes, SIZE_MUL, shape[rank - 1], size);
        } else if (dim_is_number(size) && size % factor == 0 && pick(g, 3) == 0) {
            shape[rank++] = factor;
            shape[rank++] = size / factor;
        } else {
            shape[rank++] = size;
        }
    }
    return rank <= RANK_LIMIT ? unary(g, OP_RESHAPE, x, rank, shape) : NULL;
}

static value make_expand(generator *g, value x) {
    dim shape[RANK_MAX] = {1 + pick(g, 2)};
    int lead = x->type.rank < RANK_LIMIT ? pick(g, 2) : 0;
    for (int axis = 0; axis < x->type.rank; axis++)
        shape[lead + axis] = x->type.shape[axis] == 1 ? 1 + pick(g, 3) : x->type.shape[axis];
    return unary(g, OP_EXPAND, x, lead + x->type.rank, shape);
}

static value make_slice(generator *g, value x) {
    int axis = x->type.rank ? pick(g, x->type.rank) : -1;
    if (axis < 0 || x->type.shape[axis] < 1)
        return NULL;
    int size = (int)x->type.shape[axis];
    int start = pick(g, size);
    int stride = (int[]){1, 1, 2, -1}[pick(g, 4)];
    int most = stride > 0 ? (size - start + stride - 1) / stride : start + 1;
    int length = pick(g, 2) ? most : pick(g, most + 1);
    return unary(g, OP_SLICE, x, 4, (dim[]){axis, start, length, stride});
}

static value make_concat(generator *g, value x) {
    if (x->type.rank == 0)
        return NULL;
    dim axis = pick(g, x->type.rank);
    dim shape[RANK_MAX];
    memcpy(shape, x->type.shape, (size_t)x->type.rank * sizeof(dim));
    shape[axis] = pick(g, 3);
    return emit(g, OP_CONCAT, 1 + pick(g, 3), (value[]){x, fresh(g, x->type.rank, shape), x}, 1,
                &axis);
}

static value make_sum(generator *g, value x) {
    return x->type.rank ? clamp(g, unary(g, OP_SUM, x, 1, (dim[]){pick(g, x->type.rank)})) : NULL;
}

static value make_matmul(generator *g, value x) {
    if (x->type.rank < 2)
        return NULL;
    dim inner = x->type.shape[x->type.rank - 1];
    dim columns = pick(g, 2) && inner < 20 ? inner : 1 + pick(g, 18);
    value weight =
        pick(g, 2) ? fresh(g, 2, (dim[]){inner, columns})
                   : unary(g, OP_PERMUTE, fresh(g, 2, (dim[]){columns, inner}), 2, (dim[]){1, 0});
    if (pick(g, 4) == 0) {
        dim shape[RANK_MAX];
        memcpy(shape, x->type.shape, (size_t)x->type.rank * sizeof(dim));
        memcpy(shape + x->type.rank - 2, weight->type.shape, 2 * sizeof(dim));
        weight = unary(g, OP_EXPAND, weight, x->type.rank, shape);
    }
    value product = binary(g, OP_MATMUL, x, weight);
    value viewed = pick(g, 2) ? make_reshape(g, product) : NULL;
    product = viewed ? viewed : product;
    product = pick(g, 3) ? product : make_permute(g, product);
    return clamp(g, binary(g, OP_ADD, product, partner(g, product)));
}

static value make_conv(generator *g, value x) {
    const dim *s = x->type.shape;
    if (x->type.rank != 4 || s[1] < 1 || s[2] < 1 || s[3] < 1)
        return NULL;
    if (pick(g, 2)) {
        const dim amounts[] = {0, 0, 0, 0, pick(g, 2), pick(g, 3), pick(g, 2), pick(g, 2)};
        x = emit(g, OP_PAD, 2, (value[]){x, scalar(g, pick(g, 4) == 0)}, COUNT_OF(amounts),
                 amounts);
    }
    dim padding = pick(g, 2);
    dim window = 1 + 2 * padding;
    dim groups = pick(g, 3) ? 1 : s[1];
    value weight =
        fresh(g, 4, (dim[]){groups > 1 ? groups : 1 + pick(g, 9), s[1] / groups, window, window});
    const dim attrs[] = {groups, 1 + pick(g, 2), 1, 1, 1, padding, padding, padding, padding};
    value image = emit(g, OP_CONV, 2, (value[]){x, weight}, COUNT_OF(attrs), attrs);
    return clamp(g, binary(g, OP_ADD, image, partner(g, image)));
}

static void grow(generator *g, int steps);

/* Fills a region whose last inputs are like `x` and `y`, and gives a value like `x`. */
static value fill_region(generator *outside, graph *region, value x, value y) {
    generator g = {outside->rng, region, true, {0}, 2};
    g.values[1] = graph_input(region, x->type, NULL);
    g.values[0] = graph_input(region, y->type, NULL);
    grow(&g, pick(&g, 5));
    return pick(&g, 8) ? make_arithmetic(&g, g.values[1]) : g.values[1];
}

static value make_if(generator *g, value x) {
    value y = partner(g, x);
    dim axes[RANK_MAX];
    for (int axis = 0; axis < x->type.rank; axis++)
        axes[axis] = axis;
    value total = x->type.rank ? unary(g, OP_SUM, x, x->type.rank, axes) : x;
    value condition = binary(g, OP_LT, unary(g, OP_RESHAPE, total, 0, NULL), scalar(g, 0));
    operation what = {OP_IF, 3, 0, (value[]){condition, x, y}, NULL, {0}, {0}};
    for (int i = 0; i < REGIONS_MAX; i++) {
        what.regions[i] = graph_region(g->graph);
        graph_output(what.regions[i], fill_region(g, what.regions[i], x, y));
    }
    return unary(g, OP_RESULT, graph_emit(g->graph, &what), 1, (dim[]){0});
}

static value make_while(generator *g, value x) {
    value y = partner(g, x);
    graph *body = graph_region(g->graph);
    graph_input(body, (type){RUSH_I64, 0, NULL}, NULL);
    value next = fill_region(g, body, x, y);
    graph_output(body, graph_integer(body, RUSH_BOOL, 1));
    graph_output(body, next);
    graph_output(body, next);
    dim trips = pick(g, 4);
    const value operands[] = {graph_integer(g->graph, RUSH_BOOL, 1), x, y};
    value loop = graph_emit(
        g->graph, &(operation){OP_WHILE, 3, 3, operands, (dim[]){1, trips, trips}, {0}, {body}});
    return unary(g, OP_RESULT, loop, 1, (dim[]){x->type.rank < RANK_LIMIT ? pick(g, 2) : 0});
}

static void grow(generator *g, int steps) {
    static value (*const makers[])(generator *, value) = {
        make_arithmetic, make_arithmetic, make_arithmetic, make_unary,   make_where,
        make_casts,      make_permute,    make_permute,    make_reshape, make_reshape,
        make_expand,     make_slice,      make_concat,     make_sum,     make_matmul,
        make_matmul,     make_conv,       make_conv,       make_if,      make_while};
    for (int i = 0; i < steps; i++) {
        value x = g->values[pick(g, 3) ? g->count - 1 : pick(g, g->count)];
        value made = makers[pick(g, COUNT_OF(makers))](g, x);
        int64_t count = 1;
        for (int axis = 0; made && axis < made->type.rank; axis++)
            count *= hint_of(g, made->type.shape[axis]);
        if (made && count <= COUNT_MAX)
            g->values[g->count++] = made;
    }
}

static graph *random_graph(rng *r, generator *g) {
    *g = (generator){.rng = r, .graph = graph_create(NULL)};
    assert_non_null(g->graph);
    dim batch = size_symbol(g->graph->sizes, (symbol){"batch", 0, 8, BATCH_HINT, false});
    graph_input(g->graph, (type){RUSH_F32, 1, &batch}, "binds_batch");
    const dim shape[] = {pick(g, 2) ? batch : 2, 1 + pick(g, 6), 1 + pick(g, 6), 1 + pick(g, 6)};
    g->values[g->count++] = fresh(g, 2 + pick(g, 3), shape);
    grow(g, STEPS);
    graph_output(g->graph, g->values[g->count - 1]);
    for (int extra = pick(g, 4); extra > 0; extra--)
        graph_output(g->graph, g->values[pick(g, g->count)]);
    assert_ok(graph_take_error(g->graph));
    return g->graph;
}

static void make_inputs(rng *r, const graph *g, int64_t batch, sample *inputs) {
    for (int i = 0; i < g->input_count; i++) {
        const type *t = &g->inputs[i]->type;
        int64_t shape[RANK_MAX];
        for (int axis = 0; axis < t->rank; axis++)
            assert_true(size_evaluate(g->sizes, t->shape[axis], &batch, &shape[axis]));
        inputs[i] = whole_numbers(r, t->rank, shape);
    }
}

/* The reference has no passes, and returns every value, so that none shares memory with another. */
static void check_graph(const backend *be, uint64_t seed) {
    rng r = {seed};
    generator made;
    graph *g = random_graph(&r, &made);
    int output_count = g->output_count;
    program *optimized = NULL;
    program *reference = NULL;
    assert_ok(program_create(g, be, &optimized));
    for (int i = 0; i < made.count; i++)
        graph_output(g, made.values[i]);
    assert_ok(program_create_unoptimized(g, be, &reference));

    static sample inputs[INPUTS_MAX], actual[VALUES_MAX], expected[VALUES_MAX];
    const int64_t batches[] = {BATCH_HINT, rng_int(&r, 0, 4)};
    for (int run = 0; run < COUNT_OF(batches); run++) {
        make_inputs(&r, g, batches[run], inputs);
        assert_ok(run_program(reference, 1, inputs, expected));
        assert_ok(run_program(optimized, 1, inputs, actual));
        for (int i = 0; i < output_count; i++) {
            double *values = sample_doubles(&expected[i]);
            assert_int_equal(sample_count(&actual[i]), sample_count(&expected[i]));
            assert_close(&actual[i], values, 0, 0, "seed %d, output %d", (int)seed, i);
            free(values);
        }
        samples_free(inputs, g->input_count);
        samples_free(actual, output_count);
        samples_free(expected, g->output_count);
    }
    program_destroy(optimized);
    program_destroy(reference);
    graph_destroy(g);
}

static void passes_change_no_result(void **state) {
    (void)state;
    const backend *be = NULL;
    assert_ok(cpu_backend(&be));
    for (uint64_t seed = 1; seed <= GRAPHS; seed++)
        check_graph(be, seed);
    assert_int_equal(data_bytes_in_use(), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(passes_change_no_result)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
